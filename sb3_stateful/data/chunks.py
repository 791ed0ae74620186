"""Minibatches: dense ``[bptt_steps, n_chunks]`` blocks of a rollout, all of one shape."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sb3_stateful.cores.states import PolicyState

if TYPE_CHECKING:
    from sb3_stateful.data.rollout import ChunkBuffer


class Minibatch(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    observations: Any
    actions: Tensor
    masks: Tensor | None
    old_values: Tensor
    old_log_prob: Tensor
    returns: Tensor
    advantages: Tensor
    weights: Tensor
    """Each row's share of a mean. It is 0 for a row that only fills the block."""
    starts: Tensor
    """bool ``[T, B]``, on the CPU."""
    state: PolicyState

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"StatefulPPO's minibatches are dense chunks and have no {name!r}, so a train() that was written for "
            "another algorithm does not fit them. To add a term to the loss, override extra_loss(batch, output)."
        )


class Chunks:
    """A full rollout on the device. Chunk ``k`` of env ``e`` has the number ``k * n_envs + e``.

    :param batch_size: Transitions per minibatch, which is rounded to whole chunks. ``None`` is all of them.
    :param normalize_advantage: Whether each minibatch's advantages get mean 0 and deviation 1.
    :param total: Sums a tensor over all processes, so that their minibatches count as one.
    :param advantages: In place of the buffer's.
    :param most: The largest of a count over all processes. In a game, each has its own number of moves.
    """

    def __init__(
        self,
        buffer: "ChunkBuffer",
        batch_size: int | None = None,
        normalize_advantage: bool = False,
        total: Callable[[Tensor], Tensor] = lambda tensor: tensor,
        advantages: Any = None,
        most: Callable[[int], int] = lambda count: count,
    ) -> None:
        self._normalize_advantage = normalize_advantage
        self._total = total
        self._length = buffer.bptt_steps
        self._n_envs = buffer.n_envs
        self._n_steps = buffer.buffer_size
        self._n_chunks = len(buffer.states) * buffer.n_envs
        self._device = buffer.device
        wanted = self._n_chunks if batch_size is None else max(1, round(batch_size / self._length))
        self._width = min(self._n_chunks, wanted)

        def to_device(array: Any) -> Tensor:
            return torch.as_tensor(array).flatten(0, 1).to(self._device)

        self._observations_at = buffer.observations_at()
        self._actions = to_device(buffer.actions)
        self._masks = None if buffer.action_masks is None else to_device(buffer.action_masks)
        advantages = buffer.advantages if advantages is None else advantages
        scalars = (buffer.values, buffer.log_probs, buffer.returns, advantages)
        self._scalars = to_device(torch.stack(list(map(torch.as_tensor, scalars)), -1))
        self._starts = buffer.episode_starts.astype(bool).ravel()
        self._played = buffer.played.ravel()
        self._state = PolicyState.joined(buffer.states)
        self._learned = buffer.chunks_to_learn_from()
        self._n_blocks = most(-(-len(self._learned) // self._width))
        self._whole_rollout: list[Minibatch] = []

    def epoch(self) -> Iterator[Minibatch]:
        """Every transition once, in random order."""
        if self._width < self._n_chunks:
            return self._blocks(np.random.permutation(self._learned), self._width, self._n_blocks)
        # A single minibatch is the same in any order, so it is built once.
        self._whole_rollout = self._whole_rollout or list(self._blocks(self._learned, self._width, self._n_blocks))
        return iter(self._whole_rollout)

    def in_time_order(self, envs: slice = slice(None)) -> Iterator[Minibatch]:
        """The first chunk of each of ``envs``, then the second of each, and so on."""
        chunks = np.arange(self._n_chunks).reshape(-1, self._n_envs)[:, envs]
        return self._blocks(chunks.ravel(), chunks.shape[1], len(chunks))

    @torch.no_grad()
    def refresh_states(self, advance: Callable[[Minibatch, PolicyState], PolicyState]) -> None:
        """Recompute the state at each chunk start with the current weights, from the rollout's first state.

        :param advance: Gives the state after a block, from the state before it.
        """
        by_step = self._state.map(lambda part: part.unflatten(0, (-1, self._n_envs)))
        # Without gradients, twice a minibatch takes less memory than the minibatch itself does.
        for first in range(0, self._n_envs, 2 * self._width):
            envs = slice(first, first + 2 * self._width)
            state = by_step.map(itemgetter((0, envs)))
            for k, block in zip(range(1, self._n_chunks // self._n_envs), self.in_time_order(envs), strict=False):
                state = advance(block, state)
                for stored, new in zip(tree_leaves(by_step), tree_leaves(state), strict=True):
                    stored[k, envs] = new
        self._whole_rollout = []

    def _blocks(self, order: np.ndarray, width: int, n_blocks: int) -> Iterator[Minibatch]:
        """All but the observations, which may be large, are gathered for every block at once."""
        chunks = np.resize(order, (n_blocks, 1, width))
        steps = chunks // self._n_envs * self._length + np.arange(self._length)[:, None]
        # The last block repeats earlier chunks, and a short chunk its last step, so filler is valid input.
        rows = np.minimum(steps, self._n_steps - 1) * self._n_envs + chunks % self._n_envs
        counted = (np.arange(chunks.size).reshape(chunks.shape) < len(order)) & (steps < self._n_steps)
        counted &= self._played[rows]
        starts = torch.from_numpy(self._starts[rows])
        row_index, chunk_index, is_counted = (
            torch.from_numpy(array.reshape(n_blocks, -1)).to(self._device, non_blocking=True)
            for array in (rows, chunks, counted)
        )

        *scalars, advantages = self._scalars[row_index].permute(2, 0, 1).contiguous()
        masks = [None] * n_blocks if self._masks is None else self._masks[row_index]
        columns = (self._actions[row_index], masks, *scalars, *self._weigh(advantages, is_counted.float()), starts)
        states = self._state.map(lambda part: part[chunk_index].unbind())
        for i, (index, *block) in enumerate(zip(row_index, *columns, strict=True)):
            yield Minibatch(self._observations_at(index), *block, state=states.map(itemgetter(i)))  # type: ignore[misc]

    def _weigh(self, advantages: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """The advantages and the weights of blocks of rows, ``[n_blocks, T * B]``."""
        count = self._total(counted.sum(1, keepdim=True)).clamp(min=1)
        if self._normalize_advantage:
            centred = (advantages - self._total((advantages * counted).sum(1, keepdim=True)) / count) * counted
            std = (self._total(centred.square().sum(1, keepdim=True)) / (count - 1)).sqrt()
            advantages = torch.where(count > 1, centred / (std + 1e-8), advantages)  # One row has no spread.
        return advantages, counted / count
