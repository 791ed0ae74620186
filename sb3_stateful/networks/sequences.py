"""What researchers are handed: whole sequences, time first, with actions as the env takes them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from sb3_stateful.cores.states import PolicyState
from sb3_stateful.envs.actions import ActionMap
from sb3_stateful.envs.spaces import by_path, n_choices
from sb3_stateful.masking.parts import leaves_of, nested, parts_in, path_to
from sb3_stateful.plans.trees import map_tensors


class SequenceDistribution:
    """The action distribution at each step. Every result starts with the axes ``[T, B]``.

    :param rows: The same distributions, with those two axes flattened.
    """

    def __init__(self, rows: Any, shape: torch.Size, actions: ActionMap) -> None:
        self._rows = rows
        self._shape = shape
        self._actions = actions

    def _by_step(self, rows: Any) -> Any:
        return map_tensors(lambda part: part.unflatten(0, self._shape), rows)

    @property
    def probs(self) -> Tensor:
        """For discrete actions, the probability of each choice, laid out as a mask is."""
        return self._by_step(self._rows.probs)

    @property
    def stddev(self) -> Tensor:
        """For Box actions, the Gaussian's, before any squashing."""
        return self._by_step(getattr(self._rows, "distribution", self._rows).stddev)

    @property
    def q_values(self) -> Tensor:
        """Under DQN, the value of each action."""
        return self._by_step(self._rows.q_values)

    def log_prob(self, actions: Tensor) -> Tensor | None:
        """It is ``None`` for an actor that is deterministic."""
        return self._by_step(self._rows.log_prob(self._actions.from_env(actions).float()))

    def entropy(self) -> Tensor | None:
        """It is ``None`` where there is no formula for it, as for squashed actions."""
        return self._by_step(self._rows.entropy())

    def sample(self) -> Tensor:
        return self._by_step(self._actions.to_env(self._rows.sample(), clip=False))

    def mode(self) -> Tensor:
        return self._by_step(self._actions.to_env(self._rows.mode(), clip=False))


class SequenceOutput(NamedTuple):
    distribution: SequenceDistribution
    values: Tensor | None
    """``[T, B]``: V, or off policy the lowest Q of the actions."""
    log_prob: Tensor | None
    """``[T, B]``, if actions were given."""
    features: Tensor
    """``[T, B, F]``: the output of the actor's core."""
    stats: dict[str, Tensor]
    """The measurements of the actor's core, such as its spikes, each ``[T, B, ...]``."""
    state: PolicyState
    """The state after the last step."""


class SequenceBatch(NamedTuple):
    """A minibatch. Each tensor starts with the axes ``[T, B]``."""

    observations: Any
    actions: Tensor
    episode_starts: Tensor
    weights: Tensor
    """Each row's share of a mean. It is 0 in a row that must not be learned from."""
    action_masks: Tensor | None
    returns: Tensor
    """Off policy, these are only the discounted rewards of ``n_steps``."""
    advantages: Tensor | None
    policy: Any
    """The policy that this batch trains, which in a game is one group's."""


def sequence_rows(observations: Any, space: spaces.Space, device: torch.device) -> tuple[Any, torch.Size]:
    """A user's observations, checked and flattened to ``[T * B, ...]``, and then ``[T, B]``."""
    if not isinstance(space, spaces.Dict):
        tensor = as_sequence("observations", observations, space, device)
        return tensor.flatten(0, 1), tensor.shape[:2]
    if len(observations := by_path(observations, space)) < len(space):
        raise ValueError(f"observations must be one dict with the keys {list(space)}, each of shape [T, B, ...].")
    shape = torch.Size(np.shape(observations[next(iter(space))])[:2])
    parts = {key: as_sequence(f"observations[{key!r}]", observations[key], space[key], device, shape) for key in space}
    return {key: part.flatten(0, 1) for key, part in parts.items()}, shape


def action_sequences(actions: Any, space: spaces.Space, device: torch.device, shape: torch.Size) -> Any:
    """A user's actions, checked. Those of a Dict or a Tuple have its structure, with ``[T, B, ...]`` for each part."""
    pairs = zip(leaves_of(space).items(), parts_in(space, actions), strict=True)
    return nested(
        space, (as_sequence(path_to("actions", name), own, leaf, device, shape) for (name, leaf), own in pairs)
    )


def flags_of(episode_starts: Any, shape: torch.Size) -> Tensor:
    flags = as_sequence("episode_starts", episode_starts, spaces.Discrete(2), torch.device("cpu"), shape)
    return flags.to(torch.bool, copy=True)


def mask_rows(action_masks: Any, shape: torch.Size) -> Any:
    """From ``[T, B, ...]`` to ``[T * B, ...]``, for each part that they have."""
    if isinstance(action_masks, dict):
        return {key: mask_rows(part, shape) for key, part in action_masks.items() if part is not None}
    masks = _tensor(action_masks)
    if masks.ndim < 3 or masks.shape[:2] != shape:
        raise ValueError(
            f"action_masks must have the shape [{shape[0]}, {shape[1]}, width], but got {list(masks.shape)}."
        )
    return masks.flatten(0, 1)


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def as_sequence(
    name: str, value: Any, space: spaces.Space, device: torch.device, steps_and_envs: torch.Size | None = None
) -> Tensor:
    """Check that ``value`` is ``[T, B]`` members of ``space``. An image may have its channels last, as in its env."""
    tensor = _tensor(value)
    shape = space.shape or ()
    if is_image_space(space) and tensor.ndim == 5 and tensor.shape[2:] != shape:
        tensor = tensor.movedim(4, 2)
    if tensor.ndim < 2 or tensor.shape != (*(steps_and_envs or tensor.shape[:2]), *shape) or not tensor.numel():
        raise ValueError(
            f"{name} must have the shape [{', '.join(map(str, (*(steps_and_envs or 'TB'), *shape)))}], with time "
            f"first, but got {list(tensor.shape)}. For a single episode, add an axis with [:, None]."
        )
    if tensor.is_floating_point() and not tensor.isfinite().all():
        raise ValueError(
            f"{name} holds NaN or infinity, at step {int(tensor.isfinite().logical_not().nonzero()[0, 0])}."
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = tensor.numpy(force=True) - space.start
        if (is_outside := (choices < 0) | (choices >= n_choices(space)) | (choices % 1 != 0)).any():
            raise ValueError(f"{name} holds a value outside {space}, at step {np.argwhere(is_outside)[0, 0]}.")
    return tensor.to(device)
