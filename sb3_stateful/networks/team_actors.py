"""The decentralised actors: each reads its own agent's observation, and nothing else."""

import copy
from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_stateful.cores import Core, State
from sb3_stateful.cores.chain import Chain
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.data.windows import Steps
from sb3_stateful.envs.actions import Actions
from sb3_stateful.envs.team import Block, width
from sb3_stateful.networks.range_watch import RangeWatch
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.stacked import Cores, StackedMLP, numbered
from sb3_stateful.networks.team_features import Extractor, channels_first, needs_extractor


class BlockActors(nn.Module):
    """The actors of agents that have the same spaces.

    :param leaders: For each of these agents, a number that is the same for those that share a network.
    :param has_core: Whether the policy is one with a core. A features extractor gets one around it either way.
    :param actions: What their outputs mean.
    """

    def __init__(
        self, block: Block, leaders: Sequence[int], spec: NetworkSpec, has_core: bool, actions: Actions
    ) -> None:
        super().__init__()
        self.block, self.owners, self.actions = block, numbered(leaders), actions
        space, n_outputs = block.observation_space, actions.n_outputs
        self.cores: Cores | None = None
        if has_core or needs_extractor(space, spec.options):
            self.cores = Cores(self.owners, lambda: _own_layers(space, n_outputs, spec, has_core))
        self.head: StackedMLP | None = None
        if spec.spiking is None:
            n_inputs = spaces.flatdim(space) if self.cores is None else self.cores.output_size
            sizes = [*spec.layers("pi", default=[64] if has_core else [64, 64]), n_outputs]
            activation, gains = spec.options["activation_fn"], actions.initial_gains
            self.head = StackedMLP(self.owners, [n_inputs], sizes, activation, gains)
        self.n_state_parts = 0 if self.cores is None else self.cores.n_parts * len(block)
        self._range_watch = None if spec.options.get("normalize_observations") else RangeWatch()

    def own(self, joint: Tensor, columns: slice) -> Tensor:
        """From ``[T, B, everyone's columns]`` to ``[agents, T, B, one agent's columns]``."""
        return joint[..., columns].unflatten(-1, (len(self.block), width(columns) // len(self.block))).movedim(2, 0)

    def replay(self, steps: Steps) -> tuple[Tensor, Tensor, list[dict[str, Tensor]]]:
        """After the burn-in: the outputs and the masks, each ``[agents, L, B, ...]``, and each agent's spikes."""
        x, masks = self.own(steps.features, self.block.features), steps.masks[steps.burn_in :]
        if self.cores is None:
            x, spikes = x[:, steps.burn_in :], [dict[str, Tensor]()] * len(self.block)
        else:
            x, spikes = self.cores.replay(x, steps.starts[self.block.agents], steps.burn_in)
        return x if self.head is None else self.head(x), self.own(masks, self.block.masks), spikes

    def step(self, features: Tensor, state: State, starts: Tensor, acting: Tensor | None) -> tuple[Tensor, State]:
        """The outputs, ``[agents, 1, B, width]``, for ``features``, ``[1, B, n_features]``. See :meth:`Cores.step`."""
        x = self.own(features, self.block.features)
        if self.cores is not None:
            if self._range_watch and isinstance(core := self.cores.by_agent[0], SpikingActor) and acting is None:
                self._range_watch.observe(core.encoder, x.flatten(0, 2))
            x, state = self.cores.step(x, state, starts, None if acting is None else acting[self.block.agents])
        return x if self.head is None else self.head(x), state

    def copy_of(self, position: int) -> Core:
        """The actor of the block's agent at ``position``, as an ordinary core with ordinary weights."""
        core = None if self.cores is None else copy.deepcopy(self.cores.by_agent[position])
        head = None if self.head is None else self.head.unstacked(self.owners[position])
        return Chain(spaces.flatdim(self.block.observation_space), None, core, head, self.actions.n_outputs)


def _own_layers(space: spaces.Space, n_outputs: int, spec: NetworkSpec, has_core: bool) -> Core:
    """Everything of an actor that cannot be stacked. It reads the agent's flattened observation."""
    options = spec.options | spec.actor_extractor(channels_first(space))
    size, skips = spaces.flatdim(space), spec.options.get("skip_connection", False)
    if not needs_extractor(space, options):
        plain = spec.actor_core(size, n_outputs, space)
        return Chain(size, None, plain, None, size + plain.output_size, skips) if skips else plain
    extractor = Extractor(space, options)
    core = spec.actor_core(extractor.features_dim, n_outputs, channels_first(space)) if has_core else None
    output_size = extractor.features_dim if core is None else core.output_size + skips * core.input_size
    return Chain(size, extractor, core, None, output_size, skips)


def joined(by_block: Sequence[Tensor]) -> Tensor:
    """From one ``[agents, T, B, width]`` for each block to ``[T, B, action_width]``."""
    parts = [part.movedim(0, 2).flatten(2) for part in by_block]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
