"""TD3 for policies with state."""

from typing import Any, ClassVar

from gymnasium import spaces

from sb3_stateful._values import Maybe, Weight
from sb3_stateful.algorithms.ddpg_update import SmoothingOptions, ddpg_update
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.algorithms.off_policy_config import NOISY_POSITIONAL, SB3_SAC_DEFAULTS, OffPolicyConfig
from sb3_stateful.algorithms.recommended.building import recommended
from sb3_stateful.algorithms.recommended.off_policy import td3_settings
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.options import Role
from sb3_stateful.training.descent import Descent


class TD3Config(SmoothingOptions, OffPolicyConfig):
    positional = NOISY_POSITIONAL
    without_memory: ClassVar = SB3_SAC_DEFAULTS | {"learning_rate": 1e-3, "action_noise": None, "logit_penalty": 0.0}
    action_noise: Maybe[Any] = 0.5
    logit_penalty: Weight = 2e-3


class StatefulTD3(OffPolicy):
    """SB3's ``TD3``, with its arguments, for actors and critics that have memory or spike.

    The defaults shown are those for a policy with a core. ``"MlpPolicy"`` has SB3's.

    :param policy: ``"MlpPolicy"``, or :class:`RecurrentPolicy` or :class:`SpikingPolicy` as a class or a name.
    :param action_noise: SB3's ``ActionNoise``, or the standard deviation of Gaussian noise on the scale of [-1, 1].
    :param batch_size: The number of transitions in an update. With memory, it is rounded to whole windows.
    :param logit_penalty: The weight of the squared actions before tanh, where a saturated actor has no other gradient.
    :param max_grad_norm: Where each network's gradient is clipped.
    :param bptt_steps: As in :class:`MADDPG`, and so are ``burn_in``, ``firing_rate_coef``, ``target_firing_rate``,
        ``target_fan_in`` and ``cuda_graphs``.
    :param policy_kwargs: Those of the policy, with ``net_arch`` under the keys ``pi`` and ``qf``.
    """

    algorithm_name = "StatefulTD3"
    Config = TD3Config
    recommended = classmethod(recommended)
    _recommended_settings = staticmethod(td3_settings)
    _solo_actions = spaces.Box
    _sb3_layers = [400, 300], [256, 256]

    def _role(self) -> Role:
        return Role("differentiable", "q", action_width=self.game.team.action_width)

    def _update(self, batch: Batch, descent: Descent) -> None:
        ddpg_update(self, batch, descent)
