"""The boundary with stock ``RecurrentPPO``: the only place that knows how it holds state and minibatches.

It stores an ``(h, c)`` pair of shape ``[layers, n_envs, size]`` for each network. It cuts minibatches into
sequences, pads them with zeros and flattens them sequence first. And it hands the env the policy's actions
as they are, but for clipping, so a ``Discrete`` space's start and gSDE's rescaling are applied here.
"""

import math
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.distributions import Distribution
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful.cores import State
from sb3_stateful.cores.states import PolicyState, state_from_rows, state_to_rows
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.networks.distributions import DiscreteDistribution
from sb3_stateful.networks.heads import ActorOutput, PolicyOutput
from sb3_stateful.networks.normalizer import ObservationNormalizer, ValueScale

Pair = tuple[Tensor, ...]

_WRONG_ALGORITHM = (
    "{} has state, which this algorithm does not carry. Train it with StatefulPPO, StatefulSAC, StatefulTD3, "
    "StatefulDQN or sb3_contrib.RecurrentPPO. For a spiking actor without state, use PopSANPolicy with PPO and A2C, "
    "PopSANTD3Policy, PopSANSACPolicy or SpikingDQNPolicy."
)


_NETWORK = "To change the network, give it a features_extractor_class or a core, or override unroll."
_INSTEAD = dict.fromkeys(("forward", "predict_values", "get_distribution", "_predict", "extract_features"), _NETWORK)
_INSTEAD |= {
    "evaluate_actions": f"To add a term to the loss, override StatefulPPO.extra_loss. {_NETWORK}",
    "_get_action_dist_from_latent": "Override distribution instead.",
    "_build_mlp_extractor": "Give it a net_arch or a core instead.",
}


class Packing(NamedTuple):
    """Fits a state into an ``(h, c)`` pair. ``RecurrentPPO`` takes the first two fields for an LSTM's."""

    num_layers: int
    hidden_size: int
    is_lstm: bool
    """Whether the states already are such pairs. If not, they are flattened and split between the two."""

    def pack(self, state: State, like: Tensor) -> Pair:
        """:param like: Any tensor with one row per env, on the state's device."""
        if self.is_lstm and state:
            return tuple(part.transpose(0, 1) for part in state)
        rows = state_to_rows(state, like).float()
        rows = torch.nn.functional.pad(rows, (0, 2 * self.num_layers * self.hidden_size - rows.shape[1]))
        return rows.view(len(rows), 2, self.num_layers, -1).permute(1, 2, 0, 3).unbind()

    def unpack(self, pair: Pair, shapes: list[torch.Size]) -> State:
        return state_from_rows(torch.cat([part.transpose(0, 1).flatten(1) for part in pair], 1), shapes)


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


class RecurrentPPOInterface(RecurrentActorCriticPolicy):
    """The methods that stock ``RecurrentPPO`` calls, with its signatures, written in terms of a policy's own.

    It is a ``RecurrentActorCriticPolicy`` because ``RecurrentPPO`` asks for one. It inherits no LSTM.
    """

    initial_state: Callable[[int], PolicyState]
    unroll: Callable[..., PolicyOutput]
    actor_features: Callable[..., Tensor]
    unroll_actor: Callable[..., ActorOutput]
    distribution: Callable[..., Distribution]
    masks_for: Callable[..., Tensor | None]
    masking: Tensor
    normalizer: ObservationNormalizer | None
    value_scale: ValueScale | None

    @property
    def has_memory(self) -> bool:
        return any(self._state_shapes)

    @cached_property
    def _state_shapes(self) -> list[list[torch.Size]]:
        return [[part.shape[1:] for part in state] for state in self.initial_state(1)]

    @cached_property
    def lstm_actor(self) -> Packing:  # type: ignore[override]
        actor, critic = self._state_shapes
        if len(actor) == 2 and actor[0] == actor[1] and len(actor[0]) == 2 and critic in (actor, []):
            return Packing(actor[0][0], actor[0][1], is_lstm=True)
        largest = max(sum(shape.numel() for shape in shapes) for shapes in (actor, critic))
        return Packing(1, max(1, math.ceil(largest / 2)), is_lstm=False)

    @property
    def lstm_hidden_state_shape(self) -> tuple[int, int, int]:  # type: ignore[override]
        return self.lstm_actor.num_layers, 1, self.lstm_actor.hidden_size

    def __getattr__(self, name: str) -> Any:
        if name in ("actor", "q_net"):  # TD3, SAC and DQN look for these first.
            raise AttributeError(_WRONG_ALGORITHM.format(type(self).__name__))
        return super().__getattr__(name)

    def forward(  # type: ignore[override]
        self,
        obs: Any,
        lstm_states: Any = None,
        episode_starts: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, ...]:
        """Without states, a policy that has no memory answers as stock PPO's does."""
        if lstm_states is None and self.has_memory:
            raise ValueError(_WRONG_ALGORITHM.format(type(self).__name__))
        output, rows = self._run(obs, lstm_states, episode_starts, action_masks)
        actions = self.to_env(output.distribution.get_actions(deterministic))
        log_prob = output.distribution.log_prob(self.from_env(actions))
        results = tuple(map(rows.in_order, (actions, output.values.unsqueeze(1), log_prob)))
        return results if lstm_states is None else (*results, self.packed(output.state, lstm_states[0][0][0]))

    def get_distribution(  # type: ignore[override]
        self, obs: Any, lstm_states: Any = None, episode_starts: Any = None, action_masks: Any = None
    ) -> Any:
        """The distribution, and the next states if any were given."""
        rows = _Rows(obs, None if lstm_states is None else lstm_states[0].shape[1], episode_starts)
        state = self._unpacked_or_none(lstm_states and (lstm_states, lstm_states)).actor
        features = self.actor_features(tree_map(rows.time_first, obs))
        output = self.unroll_actor(features.unflatten(0, rows.starts.shape), state, rows.starts)
        output = output._replace(parameters=rows.in_order(output.parameters), latent=rows.in_order(output.latent))
        distribution = self.distribution(output, self.masks_for(obs, action_masks, len(features)))
        return (
            distribution
            if lstm_states is None
            else (distribution, self.lstm_actor.pack(output.state, lstm_states[0][0]))
        )

    def _predict(  # type: ignore[override]
        self, observation: Any, lstm_states: Any = None, episode_starts: Any = None, deterministic: bool = False
    ) -> Any:
        if lstm_states is None or isinstance(lstm_states, bool):  # Stock PPO's takes deterministic second.
            return self.get_distribution(observation).get_actions(lstm_states or deterministic)
        distribution, lstm_states = self.get_distribution(observation, lstm_states, episode_starts)
        return distribution.get_actions(deterministic), lstm_states

    def predict_values(self, obs: Any, lstm_states: Any = None, episode_starts: Any = None) -> Tensor:  # type: ignore[override]
        rows = _Rows(obs, None if lstm_states is None else lstm_states[0].shape[1], episode_starts)
        state = self._unpacked_or_none(lstm_states and (lstm_states, lstm_states))
        return rows.in_order(self.unroll(tree_map(rows.time_first, obs), state, rows.starts, None).values.unsqueeze(1))

    def evaluate_actions(  # type: ignore[override]
        self, obs: Any, actions: Tensor, lstm_states: Any = None, episode_starts: Any = None, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.normalizer is not None and self.training and lstm_states is not None and not self.normalizer.is_used:
            warnings.warn(
                "normalize_observations has no effect, because only StatefulPPO moves the statistics.", stacklevel=2
            )
        if self.value_scale is not None and self.training and lstm_states is not None and not self.value_scale.count:
            raise ValueError("normalize_values needs StatefulPPO, which moves the statistics. Use it, or VecNormalize.")
        if action_masks is None and (layout := self._observed_layout) is not None and self.masking >= 0:
            action_masks = layout.newest(obs[MASK_KEY]).bool()
            action_masks = action_masks | ~action_masks.any(1, keepdim=True)  # A padding row is all False.
        output, rows = self._run(_inside(obs, self.observation_space), lstm_states, episode_starts, action_masks)
        distribution = output.distribution
        log_prob = distribution.log_prob(self.from_env(_inside(rows.time_first(actions), self.action_space)))
        entropy = None if (entropy := distribution.entropy()) is None else rows.in_order(entropy)
        return rows.in_order(output.values).unsqueeze(1), rows.in_order(log_prob), entropy

    def _run(self, obs: Any, lstm_states: Any, episode_starts: Any, action_masks: Any) -> tuple[PolicyOutput, "_Rows"]:
        state = self._unpacked_or_none(lstm_states)
        rows = _Rows(obs, None if lstm_states is None else lstm_states[0][0].shape[1], episode_starts)
        masks = self.masks_for(obs, action_masks, rows.starts.numel())
        obs, masks = tree_map(rows.time_first, obs), None if masks is None else rows.time_first(masks)
        return self.unroll(obs, state, rows.starts, masks), rows

    def _unpacked_or_none(self, lstm_states: Any) -> PolicyState:
        if lstm_states is not None:
            return self.unpacked(*lstm_states)
        if self.has_memory:
            raise ValueError(
                f"This {type(self).__name__} has memory, so it cannot judge observations one by one. Give whole "
                "episodes to evaluate_sequence, or pass lstm_states and episode_starts."
            )
        return PolicyState((), ())

    def packed(self, state: PolicyState, like: Tensor) -> RNNStates:
        pi, vf = (self.lstm_actor.pack(part, like) for part in state)
        return RNNStates(pi, vf if state.critic else pi)

    def unpacked(self, pi: Pair, vf: Pair) -> PolicyState:
        return PolicyState(*map(self.lstm_actor.unpack, (pi, vf), self._state_shapes))

    @property
    def _observed_layout(self) -> MaskLayout | None:
        is_observed = has_mask_key(self.observation_space)
        return self.action_dist.layout if is_observed and isinstance(self.action_dist, DiscreteDistribution) else None

    def _offset_and_scale(self, like: Tensor) -> tuple[Tensor, Tensor | int]:
        space = self.action_space
        if self.squash_output and isinstance(space, spaces.Box):
            low, high = (torch.as_tensor(end).to(like).flatten() for end in (space.low, space.high))
            return (high + low) / 2, (high - low) / 2
        return torch.as_tensor(getattr(space, "start", 0)).to(like), 1

    def to_env(self, actions: Tensor) -> Tensor:
        """From the distribution's actions to the env's, but for clipping."""
        offset, scale = self._offset_and_scale(actions)
        return (actions * scale + offset).reshape(-1, *self.action_space.shape or ())

    def from_env(self, actions: Tensor) -> Tensor:
        actions = actions.reshape(len(actions), -1).float()
        offset, scale = self._offset_and_scale(actions)
        return (actions - offset) / scale


def warn_of_overrides(policy: RecurrentPPOInterface) -> None:
    """Our algorithms call none of the methods above."""
    for name, instead in _INSTEAD.items():
        if getattr(type(policy), name) is not getattr(RecurrentPPOInterface, name):
            warnings.warn(
                f"{type(policy).__name__} overrides {name}, which StatefulPPO does not call. {instead}", stacklevel=5
            )


def _inside(rows: Any, space: spaces.Space) -> Any:
    """Move the zeros of padding rows into a discrete space that does not hold 0."""
    if isinstance(space, spaces.Dict):
        return {key: _inside(part, space[key]) for key, part in rows.items()}
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows
    low = torch.as_tensor(space.start).to(rows)
    return rows.clamp(
        low, low + torch.as_tensor(space.n if isinstance(space, spaces.Discrete) else space.nvec).to(rows) - 1
    )
