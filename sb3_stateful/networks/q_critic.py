"""A critic of actions: the usual chain, whose core also reads the previous actions, and whose layers read the new."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state
from sb3_stateful.networks.features import Extraction
from sb3_stateful.networks.network import Memory, Network, hidden_layers, linear


class CriticView(NamedTuple):
    """What a group's critics read of some steps. Each tensor starts with the axes ``[T, B]``."""

    observations: Any
    context: Tensor | None
    """Who is in the game, and whose turn it is to be valued."""
    previous_actions: Tensor | None
    """Only a critic with a core needs them."""
    starts: Tensor


Recalled = list[tuple[Network, Memory]]


class QCritic(nn.Module):
    """
    :param n_beside: The number of columns that the layers read beside the features, the core's output and the actions.
    :param layers: The hidden widths and their activation.
    """

    def __init__(
        self, extractor: Any, core: Core | None, n_beside: int, action_width: int, layers: tuple[list[int], Any]
    ) -> None:
        super().__init__()
        widths, activation = layers
        n_others = n_beside + (0 if core is None else core.output_size) + action_width
        sizes: list[Any] = [[int(extractor.features_dim), n_others], *widths]
        self.extractor = extractor
        self.core = core
        self.hidden = hidden_layers(sizes, activation)
        self.output = linear(sizes[-1], 1)

    def network(self, extraction: Extraction, normalizer: nn.Module | None) -> Network:
        return Network(extraction, normalizer, self.extractor, self.core, (self.hidden, self.output), skips=True)


def recall(network: Network, view: CriticView, steps: slice, state: State | None) -> Memory:
    """What a critic makes of ``steps``. It does not depend on the actions that are to be valued."""
    starts = view.starts[steps]
    features = network.features(rows_of(view.observations, steps)).unflatten(0, starts.shape)
    beside = view.context, None if network.core is None else view.previous_actions
    if state is None:
        state = () if network.core is None else start_state(network.core, starts.shape[1], features.device)
    return network.remember([features, *(part[steps] for part in beside if part is not None)], state, starts)


def recall_all(
    policy: Any, view: CriticView, burn_in: int, actor_memory: Tensor | None, n_critics: int | None = None
) -> Recalled:
    """Each of the first ``n_critics``, with what it makes of the steps after the burn-in, which no gradient enters.

    :param actor_memory: ``[L * B, F]``, for critics that share the actor's core.
    """
    recalled = []
    for network in policy.critic_networks[:n_critics]:
        with torch.no_grad():
            state = recall(network, view, slice(burn_in), None).state if burn_in and network.core is not None else None
        memory = recall(network, view, slice(burn_in, None), state)
        if actor_memory is not None:
            memory.parts.append(actor_memory.detach().unflatten(0, memory.parts[0].shape[:2]))
        recalled.append((network, memory))
    return recalled


def lowest_value(recalled: Recalled, actions: Tensor) -> Tensor:
    return functools.reduce(torch.minimum, (q_value(*pair, actions) for pair in recalled))


def q_value(network: Network, memory: Memory, actions: Tensor) -> Tensor:
    """``[T, B]``, for ``actions`` of shape ``[T, B, action_width]``."""
    features, *others = memory.parts
    rest = torch.cat([*others, actions], 2) if others else actions
    return network.finish((features.flatten(0, 1), rest.flatten(0, 1)))[1].view(actions.shape[:2])


def rows_of(observations: Any, steps: slice) -> Any:
    """From ``[T, B, ...]``, or a dict of those, to the rows of ``steps``."""
    if isinstance(observations, dict):
        return {key: rows_of(part, steps) for key, part in observations.items()}
    return None if observations is None else observations[steps].flatten(0, 1)


def shifted(actions: Tensor, first: Tensor | None = None) -> Tensor:
    """The actions before each step of ``[T, B, width]``."""
    return torch.cat([torch.zeros_like(actions[:1]) if first is None else first[None], actions[:-1]])
