"""The spiking policy whose membranes last through the episode."""

from typing import Any, ClassVar

from torch import Tensor

from sb3_stateful._values import is_none
from sb3_stateful.cores import State
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.networks.network import ActorOutput
from sb3_stateful.networks.options import ON_POLICY, Role
from sb3_stateful.networks.range_watch import RangeWatch
from sb3_stateful.networks.spiking import SPIKING_OPTIONS, WITH_MEMORY
from sb3_stateful.policies.recurrent import RecurrentPolicy


class SpikingPolicy(RecurrentPolicy):
    """An actor of encoder, spiking layers and decoder, and an ordinary critic with an LSTM.

    It trains under every algorithm of this package, and under stock ``sb3_contrib.RecurrentPPO``.

    :param core: ``"spiking"``, the default, for :class:`SpikingCore`, ``"snntorch"`` for :class:`SnnTorchCore`, or a
        class.
    :param core_kwargs: The core's arguments. Those of ``SpikingCore`` start from one layer of 128 neurons
        with recurrent synapses and learned decays.
    :param encoder: ``"population"``, ``"rate"``, ``"direct"``, ``"events"``, or an :class:`Encoder` subclass. ``None``
        is the first, but ``"direct"`` if there are over 24 features and no ``encoder_kwargs``. With ``"events"``, the
        observation is ``[ticks, ...]``, and each tick gets its own bin as it is.
    :param encoder_kwargs: Its arguments, such as ``input_range``, which suits normalised input by default.
    :param decoder: ``"population"``, the default, ``"membrane"``, or a :class:`Decoder` subclass.
    :param decoder_kwargs: Its arguments, such as ``population_size``.
    :param ticks: The number of times that the neurons update in each env step, 1 by default. More give finer values, at
        more cost.
    :param carry_state: Whether membranes last through the episode, as by default. If not, the actor has no memory.
    :param lstm_hidden_size: The width of the critic's LSTM, 64 by default.
    :param options: Those of :class:`RecurrentPolicy`. Its ``lstm`` options and ``skip_connection`` describe the critic
        alone. The actor's part of ``net_arch`` gives the widths of the spiking layers, unless ``core_kwargs`` does.
    """

    actor_core: SpikingActor
    _spiking = WITH_MEMORY
    _options = (*RecurrentPolicy._options, *SPIKING_OPTIONS, "carry_state")
    _defaults: ClassVar = {"core_kwargs": {"hidden_size": 64}}

    def __init__(self, *args: Any, role: Role = ON_POLICY, **options: Any) -> None:
        if is_none(options.get("net_arch")) and "net_arch" not in role.defaults:
            options["net_arch"] = {"vf": [64]}
        super().__init__(*args, role=role, **options)
        self._range_watch = RangeWatch()

    def unroll_actor(self, features: Tensor, state: State, starts: Tensor) -> ActorOutput:
        if not self.training and not self.is_normalized:  # A normaliser soon brings the features into range.
            self._range_watch.observe(self.actor_core.encoder, features.flatten(0, 1))
        (output, state, stats), activity = self.actor_core.unroll_with_activity(features, state, starts)
        needs_rates = self.head.reads_latent or self.shared_lstm
        rates = (activity.mean(2) if needs_rates else output).flatten(0, 1)
        return ActorOutput(output.flatten(0, 1), rates, rates, state, stats, output)
