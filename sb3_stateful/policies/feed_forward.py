"""Stock PPO's policy, with masks."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_stateful._options import option_names, reject_unknown
from sb3_stateful.cores.chain import NoCore
from sb3_stateful.policies.recurrent import RecurrentPolicy

_OPTIONS = (*option_names(ActorCriticPolicy)[3:], "critic_only_keys", "normalize_observations", "normalize_values")


class FeedForwardPolicy(RecurrentPolicy):
    """What ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"`` are under :class:`StatefulPPO`.

    It has the layers, the weights' names and, from the same seed, the initial weights of SB3's ``ActorCriticPolicy``.

    :param options: Those of that policy, and :class:`RecurrentPolicy`'s ``critic_only_keys``,
        ``normalize_observations`` and ``normalize_values``.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **options: Any
    ) -> None:
        reject_unknown("A policy without memory", options, _OPTIONS)
        super().__init__(observation_space, action_space, lr_schedule, core=NoCore, **options)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        kept = ("observation_space", "action_space", "lr_schedule", *_OPTIONS)
        return {name: value for name, value in super()._get_constructor_parameters().items() if name in kept}
