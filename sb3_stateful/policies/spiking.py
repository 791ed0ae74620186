"""The spiking policy whose membranes last through the episode."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from sb3_stateful._values import is_none
from sb3_stateful.cores import Core, Decoder, Encoder, State
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.networks.heads import ActorOutput
from sb3_stateful.networks.range_watch import RangeWatch
from sb3_stateful.networks.spiking import WITH_MEMORY
from sb3_stateful.policies.recurrent import RecurrentPolicy


class SpikingPolicy(RecurrentPolicy):
    """An actor of encoder, spiking layers and decoder, and an ordinary critic with an LSTM.

    It trains under every algorithm of this package, and under stock ``sb3_contrib.RecurrentPPO``.

    :param core: ``"spiking"`` for :class:`SpikingCore`, ``"snntorch"`` for :class:`SnnTorchCore`, or a class.
    :param core_kwargs: The core's arguments. Those of ``SpikingCore`` start from one layer of 128 neurons
        with recurrent synapses and learned decays.
    :param encoder: ``"population"``, ``"rate"``, ``"direct"``, or an :class:`Encoder` subclass. ``None`` is
        the first, but ``"direct"`` if there are over 24 features and no ``encoder_kwargs``.
    :param encoder_kwargs: Its arguments, such as ``input_range``, which suits normalised input by default.
    :param decoder: ``"population"``, ``"membrane"``, or a :class:`Decoder` subclass.
    :param decoder_kwargs: Its arguments, such as ``population_size``.
    :param ticks: The number of times that the neurons update in each env step. More give finer values, at
        more cost.
    :param carry_state: Whether membranes last through the episode. If not, the actor has no memory.
    :param lstm_hidden_size: The width of the critic's LSTM.
    :param options: Those of :class:`RecurrentPolicy`. Its ``lstm`` options describe the critic alone. The
        actor's part of ``net_arch`` gives the widths of the spiking layers, unless ``core_kwargs`` does.
    """

    actor_core: SpikingActor
    _spiking = WITH_MEMORY

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        core: str | type[Core] = "spiking",
        core_kwargs: dict[str, Any] | None = None,
        encoder: str | type[Encoder] | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        decoder: str | type[Decoder] = "population",
        decoder_kwargs: dict[str, Any] | None = None,
        ticks: int = WITH_MEMORY.ticks,
        carry_state: bool = True,
        lstm_hidden_size: int = 64,
        **options: Any,
    ) -> None:
        if is_none(options.get("net_arch")):
            options["net_arch"] = {"vf": [64]}
        options |= {"core": core, "core_kwargs": core_kwargs, "ticks": ticks, "carry_state": carry_state}
        options |= {"encoder": encoder, "encoder_kwargs": encoder_kwargs, "lstm_hidden_size": lstm_hidden_size}
        options |= {"decoder": decoder, "decoder_kwargs": decoder_kwargs}
        super().__init__(observation_space, action_space, lr_schedule, **options)
        self._range_watch = RangeWatch()

    def unroll_actor(self, features: Tensor, state: State, starts: Tensor) -> ActorOutput:
        if not self.training and self.normalizer is None:  # Only its first rollout would be out of range.
            self._range_watch.observe(self.actor_core.encoder, features.flatten(0, 1))
        (output, state, stats), activity = self.actor_core.unroll_with_activity(features, state, starts)
        needs_rates = self.use_sde or self.shared_lstm
        rates = (activity.mean(2) if needs_rates else output).flatten(0, 1)
        return ActorOutput(output.flatten(0, 1), rates, rates, state, stats, output)
