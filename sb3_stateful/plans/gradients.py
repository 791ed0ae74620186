"""Taking gradients in parts, in such a way that the weights end up as after one backward pass."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = list[Tensor | None]


def gradients_of(
    results: Sequence[Tensor], sources: Sequence[Tensor], d_results: Sequence[Tensor | None], keeps_graph: bool = False
) -> Gradients:
    """``torch.autograd.grad``, where any of the three may have no gradient."""
    pairs = [pair for pair in zip(results, d_results, strict=True) if pair[0].requires_grad and pair[1] is not None]
    wanted = [source for source in sources if source.requires_grad]
    if not (pairs and wanted):
        return [None] * len(sources)
    outputs, d_outputs = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, d_outputs, retain_graph=keeps_graph, allow_unused=True))
    return [next(found) if source.requires_grad else None for source in sources]


def nodes_behind(results: Iterable[Tensor]) -> set[Any]:
    """The operations of their graph. A leaf's node is left out, since a backward pass frees nothing there."""
    found = set()
    ahead = [result.grad_fn for result in results]
    while ahead:
        if (node := ahead.pop()) is not None and node not in found and node.next_functions:
            found.add(node)
            ahead += [earlier for earlier, _ in node.next_functions]
    return found


def laid_out_apart(gradients: Sequence[Tensor | None], weights: Sequence[Tensor]) -> Gradients:
    """Each in memory of its own that is laid out as its weight's, which is what ``backward`` would give."""
    seen: set[int] = set()

    def own(gradient: Tensor, weight: Tensor) -> Tensor:
        if gradient.data_ptr() in seen or gradient.stride() != weight.stride():  # Two biases may get one gradient.
            gradient = torch.empty_like(weight).copy_(gradient)
        seen.add(gradient.data_ptr())
        return gradient

    return [None if each is None else own(each, weight) for each, weight in zip(gradients, weights, strict=True)]


def _hooks_of(weight: Tensor) -> list[dict]:
    return [hooks for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks) if hooks]


def have_hooks(weights: Sequence[Tensor]) -> bool:
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)


@contextlib.contextmanager
def hooks_held_back(weights: Sequence[Tensor]) -> Iterator[None]:
    """A weight's hooks must see its whole gradient, once. They get it from :func:`through_hooks`."""
    held = [(hooks, dict(hooks)) for weight in weights for hooks in _hooks_of(weight)]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in held:
            hooks.update(before)


def through_hooks(gradients: Gradients, weights: Sequence[Tensor]) -> Gradients:
    def hooked(gradient: Tensor, weight: Tensor) -> Tensor | None:
        weight.grad = None
        weight.backward(gradient.clone())
        return weight.grad

    pairs = zip(gradients, weights, strict=True)
    return [hooked(each, weight) if each is not None and _hooks_of(weight) else each for each, weight in pairs]
