"""SAC (Haarnoja et al., arXiv 1812.05905) for policies with state."""

import math
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import Tensor

from sb3_stateful._options import by_policy
from sb3_stateful._values import Rule, number
from sb3_stateful.algorithms.off_policy_agent import FALLING, OffPolicyAgent
from sb3_stateful.algorithms.q_losses import bootstrapped, lowest_value, mean, penalized, squared_errors
from sb3_stateful.data.windows import Batch
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.descent import Descent, Losses


def _first_value(ent_coef: str) -> float:
    return number(0, above=True)("The number after 'auto_' in ent_coef", ent_coef.partition("_")[2] or 1)


def _ent_coef(name: str, value: Any) -> str | float:
    is_learned = isinstance(value, str) and value.partition("_")[0] == "auto" and _first_value(value)
    return value if is_learned else number(0)(name, value)


class StatefulSAC(OffPolicyAgent):
    """SB3's ``SAC``, with its arguments, for actors and critics that have memory or spike.

    The arguments that SB3 lacks, and ``by_policy``, are as in :class:`StatefulTD3`.
    """

    algorithm_name = "StatefulSAC"
    _action_space, _outputs, _sb3_layers = spaces.Box, "gaussian", ([256, 256], [256, 256])
    _rules: ClassVar[dict[str, Rule]] = OffPolicyAgent._rules | {"ent_coef": _ent_coef}
    ent_coef: str | float
    target_entropy: str | float
    target_update_interval: int

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = by_policy(3e-4, FALLING),
        buffer_size: int = 1_000_000,
        learning_starts: int = by_policy(100, 1000),
        batch_size: int = by_policy(256, 128),
        tau: float = by_policy(0.005, 0.02),
        gamma: float = by_policy(0.99, 0.98),
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | float | None = None,
        *,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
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

    def _build(self) -> None:
        super()._build()
        self._option_changed("ent_coef")

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if name == "ent_coef" and isinstance(self.ent_coef, str):
            self.policy.get_parameter("log_ent_coef").detach().fill_(math.log(_first_value(self.ent_coef)))

    def _unused_options(self) -> dict[str, str]:
        is_learned = isinstance(self.ent_coef, str)
        return super()._unused_options() | ({} if is_learned else {"target_entropy": "ent_coef is not learned"})

    def _update(self, batch: Batch, descent: Descent) -> None:
        if isinstance(self.ent_coef, str):
            ent_coef = self.policy.get_parameter("log_ent_coef").detach().exp()
            target = -self.policy.team.action_width if self.target_entropy == "auto" else self.target_entropy
        else:
            ent_coef, target = torch.full((1,), self.ent_coef, device=self.device), None
        descent.step("critic", critic_losses, batch, ent_coef)
        descent.step("actor", actor_losses, batch, ent_coef, self._firing_weights(1), target_entropy=target)
        if self._n_updates % self.target_update_interval == 0:
            self.policy.targets.move(self.tau)


def critic_losses(policy: TeamPolicy, batch: Batch, ent_coef: Tensor) -> Losses:
    """The target is the lowest target critic's value of a fresh action, plus that action's entropy bonus."""
    (actor,) = policy.actor
    with torch.no_grad():
        actions, log_prob = actor.actions.sampled(actor.replay(batch.ahead)[0])
        values = lowest_value(policy, policy.critic_target, batch.ahead, actions[0]) - ent_coef * log_prob
    losses = 0.5 * squared_errors(policy, batch, bootstrapped(batch, values))
    return losses, {"critic_loss": losses}


def actor_losses(
    policy: TeamPolicy, batch: Batch, ent_coef: Tensor, firing_weights: Tensor | None, target_entropy: float | None
) -> Losses:
    """With a ``target_entropy``, the loss of the entropy's coefficient is added. The two share no weight."""
    (actor,) = policy.actor
    outputs, _, spikes = actor.replay(batch.now)
    actions, log_prob = actor.actions.sampled(outputs)
    values = lowest_value(policy, policy.critic, batch.now, actions[0])
    losses = penalized(mean(ent_coef * log_prob - values, batch), spikes, batch, firing_weights)
    logged = {"actor_loss": losses, "ent_coef": ent_coef}
    if target_entropy is None:
        return losses, logged
    ent_coef_loss = -policy.get_parameter("log_ent_coef") * mean(log_prob.detach() + target_entropy, batch)
    return losses + ent_coef_loss, logged | {"ent_coef_loss": ent_coef_loss}
