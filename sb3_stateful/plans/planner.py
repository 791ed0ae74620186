"""Choosing between a plan, a CUDA graph and plain torch."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_stateful.kernels.backend import backend_for
from sb3_stateful.plans.graphs import Graph, tensors_in
from sb3_stateful.plans.guard import Guard, hooks_in, obstacle_in
from sb3_stateful.plans.transfer import to_device, to_host

if TYPE_CHECKING:
    from sb3_stateful.plans.recorder import Plan

Results = tuple[Sequence[Tensor], Sequence[Tensor]]
Inference = Callable[[Sequence[Any]], tuple[list[np.ndarray], list[Tensor]]]

_MOST_PLANS = 16  # Each job may have this many plans, or this many graphs for each optimiser.
_TOO_MANY = f"it has already been compiled for {_MOST_PLANS} other shapes of input"
_MOST_WASTED = 8  # Recording takes as long as some dozens of calls, so a policy that keeps changing stays in torch.


class Planner:
    """A policy's plans. A deep copy of the policy, or its file, gets none.

    The functions that it gives out serve arguments of the same shapes, until code of a user's may have changed the
    policy. Each takes a ``key``, which stands for all that the work depends on apart from its arguments and the policy.
    """

    def __init__(self) -> None:
        self.obstacles: dict[str, str | None] = {}
        """For each job, why it last ran in torch, or ``None`` if it ran compiled."""
        self._recorded: dict[Hashable, tuple[Guard, Plan | None, str | None]] = {}
        self._n_wasted: collections.Counter[str] = collections.Counter()
        self.uses_graphs = False
        self._graphs: dict[Hashable, tuple[Guard, Graph]] = {}
        self._culprits: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, ()

    def inference(
        self, job: str, policy: nn.Module, function: Callable[..., Results], example: Sequence[Any], key: Hashable
    ) -> Inference:
        """``function`` without gradients. Of the two lists of tensors that it returns, the first becomes arrays.

        :param example: Arrays, which ``function`` gets as tensors on the policy's device, or tensors.
        """

        def recorded(*tensors: Tensor) -> Any:
            with torch.no_grad():
                return [[each.numpy(force=True) for each in results] for results in function(*tensors)]

        if self.uses_graphs:
            if (graphed := self.graphed(job, policy, function, example, key)) is not None:
                return functools.partial(_infer_in_torch, graphed, policy.device, copies=True)
        elif (plan := self._plan(job, policy, recorded, example, key)) is not None:
            return functools.partial(_infer, plan)
        return functools.partial(_infer_in_torch, function, policy.device)

    def graphed(
        self,
        job: str,
        policy: nn.Module,
        function: Callable[..., Any],
        example: Any,
        key: Hashable,
        optimizers: Sequence[Optimizer] = (),
    ) -> Callable[..., Any] | None:
        """``function`` as a CUDA graph, or ``None`` if the policy has hooks. Any class of module may be in a graph."""
        shapes = [(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf for leaf in tree_leaves(example)]
        key = job, tuple(map(id, optimizers)), key, id(policy), policy.training, *shapes
        if key in self._graphs and not self._graphs[key][0].holds():
            self._graphs = {}
        if key not in self._graphs:
            parts = dict(_parts(job, policy))
            obstacles = [f"{name} {hooks}" for name, part in parts.items() if (hooks := hooks_in(part))]
            if sum(other[:2] == key[:2] for other in self._graphs) >= _MOST_PLANS:  # type: ignore[index]
                obstacles.append(_TOO_MANY)
            if obstacles:
                self.obstacles[job] = obstacles[0]
                return None
            self._graphs[key] = Guard(list(parts.values())), Graph(job, policy, optimizers)
        graph = self._graphs[key][1]

        def call(*args: Any) -> Any:
            result = graph(function, *args)
            self.obstacles[job] = graph.obstacle
            return result

        return call

    def differentiation(
        self,
        policy: nn.Module,
        loss_of: Callable[..., Any],
        weights: list[Tensor],
        example: tuple[Any, ...],
        key: Hashable,
        obstacle: str | None,
    ) -> Callable[..., tuple[Any, list[Tensor | None] | None]]:
        """A function that returns what ``loss_of`` does, with the loss first, and then the gradients of ``weights``.

        Those are ``None`` on the torch path, where the loss has a graph. A plan overwrites its last results.

        :param obstacle: Why the caller cannot use a plan, if it cannot.
        """

        def recorded(*tensors: Tensor) -> Any:
            inputs = iter(tensors)
            result = loss_of(*tree_map_only(Tensor, lambda _: next(inputs), example))
            gradients = torch.autograd.grad(result[0], weights, allow_unused=True) if result[0].requires_grad else ()
            return tree_map_only(Tensor, Tensor.detach, result), _apart(gradients, weights) or [None] * len(weights)

        self.obstacles["update"] = obstacle
        key = key, *map(id, weights)
        prepare: Any = self.graphed if self.uses_graphs else self._plan
        if obstacle is not None or (plan := prepare("update", policy, recorded, tensors_in(example), key)) is None:
            return lambda *args: (loss_of(*args), None)
        if self.uses_graphs:
            return lambda *args: plan(*tensors_in(*args))
        targets = list(map(torch.from_numpy, plan.inputs))

        def replayed(*args: Any) -> Any:
            torch._foreach_copy_(targets, tensors_in(*args))
            plan.replay()
            return plan.result

        return replayed

    def _plan(self, job: str, policy: nn.Module, function: Any, example: Sequence[Any], key: Any) -> "Plan | None":
        # copy.copy gives two policies one planner, but each its own attributes.
        key = job, key, id(policy), *[(each.shape, each.dtype) for each in example]
        if (found := self._recorded.get(key)) is not None and not found[0].holds():
            self._recorded = {}  # The other plans are as stale, and hold the old weights.
            found = None
            self._n_wasted[job] += 1
        elif found is not None and self._n_wasted:
            del self._n_wasted[job]
        if found is None or torch.is_autocast_enabled("cpu") or torch.is_anomaly_enabled():
            if (obstacle := self._obstacle(job, policy)) is not None:
                self.obstacles[job] = obstacle
                return None
            found = self._recorded[key] = _record(job, policy, function, example)
        _, plan, self.obstacles[job] = found
        return plan

    def _obstacle(self, job: str, policy: nn.Module) -> str | None:
        if (weight := next(policy.parameters())).is_cuda:
            return "cuda_graphs is off"
        if backend_for(weight) != "cpu" or torch.is_anomaly_enabled():
            return "plans need float32 weights on the CPU, numba's compiler, and neither autocast nor anomaly detection"
        # The torch path asks at every call, so the part that was in the way last time is asked first.
        cleared: set[type] = set()
        for name, part in itertools.chain(self._suspect(job, policy), _parts(job, policy)):
            if (obstacle := obstacle_in(part, cleared)) is not None:
                self._culprits[job] = name
                return f"{name} {obstacle}"
        if self._n_wasted[job] >= _MOST_WASTED:
            return "the policy's modules or tensors kept being replaced"
        if sum(key[0] == job for key in list(self._recorded)) >= _MOST_PLANS:  # type: ignore[index]
            return _TOO_MANY
        return None

    def _suspect(self, job: str, policy: nn.Module) -> list[tuple[str, Any]]:
        name = self._culprits.get(job, "policy")
        try:
            return [(name, functools.reduce(getattr, name.split(".")[1:], policy))]
        except AttributeError:
            return []


def planners_in(policy: nn.Module) -> list[Planner]:
    return [module.planner for module in policy.modules() if "planner" in vars(module)]  # type: ignore[misc]


def _parts(job: str, policy: nn.Module) -> Iterator[tuple[str, Any]]:
    """A policy may name, in ``unused_in``, the children that a job does not run."""
    unused = tuple(f"policy.{name}." for name in getattr(policy, "unused_in", {}).get(job, ()))
    yield from (pair for pair in policy.named_modules(prefix="policy") if not f"{pair[0]}.".startswith(unused))


def _record(
    job: str, policy: nn.Module, function: Any, example: Sequence[Any]
) -> tuple[Guard, "Plan | None", str | None]:
    from sb3_stateful.plans.recorder import Plan, UnrecordableError  # Importing the package must load no compiler.

    try:
        outcome = Plan(function, example), None
    except UnrecordableError as error:
        outcome = None, str(error)  # type: ignore[assignment]
    return Guard([part for _, part in _parts(job, policy)]), *outcome


def _infer(plan: "Plan", args: Sequence[Any]) -> tuple[list[np.ndarray], list[Tensor]]:
    with plan.lock:
        for target, source in zip(plan.inputs, args, strict=True):
            target[...] = source if type(source) is np.ndarray else source.numpy(force=True)
        plan.replay()
        hosted, kept = plan.result
        return [each.copy() for each in hosted], [torch.from_numpy(each.copy()) for each in kept]


@torch.no_grad()
def _infer_in_torch(
    function: Callable[..., Results], device: Any, args: Sequence[Any], copies: bool = False
) -> tuple[list[np.ndarray], list[Tensor]]:
    hosted, kept = function(*to_device(args, device))
    return to_host(hosted), [each.clone() if copies else each for each in kept]


def _apart(gradients: Sequence[Tensor | None], weights: list[Tensor]) -> list[Tensor | None]:
    """Each in memory of its own that is laid out as its weight's, which is what ``backward`` would give."""
    seen: set[int] = set()

    def own(gradient: Tensor, weight: Tensor) -> Tensor:
        if gradient.data_ptr() in seen or gradient.stride() != weight.stride():  # Two biases may get one gradient.
            gradient = torch.empty_like(weight).copy_(gradient)
        seen.add(gradient.data_ptr())
        return gradient

    return [None if each is None else own(each, weight) for each, weight in zip(gradients, weights, strict=False)]
