"""The boundary with stock ``RecurrentPPO``: the only place that knows how it holds state and minibatches.

It stores an ``(h, c)`` pair of shape ``[layers, n_envs, size]`` for each network. It cuts minibatches into
sequences, pads them with zeros and flattens them sequence first. And it hands the env the policy's actions
as they are, but for clipping, so a ``Discrete`` space's start and gSDE's rescaling are applied here.

The functions are the methods that it calls, with its signatures, in terms of a policy's own. Our algorithms call none.
"""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful.cores import State
from sb3_stateful.cores.states import PolicyState, state_from_rows, state_to_rows
from sb3_stateful.envs.spaces import n_choices
from sb3_stateful.masking.layout import has_mask_key
from sb3_stateful.networks.network import PolicyOutput
from sb3_stateful.plans.trees import map_tensors

Pair = tuple[Tensor, ...]

WRONG_ALGORITHM = (
    "{} has state, which this algorithm does not carry. Train it with StatefulPPO, StatefulSAC, StatefulTD3, "
    "StatefulDQN or sb3_contrib.RecurrentPPO. For a spiking actor without state, use PopSANPolicy with PPO and A2C, "
    "PopSANTD3Policy, PopSANSACPolicy or SpikingDQNPolicy."
)


class Packing(NamedTuple):
    """Fits a policy's states into ``(h, c)`` pairs. ``RecurrentPPO`` takes the first two fields for an LSTM's."""

    num_layers: int
    hidden_size: int
    is_lstm: bool
    """Whether the states already are such pairs. If not, they are flattened and split between the two."""
    shapes: list[list[torch.Size]]

    @classmethod
    def of(cls, policy: Any) -> "Packing":
        actor, critic = shapes = [[part.shape[1:] for part in state] for state in policy.initial_state(1)]
        if len(actor) == 2 and actor[0] == actor[1] and len(actor[0]) == 2 and critic in (actor, []):
            return cls(actor[0][0], actor[0][1], True, shapes)
        largest = max(sum(shape.numel() for shape in each) for each in shapes)
        return cls(1, max(1, math.ceil(largest / 2)), False, shapes)

    def packed(self, state: PolicyState, like: Tensor) -> RNNStates:
        """:param like: Any tensor with one row per env, on the state's device."""
        pi = self._pair(state.actor, like)
        return RNNStates(pi, self._pair(state.critic, like) if state.critic else pi)

    def _pair(self, state: State, like: Tensor) -> Pair:
        if self.is_lstm and state:
            return tuple(part.transpose(0, 1) for part in state)
        rows = state_to_rows(state, like).float()
        rows = torch.nn.functional.pad(rows, (0, 2 * self.num_layers * self.hidden_size - rows.shape[1]))
        return rows.view(len(rows), 2, self.num_layers, -1).permute(1, 2, 0, 3).unbind()

    def unpacked(self, pi: Pair, vf: Pair) -> PolicyState:
        rows = (torch.cat([part.transpose(0, 1).flatten(1) for part in pair], 1) for pair in (pi, vf))
        return PolicyState(*map(state_from_rows, rows, self.shapes))


class _Rows:
    """The order of sb3-contrib's rows, which hold one sequence after another. With no states, each row is one."""

    def __init__(self, obs: Any, n_sequences: int | None, episode_starts: Any) -> None:
        n_rows = len(tree_leaves(obs)[0])
        self._n_sequences = n_sequences or n_rows
        starts = torch.zeros(n_rows) if episode_starts is None else torch.as_tensor(episode_starts)
        if n_rows % self._n_sequences or starts.numel() != n_rows:
            raise ValueError(
                f"The states are those of {self._n_sequences} sequences, so there must be a multiple of that many "
                f"observations, each with an episode start. Got {n_rows} and {starts.numel()}."
            )
        self.starts = starts.reshape(self._n_sequences, -1).T

    def time_first(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self._n_sequences, -1)).transpose(0, 1).flatten(0, 1)

    def in_order(self, rows: Tensor) -> Tensor:
        """Undo :meth:`time_first`."""
        return rows.unflatten(0, (-1, self._n_sequences)).transpose(0, 1).flatten(0, 1)


class Played:
    """What a stock algorithm has acted on. It moves the normaliser only once it has been learned from, since a rollout
    must be replayed under the statistics that it was played with."""

    def __init__(self) -> None:
        self.steps: deque[Any] = deque(maxlen=4096)  # A caller that only acts must not fill the memory.
        self.is_learned_from = False

    def add(self, policy: Any, obs: Any) -> None:
        while self.is_learned_from and self.steps:
            policy.normalizer.update(self.steps.popleft())
        self.is_learned_from = False
        self.steps.append(tree_map(Tensor.clone, policy.tracked(obs)))


def forward(
    policy: Any,
    obs: Any,
    lstm_states: Any = None,
    episode_starts: Any = None,
    deterministic: bool = False,
    action_masks: Any = None,
) -> tuple[Any, ...]:
    """Without states, a policy that has no memory answers as stock PPO's does."""
    if lstm_states is None and policy.has_memory:
        raise ValueError(WRONG_ALGORITHM.format(type(policy).__name__))
    if policy.normalizer is not None:
        policy._played.add(policy, obs)
    output, rows = _run(policy, obs, lstm_states, episode_starts, _masks(policy, obs, action_masks))
    actions = policy.head.actions.to_env(output.distribution.get_actions(deterministic), clip=False)
    log_prob = output.distribution.log_prob(policy.head.actions.from_env(actions).float())
    results = tuple(map(rows.in_order, (actions, output.values.unsqueeze(1), log_prob)))
    return results if lstm_states is None else (*results, policy.lstm_actor.packed(output.state, lstm_states[0][0][0]))


def get_distribution(
    policy: Any, obs: Any, lstm_states: Any = None, episode_starts: Any = None, action_masks: Any = None
) -> Any:
    """The distribution, and the next states if any were given."""
    masks = _masks(policy, obs, action_masks)
    output, rows = _run(policy, obs, lstm_states and (lstm_states, lstm_states), episode_starts, masks)
    actor = output.actor
    actor = actor._replace(parameters=rows.in_order(actor.parameters), latent=rows.in_order(actor.latent))
    actor = actor._replace(sets=map_tensors(rows.in_order, actor.sets))
    distribution = output.distribution if 1 in rows.starts.shape else policy.distribution(actor, masks)
    if lstm_states is None:
        return distribution
    return distribution, policy.lstm_actor.packed(output.state, lstm_states[0][0]).pi


def predict_tensors(
    policy: Any, observation: Any, lstm_states: Any = None, episode_starts: Any = None, deterministic: bool = False
) -> Any:
    if lstm_states is None or isinstance(lstm_states, bool):  # Stock PPO's takes deterministic second.
        return policy.get_distribution(observation).get_actions(lstm_states or deterministic)
    distribution, lstm_states = policy.get_distribution(observation, lstm_states, episode_starts)
    return distribution.get_actions(deterministic), lstm_states


def predict_values(policy: Any, obs: Any, lstm_states: Any = None, episode_starts: Any = None) -> Tensor:
    output, rows = _run(policy, obs, lstm_states and (lstm_states, lstm_states), episode_starts, None)
    return rows.in_order(output.values.unsqueeze(1))


def evaluate_actions(
    policy: Any,
    obs: Any,
    actions: Tensor,
    lstm_states: Any = None,
    episode_starts: Any = None,
    action_masks: Any = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if policy.training:
        policy._played.is_learned_from = True
        if lstm_states is not None and policy.value_scale is not None and not policy.value_scale.count:
            raise ValueError(
                "normalize_values needs StatefulPPO, since RecurrentPPO hides its returns from the policy."
            )
    layout = policy.head.actions.layout
    if action_masks is None and layout is not None and has_mask_key(policy.observation_space) and policy.masking >= 0:
        action_masks = layout.narrowed(layout.observed(obs) != 0)
        is_padding = ~action_masks[:, : layout.sizes[0]].any(1, keepdim=True)
        action_masks = action_masks | is_padding
    masks = _masks(policy, obs, action_masks)
    output, rows = _run(policy, _inside(obs, policy.observation_space), lstm_states, episode_starts, masks)
    actions = policy.head.actions.from_env(_inside(rows.time_first(actions), policy.action_space))
    log_prob = output.distribution.log_prob(actions.float())
    entropy = None if (entropy := output.distribution.entropy()) is None else rows.in_order(entropy)
    return rows.in_order(output.values).unsqueeze(1), rows.in_order(log_prob), entropy


def _masks(policy: Any, obs: Any, action_masks: Any) -> Tensor | None:
    masks = policy.legal_actions(obs, action_masks, len(tree_leaves(obs)[0]))
    return None if masks is None else torch.as_tensor(masks, device=policy.device)


def _run(policy: Any, obs: Any, lstm_states: Any, episode_starts: Any, masks: Any) -> tuple[PolicyOutput, _Rows]:
    if lstm_states is None and policy.has_memory:
        raise ValueError(
            f"This {type(policy).__name__} has memory, so it cannot judge observations one by one. Give whole "
            "episodes to evaluate_sequence, or pass lstm_states and episode_starts."
        )
    state = PolicyState((), ()) if lstm_states is None else policy.lstm_actor.unpacked(*lstm_states)
    rows = _Rows(obs, None if lstm_states is None else lstm_states[0][0].shape[1], episode_starts)
    masks = None if masks is None else rows.time_first(masks)
    return policy.unroll(tree_map(rows.time_first, obs), state, rows.starts, masks), rows


def _inside(rows: Any, space: spaces.Space) -> Any:
    """Move the zeros of padding rows into a discrete space that does not hold 0."""
    if isinstance(space, spaces.Dict):
        return {key: _inside(part, space[key]) for key, part in rows.items()}
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows
    low = torch.as_tensor(space.start).to(rows)
    return rows.clamp(low, low + torch.as_tensor(n_choices(space)).to(rows) - 1)
