"""DQN (Mnih et al., 2015) and double DQN (van Hasselt et al., arXiv 1509.06461), with state and masks."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from sb3_stateful._options import by_policy
from sb3_stateful.algorithms.off_policy_agent import FALLING, OffPolicyAgent
from sb3_stateful.algorithms.q_losses import bootstrapped, mean, penalized
from sb3_stateful.data.windows import Batch
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.descent import Descent, Losses


class StatefulDQN(OffPolicyAgent):
    """SB3's ``DQN``, with its arguments, for a Q-network that has memory or spikes. It obeys action masks.

    The arguments that SB3 lacks, and ``by_policy``, are as in :class:`StatefulTD3`.

    :param double_q: Whether the trained network chooses the next action, and the target network only values it.
    """

    algorithm_name = "StatefulDQN"
    _action_space, _outputs, _sb3_layers = spaces.Discrete, "values", ([64, 64], [])
    _n_calls, exploration_rate = 0, 0.0
    target_update_interval: int
    exploration_fraction: float
    exploration_initial_eps: float
    exploration_final_eps: float
    double_q: bool

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = by_policy(1e-4, FALLING),
        buffer_size: int = 1_000_000,
        learning_starts: int = by_policy(100, 1000),
        batch_size: int = by_policy(32, 128),
        tau: float = 1.0,
        gamma: float = by_policy(0.99, 0.98),
        train_freq: int | tuple[int, str] = by_policy(4, 16),
        gradient_steps: int = 1,
        *,
        n_steps: int = by_policy(1, 3),
        target_update_interval: int = by_policy(10_000, 500),
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        double_q: bool = True,
        max_grad_norm: float = 10.0,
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

    def _on_step(self) -> None:
        """SB3 calls this after each step of the envs."""
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.policy.targets.move(self.tau)
        gone, span = 1 - self._current_progress_remaining, self.exploration_fraction
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        self.exploration_rate = last if gone >= span else first + (last - first) * gone / span
        self.policy.get_buffer("exploration_rate").fill_(self.exploration_rate)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _update(self, batch: Batch, descent: Descent) -> None:
        descent.step("actor", q_losses, batch, self._firing_weights(1), double_q=self.double_q)


def q_losses(policy: TeamPolicy, batch: Batch, firing_weights: Tensor | None, double_q: bool) -> Losses:
    """Huber's loss. The target is the target network's value of the best legal action."""
    (q_net,), (target_net,) = policy.actor, policy.actor_target
    with torch.no_grad():
        ahead, masks, _ = target_net.replay(batch.ahead)
        best = q_net.actions.encode(q_net.replay(batch.ahead)[0] if double_q else ahead, masks, sample=False)
        targets = bootstrapped(batch, (ahead * best).sum(-1))
    values, _, spikes = q_net.replay(batch.now)
    taken = (values * batch.now.actions[batch.now.burn_in :]).sum(-1)
    losses = penalized(mean(smooth_l1_loss(taken, targets, reduction="none"), batch), spikes, batch, firing_weights)
    return losses, {"loss": losses}
