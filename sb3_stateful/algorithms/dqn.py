"""DQN (Mnih et al., 2015) and double DQN (van Hasselt et al., arXiv 1509.06461), with state and masks."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from sb3_stateful._values import Count, Flag, Share, Weight
from sb3_stateful.algorithms.config import GradientLimit
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.algorithms.off_policy_config import Frequency, OffPolicyConfig, Tau
from sb3_stateful.algorithms.q_losses import actor_terms, bootstrapped, mean
from sb3_stateful.algorithms.recommended.building import recommended
from sb3_stateful.algorithms.recommended.off_policy import dqn_settings
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.options import Role
from sb3_stateful.training.descent import Descent, Losses
from sb3_stateful.training.replayed import Learners


class DQNConfig(OffPolicyConfig):
    without_memory: ClassVar = {"learning_rate": 1e-4, "learning_starts": 100, "batch_size": 32, "gamma": 0.99} | {
        "train_freq": 4,
        "n_steps": 1,
        "target_update_interval": 10_000,
    }
    tau: Tau = 1.0
    train_freq: Frequency = 16
    n_steps: Count = 3
    target_update_interval: Count = 500
    exploration_fraction: Weight = 0.1
    exploration_initial_eps: Share = 1.0
    exploration_final_eps: Share = 0.05
    double_q: Flag = True
    max_grad_norm: GradientLimit = 10.0


class StatefulDQN(OffPolicy):
    """SB3's ``DQN``, with its arguments, for a Q-network that has memory or spikes. It obeys action masks.

    The arguments that SB3 lacks, and the defaults, are as in :class:`StatefulTD3`.

    :param double_q: Whether the trained network chooses the next action, and the target network only values it.
    """

    algorithm_name = "StatefulDQN"
    Config = DQNConfig
    recommended = classmethod(recommended)
    _recommended_settings = staticmethod(dqn_settings)
    _solo_actions = spaces.Discrete
    _sb3_layers = [64, 64], []
    _n_calls = 0

    @property
    def exploration_rate(self) -> float:
        """The chance of a random legal action, in training and in ``predict(deterministic=False)``."""
        return float(self.policy.head.exploration_rate)

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        self.policy.head.exploration_rate.fill_(rate)

    def _role(self) -> Role:
        return Role("action_values", None)

    def _on_step(self) -> None:
        """SB3 calls this after each step of the envs."""
        config = self.config
        self._n_calls += 1
        if self._n_calls % max(config.target_update_interval // self.n_envs, 1) == 0:
            self._move_targets()
        gone = 1 - self._current_progress_remaining
        span = config.exploration_fraction
        first = config.exploration_initial_eps
        last = config.exploration_final_eps
        rate = last if gone >= span else first + (last - first) * gone / span
        held = self.policy._modules["head"]._buffers["exploration_rate"]  # This runs at every step, so it goes direct.
        if not held.is_cpu or abs(held.item() - rate) > 1e-7:
            held.fill_(rate)
        self.logger.record("rollout/exploration_rate", rate)

    def _update(self, batch: Batch, descent: Descent) -> None:
        settings = {"double_q": self.config.double_q, "extra_loss": self._own_extra_loss()}
        descent.step("optimizer", q_losses, batch, self._firing_weights(), **settings)


def q_losses(
    learners: Learners, batch: Batch, firing_weights: Tensor | None, double_q: bool, extra_loss: Any
) -> Losses:
    """Huber's loss. The target is the target network's value of the best legal action."""
    (group,) = learners.groups
    n_windows = batch.weights.shape[2]
    with torch.no_grad():
        ahead = group.replay(group.policy.target.policy, batch.ahead).distribution
        best = (group.replay(group.policy, batch.ahead).distribution if double_q else ahead).mode()
        targets = bootstrapped(group, batch, ahead.q_values.gather(1, best.unsqueeze(1)).view(-1, n_windows))
    output = group.replay(group.policy, batch.now)
    taken = (output.distribution.q_values * batch.now.encoded[batch.now.burn_in :].flatten(0, 1)).sum(1)
    loss = mean(group, batch, smooth_l1_loss(taken.view_as(targets), targets, reduction="none"))
    return [
        actor_terms(learners, group, batch, output._replace(values=taken), {"loss": loss}, firing_weights, extra_loss)
    ]
