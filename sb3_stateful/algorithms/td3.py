"""TD3 for policies with state."""

import math
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_stateful._options import by_policy
from sb3_stateful.algorithms.ddpg_update import ddpg_update
from sb3_stateful.algorithms.off_policy_agent import FALLING, OffPolicyAgent
from sb3_stateful.data.windows import Batch
from sb3_stateful.training.descent import Descent


class StatefulTD3(OffPolicyAgent):
    """SB3's ``TD3``, with its arguments, for actors and critics that have memory or spike.

    A default ``by_policy(a, b)`` is SB3's ``a`` for ``"MlpPolicy"``, and ``b`` for the other two.

    :param policy: ``"MlpPolicy"``, or :class:`RecurrentPolicy` or :class:`SpikingPolicy` as a class or a name.
    :param action_noise: SB3's ``ActionNoise``, or the standard deviation of Gaussian noise on the scale of [-1, 1].
    :param batch_size: The number of transitions in an update. With memory, it is rounded to whole windows.
    :param logit_penalty: The weight of the squared actions before tanh, where a saturated actor has no other gradient.
    :param max_grad_norm: Where each network's gradient is clipped.
    :param bptt_steps: As in :class:`MADDPG`, and so are ``burn_in``, ``firing_rate_coef``, ``target_firing_rate`` and
        ``cuda_graphs``.
    :param policy_kwargs: Those of :class:`MADDPG`, and ``n_critics``.
    """

    algorithm_name = "StatefulTD3"
    _action_space, _outputs, _sb3_layers = spaces.Box, "actions", ([400, 300], [256, 256])
    target_policy_noise: float
    target_noise_clip: float
    logit_penalty: float

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = by_policy(1e-3, FALLING),
        buffer_size: int = 1_000_000,
        learning_starts: int = by_policy(100, 1000),
        batch_size: int = by_policy(256, 128),
        tau: float = by_policy(0.005, 0.02),
        gamma: float = by_policy(0.99, 0.98),
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | float | None = by_policy(None, 0.5),
        *,
        n_steps: int = 1,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        logit_penalty: float = by_policy(0.0, 2e-3),
        max_grad_norm: float = math.inf,
        bptt_steps: int = 8,
        burn_in: int = 24,
        firing_rate_coef: float = 0.0,
        target_firing_rate: float | Schedule | None = None,
        cuda_graphs: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        super().__init__(locals())

    def _update(self, batch: Batch, descent: Descent) -> None:
        ddpg_update(self, batch, descent, (self.target_policy_noise, self.target_noise_clip), self.logit_penalty)
