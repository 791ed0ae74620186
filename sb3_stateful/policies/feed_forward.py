"""The policy without memory."""

from typing import ClassVar

from sb3_stateful.cores.chain import NoCore
from sb3_stateful.policies.recurrent import OF_CORES, RecurrentPolicy


class FeedForwardPolicy(RecurrentPolicy):
    """What ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"`` are, under every algorithm of this package.

    Under :class:`StatefulPPO` it has the layers, the weights' names and, from the same seed, the initial weights of
    SB3's ``ActorCriticPolicy``.

    :param options: Those of :class:`RecurrentPolicy` that do not describe a core.
    """

    _options = tuple(name for name in RecurrentPolicy._options if name not in OF_CORES)
    _defaults: ClassVar = {"core": NoCore}
