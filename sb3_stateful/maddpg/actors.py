"""The decentralised actors: each reads its own agent's observation, and nothing else."""

import copy
from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_stateful.cores import State
from sb3_stateful.cores.chain import Chain
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.maddpg.architecture import Architecture
from sb3_stateful.maddpg.batch import Steps
from sb3_stateful.maddpg.networks import Cores, StackedMLP, numbered
from sb3_stateful.maddpg.team import Block, width
from sb3_stateful.policies.range_watch import RangeWatch


class BlockActors(nn.Module):
    """The actors of agents that have the same spaces.

    :param leaders: For each of these agents, a number that is the same for those that share a network.
    """

    def __init__(self, block: Block, leaders: Sequence[int], architecture: Architecture) -> None:
        super().__init__()
        self.block, self.owners = block, numbered(leaders)
        space, n_outputs = block.observation_space, block.actions.width
        self.cores: Cores | None = None
        if architecture.has_actor_core(space):
            self.cores = Cores(self.owners, lambda: architecture.actor_core(space, n_outputs))
        self.head: StackedMLP | None = None
        if (layers := architecture.head_layers) is not None:
            n_inputs = spaces.flatdim(space) if self.cores is None else self.cores.output_size
            sizes, gains = [*layers, n_outputs], block.actions.initial_gains
            self.head = StackedMLP(self.owners, [n_inputs], sizes, architecture.activation, gains)
        self.n_state_parts = 0 if self.cores is None else self.cores.n_parts * len(block)
        self._range_watch = RangeWatch()

    def own(self, joint: Tensor, columns: slice) -> Tensor:
        """From ``[T, B, everyone's columns]`` to ``[agents, T, B, one agent's columns]``."""
        return joint[..., columns].unflatten(-1, (len(self.block), width(columns) // len(self.block))).movedim(2, 0)

    def replay(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The outputs and the masks after the burn-in, each ``[agents, L, B, ...]``."""
        x = self.own(steps.features, self.block.features)
        if self.cores is None:
            x = x[:, steps.burn_in :]
        else:
            x = self.cores.replay(x, steps.starts[self.block.agents], steps.burn_in)
        return x if self.head is None else self.head(x), self.own(steps.masks[steps.burn_in :], self.block.masks)

    def step(self, features: Tensor, state: State, starts: Tensor, acting: Tensor) -> tuple[Tensor, State]:
        """The outputs, ``[agents, 1, B, width]``, for ``features``, ``[1, B, n_features]``. See :meth:`Cores.step`."""
        x = self.own(features, self.block.features)
        if self.cores is not None:
            if isinstance(core := self.cores.by_agent[0], SpikingActor) and acting[self.block.agents].all():
                self._range_watch.observe(core.encoder, x.flatten(0, 2))
            x, state = self.cores.step(x, state, starts, acting[self.block.agents])
        return x if self.head is None else self.head(x), state


class AgentActor(Chain):
    """A copy of one agent's deterministic actor, as an ordinary core with ordinary weights.

    Its input, ``[B, input_size]``, is the agent's observation after ``policies.features.preprocess``, with each
    part flattened and a Dict's parts joined in the order of ``observation_space``. Images keep their own axis
    order. If training used ``VecNormalize``, ``model.normalizer.of(columns)`` must be applied to that input.

    Its output is ``[B, output_size]``. For a Box, the action is ``low + (tanh(output) + 1) / 2 * (high - low)``.
    Otherwise it holds logits in ``MaskLayout(action_space)``'s order, and the action on each axis is the
    space's ``start`` plus the index of the largest legal one.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    columns: slice
    """Where the input lies among the features of the joint observation."""

    def __init__(self, actors: BlockActors, position: int, member: Block) -> None:
        network = actors.owners[position]
        core = None if actors.cores is None else copy.deepcopy(actors.cores.by_agent[position])
        head = None if actors.head is None else actors.head.unstacked(network)
        super().__init__(width(member.features), None, core, head, member.actions.width)
        self.observation_space, self.action_space = member.observation_space, member.actions.space
        self.columns = member.features


def joined(by_block: Sequence[Tensor]) -> Tensor:
    """From one ``[agents, T, B, width]`` for each block to ``[T, B, action_width]``."""
    parts = [part.movedim(0, 2).flatten(2) for part in by_block]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
