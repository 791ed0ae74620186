"""The boundary with stock ``RecurrentPPO``: the only place that knows how it holds state and minibatches.

It stores an ``(h, c)`` pair of shape ``[layers, n_envs, size]`` for each network. It cuts minibatches into
sequences, pads them with zeros and flattens them sequence first. And it hands the env the policy's actions
as they are, but for clipping, so a ``Discrete`` space's start and gSDE's rescaling are applied here.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.distributions import Distribution
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful.cores import State
from sb3_stateful.cores.states import PolicyState, state_from_rows, state_to_rows
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.networks.distributions import DiscreteDistribution
from sb3_stateful.networks.heads import ActorOutput, PolicyOutput

Pair = tuple[Tensor, ...]

_WRONG_ALGORITHM = (
    "{} has state, which this algorithm does not carry. Train it with StatefulPPO, sb3_contrib.RecurrentPPO "
    "or MADDPG. For a spiking actor without state, use PopSANPolicy with PPO and A2C, PopSANTD3Policy, "
    "PopSANSACPolicy or SpikingDQNPolicy."
)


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


class RecurrentPPOInterface(RecurrentActorCriticPolicy):
    """The methods that stock ``RecurrentPPO`` calls, with its signatures, written in terms of a policy's own.

    It is a ``RecurrentActorCriticPolicy`` because ``RecurrentPPO`` asks for one. It inherits no LSTM.
    """

    initial_state: Callable[[int], PolicyState]
    unroll: Callable[..., PolicyOutput]
    actor_features: Callable[..., Tensor]
    unroll_actor: Callable[..., ActorOutput]
    distribution: Callable[..., Distribution]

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
        self, obs: Any, lstm_states: Any = None, episode_starts: Any = None, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        if lstm_states is None:
            raise ValueError(_WRONG_ALGORITHM.format(type(self).__name__))
        output = self.unroll(obs, self.unpacked(*lstm_states), episode_starts.view(1, -1), self.observed_masks(obs))
        actions = self._to_algorithm(output.distribution.get_actions(deterministic))
        log_prob = output.distribution.log_prob(self._from_algorithm(actions))
        return actions, output.values.unsqueeze(1), log_prob, self.packed(output.state, log_prob)

    def get_distribution(self, obs: Any, lstm_states: Pair, episode_starts: Tensor) -> tuple[Distribution, Pair]:  # type: ignore[override]
        features, state = self.actor_features(obs), self.unpacked(lstm_states, lstm_states).actor
        output = self.unroll_actor(features.unsqueeze(0), state, episode_starts.view(1, -1))
        return self.distribution(output, self.observed_masks(obs)), self.lstm_actor.pack(output.state, features)

    def _predict(  # type: ignore[override]
        self, observation: Any, lstm_states: Pair, episode_starts: Tensor, deterministic: bool = False
    ) -> tuple[Tensor, Pair]:
        distribution, lstm_states = self.get_distribution(observation, lstm_states, episode_starts)
        return distribution.get_actions(deterministic), lstm_states

    def predict_values(self, obs: Any, lstm_states: Pair, episode_starts: Tensor) -> Tensor:  # type: ignore[override]
        state = self.unpacked(lstm_states, lstm_states)
        return self.unroll(obs, state, episode_starts.view(1, -1), None).values.unsqueeze(1)

    def evaluate_actions(  # type: ignore[override]
        self, obs: Any, actions: Tensor, lstm_states: RNNStates, episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        n_sequences = lstm_states.pi[0].shape[1]

        def time_first(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (n_sequences, -1)).transpose(0, 1).flatten(0, 1)

        def sequence_first(rows: Tensor) -> Tensor:
            return rows.view(-1, n_sequences).T.flatten()

        obs, masks = tree_map(time_first, obs), None
        if (layout := self._observed_layout) is not None:
            masks = layout.newest(obs[MASK_KEY]).bool()
            masks = masks | ~masks.any(1, keepdim=True)  # A padding row is all False.
        starts = episode_starts.view(n_sequences, -1).T
        output = self.unroll(_inside(obs, self.observation_space), self.unpacked(*lstm_states), starts, masks)
        actions = self._from_algorithm(_inside(time_first(actions), self.action_space))
        log_prob, entropy = output.distribution.log_prob(actions), output.distribution.entropy()
        values = sequence_first(output.values).unsqueeze(1)
        return values, sequence_first(log_prob), None if entropy is None else sequence_first(entropy)

    def packed(self, state: PolicyState, like: Tensor) -> RNNStates:
        pi, vf = (self.lstm_actor.pack(part, like) for part in state)
        return RNNStates(pi, pi if self.shared_lstm else vf)

    def unpacked(self, pi: Pair, vf: Pair) -> PolicyState:
        return PolicyState(*map(self.lstm_actor.unpack, (pi, vf), self._state_shapes))

    @property
    def _observed_layout(self) -> MaskLayout | None:
        is_observed = has_mask_key(self.observation_space)
        return self.action_dist.layout if is_observed and isinstance(self.action_dist, DiscreteDistribution) else None

    def observed_masks(self, obs: Any) -> Tensor | None:
        """The masks in a batch of observations, which are the only ones that a stock algorithm can pass on."""
        if (layout := self._observed_layout) is None:
            return None
        masks = layout.newest(obs[MASK_KEY])
        return torch.as_tensor(layout.validate(masks, len(masks)), device=masks.device)

    def _offset_and_scale(self, like: Tensor) -> tuple[Tensor, Tensor | int]:
        space = self.action_space
        if self.squash_output and isinstance(space, spaces.Box):
            low, high = (torch.as_tensor(end).to(like).flatten() for end in (space.low, space.high))
            return (high + low) / 2, (high - low) / 2
        return torch.as_tensor(getattr(space, "start", 0)).to(like), 1

    def _to_algorithm(self, actions: Tensor) -> Tensor:
        offset, scale = self._offset_and_scale(actions)
        return (actions * scale + offset).reshape(-1, *self.action_space.shape or ())

    def _from_algorithm(self, actions: Tensor) -> Tensor:
        actions = actions.reshape(len(actions), -1).float()
        offset, scale = self._offset_and_scale(actions)
        return (actions - offset) / scale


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
