"""SAC (Haarnoja et al., arXiv 1812.05905) for policies with state."""

import functools
import math
from typing import Annotated, Any, ClassVar, Literal

import torch
from gymnasium import spaces
from pydantic import Field, WrapValidator
from torch import Tensor

from sb3_stateful._values import Count, Number, Weight, rule
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.algorithms.off_policy_config import NOISY_POSITIONAL, SB3_SAC_DEFAULTS, OffPolicyConfig
from sb3_stateful.algorithms.q_losses import actor_terms, bootstrapped, mean, squared_errors
from sb3_stateful.algorithms.recommended.building import recommended
from sb3_stateful.algorithms.recommended.off_policy import sac_settings
from sb3_stateful.data.windows import Batch
from sb3_stateful.networks.options import Role
from sb3_stateful.networks.q_critic import lowest_value
from sb3_stateful.training.descent import Descent, Losses
from sb3_stateful.training.replayed import Learner, Learners

_positive = rule(Annotated[Number, Field(gt=0)])


def _first_value(ent_coef: str) -> float:
    return _positive("The number after 'auto_' in ent_coef", ent_coef.partition("_")[2] or 1)


def _or_learned(value: Any, check: Any) -> Any:
    is_learned = isinstance(value, str) and value.partition("_")[0] == "auto" and _first_value(value)
    return value if is_learned else check(value)


class SACConfig(OffPolicyConfig):
    positional = NOISY_POSITIONAL
    without_memory: ClassVar = SB3_SAC_DEFAULTS
    ent_coef: Annotated[Weight, WrapValidator(_or_learned)] = "auto"  # type: ignore[assignment]
    target_update_interval: Count = 1
    target_entropy: Number | Literal["auto"] = "auto"


class StatefulSAC(OffPolicy):
    """SB3's ``SAC``, with its arguments, for actors and critics that have memory or spike.

    The arguments that SB3 lacks, and the defaults, are as in :class:`StatefulTD3`.
    """

    algorithm_name = "StatefulSAC"
    Config = SACConfig
    recommended = classmethod(recommended)
    _recommended_settings = staticmethod(sac_settings)
    _solo_actions = spaces.Box
    _sb3_layers = [256, 256], [256, 256]

    @property
    def log_ent_coef(self) -> Tensor:
        return self.policy.head.log_ent_coef

    def _role(self) -> Role:
        return Role("squashed_gaussian", "q", action_width=self.game.team.action_width)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._option_changed("ent_coef")

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if name == "ent_coef" and isinstance(self.config.ent_coef, str):
            self.log_ent_coef.detach().fill_(math.log(_first_value(self.config.ent_coef)))

    def _unused_options(self) -> dict[str, str]:
        is_learned = isinstance(self.config.ent_coef, str)
        return super()._unused_options() | ({} if is_learned else {"target_entropy": "ent_coef is not learned"})

    def _update(self, batch: Batch, descent: Descent) -> None:
        config = self.config
        target = None
        ent_coef = None
        if isinstance(config.ent_coef, str):
            target = -self.game.team.action_width if config.target_entropy == "auto" else config.target_entropy
        else:
            ent_coef = _as_tensor(config.ent_coef, self.device)
        descent.step("critic_optimizer", critic_losses, batch, ent_coef)
        settings = {"target_entropy": target, "extra_loss": self._own_extra_loss()}
        descent.step("optimizer", actor_losses, batch, ent_coef, self._firing_weights(), **settings)
        if self._n_updates % config.target_update_interval == 0:
            self._move_targets()


@functools.lru_cache(8)
def _as_tensor(value: float, device: torch.device) -> Tensor:
    return torch.full((1,), value, device=device)


def _entropy_weight(group: Learner, ent_coef: Tensor | None) -> Tensor:
    """``None`` stands for the learned one."""
    return group.policy.head.log_ent_coef.detach().exp() if ent_coef is None else ent_coef


def critic_losses(learners: Learners, batch: Batch, ent_coef: Tensor | None) -> Losses:
    """The target is the lowest target critic's value of a fresh action, plus that action's entropy bonus."""
    (group,) = learners.groups
    ent_coef = _entropy_weight(group, ent_coef)
    ahead = batch.ahead
    with torch.no_grad():
        actions, log_prob = group.replay(group.policy, ahead).distribution.sample_with_log_prob()
        recalled = group.recall(group.policy.target.policy, ahead, learners.views(ahead)[0])
        values = lowest_value(recalled, learners.joined([actions], ahead))
        targets = bootstrapped(group, batch, values - ent_coef * log_prob.view_as(values))
    return [{"critic_loss": 0.5 * error} for error in squared_errors(learners, batch, [targets])]


def actor_losses(
    learners: Learners,
    batch: Batch,
    ent_coef: Tensor | None,
    firing_weights: Tensor | None,
    target_entropy: float | None,
    extra_loss: Any,
) -> Losses:
    """With a ``target_entropy``, the loss of the entropy's coefficient is added. The two share no weight."""
    (group,) = learners.groups
    ent_coef = _entropy_weight(group, ent_coef)
    now = batch.now
    output = group.replay(group.policy, now)
    actions, log_prob = output.distribution.sample_with_log_prob()
    with torch.no_grad():
        recalled = group.recall(group.policy, now, learners.views(now)[0])
    values = lowest_value(recalled, learners.joined([actions], now))
    log_prob = log_prob.view_as(values)
    loss = mean(group, batch, ent_coef * log_prob - values)
    terms = actor_terms(learners, group, batch, output, {"actor_loss": loss}, firing_weights, extra_loss)
    terms["ent_coef"] = ent_coef[0]
    if target_entropy is None:
        return [terms]
    ent_coef_loss = -group.policy.head.log_ent_coef[0] * mean(group, batch, log_prob.detach() + target_entropy)
    terms["actor_loss"] = terms["actor_loss"] + (ent_coef_loss - ent_coef_loss.detach())  # SB3 logs them apart.
    return [terms | {"ent_coef_loss": ent_coef_loss}]
