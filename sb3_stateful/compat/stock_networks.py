"""SB3's ``actor``, ``critic`` and ``q_net``, and their targets, as views of a policy's networks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful.compat.recurrent_ppo import WRONG_ALGORITHM
from sb3_stateful.networks.q_critic import CriticView, q_value, recall_all

NAMES = ("actor", "critic", "q_net", "actor_target", "critic_target", "q_net_target")


def named(policy: Any, name: str) -> nn.Module:
    kind = name.removesuffix("_target")
    if "role" not in vars(policy) or (kind == "critic" and policy.role.critic == "v"):
        raise AttributeError(name)
    if policy.role.critic == "v":  # Stock TD3, SAC and DQN look for these first.
        raise AttributeError(WRONG_ALGORITHM.format(type(policy).__name__))
    if (kind == "q_net") != (policy.role.critic is None):
        raise AttributeError(f"Only DQN has a q_net, and it has no actor and no critic, so there is no {name}.")
    owner = policy if kind == name else policy.target.policy
    if kind == "critic":
        return _Critic(owner, owner.critics, policy.critic_optimizer)
    return (_QNetwork if kind == "q_net" else _Actor)(owner, owner.actor_network.modules(), policy.optimizer)


class _View(nn.Module):
    """It holds the policy's own modules, so training either trains both. Calls take a batch of tensors."""

    _policy: Any

    def __init__(self, policy: Any, parts: Iterable[nn.Module], optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        vars(self)["_policy"] = policy
        self.parts = nn.ModuleList(parts)
        self.optimizer = optimizer

    def _starts(self, obs: Any) -> Tensor:
        if self._policy.has_memory:
            raise ValueError(
                "This network has memory, so it cannot judge observations one by one. Give whole episodes to "
                "policy.evaluate_sequence."
            )
        return torch.ones(1, len(tree_leaves(obs)[0]), dtype=torch.bool)

    def _output(self, obs: Any) -> Any:
        return self._policy.unroll_without_critic(self._policy.as_input(obs), (), self._starts(obs), None)


class _QNetwork(_View):
    def forward(self, obs: Any) -> Tensor:
        return self._output(obs).distribution.q_values


class _Actor(_View):
    def forward(self, obs: Any, deterministic: bool = False) -> Tensor:
        """The actions, on the scale of [-1, 1]."""
        return self._output(obs).distribution.get_actions(deterministic)

    def action_log_prob(self, obs: Any) -> tuple[Tensor, Tensor]:
        return self._output(obs).distribution.sample_with_log_prob()


class _Critic(_View):
    def forward(self, obs: Any, actions: Tensor) -> tuple[Tensor, ...]:
        """Each twin's values, ``[N, 1]``, of actions on the scale of [-1, 1]."""
        policy = self._policy
        is_present = actions.new_ones(1, len(actions), 1) if policy.role.n_context else None
        view = CriticView(tree_map(lambda part: part[None], obs), is_present, None, self._starts(obs))
        recalled = recall_all(policy, view, 0, self._output(obs).actor.memory if policy.shared_lstm else None)
        return tuple(q_value(*pair, actions[None]).T for pair in recalled)

    def q1_forward(self, obs: Any, actions: Tensor) -> Tensor:
        return self(obs, actions)[0]
