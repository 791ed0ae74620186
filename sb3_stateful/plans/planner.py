"""Choosing between a plan, a CUDA graph and plain torch.

The modules that make plans are imported on first use, so that importing the package loads no compiler.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from sb3_stateful._transfer import to_device, to_host
from sb3_stateful.plans.detours import hooks_in
from sb3_stateful.plans.gradients import Gradients, laid_out_apart
from sb3_stateful.plans.graphs import Graph
from sb3_stateful.plans.trees import map_tensors, tensors_in
from sb3_stateful.plans.watch import Watch

if TYPE_CHECKING:
    from sb3_stateful.plans.jobs import Job
    from sb3_stateful.plans.plan import Plan

Results = tuple[Sequence[Tensor], Sequence[Tensor]]
Inference = Callable[[Sequence[Any]], tuple[list[np.ndarray], list[Tensor]]]

_MOST_PLANS = 16  # Each job may have this many plans, or this many graphs for each optimiser.
_TOO_MANY = f"it has already been compiled for {_MOST_PLANS} other shapes of input"


class Planner:
    """A policy's plans. A deep copy of the policy, or its file, gets none.

    The functions that it gives out serve arguments of the same shapes, whatever is done to the policy between calls.
    Each takes a ``key``, which stands for all that the work depends on apart from its arguments and the policy.
    """

    is_on = True

    def __init__(self) -> None:
        self.uses_graphs = False
        self.obstacles: dict[str, str | None] = {}
        """For each job, why all of it last ran in torch, or ``None`` if it ran compiled."""
        self.seconds: dict[str, float] = collections.defaultdict(float)
        """The time of each part that has run in torch within a plan."""
        self.reasons: dict[str, str] = {}
        """Why each of those did."""
        self.unsteady: dict[str, str] = {}
        """The parts of a user's that may be pure but are no longer recorded, each with the reason."""
        self._jobs: dict[Any, Job] = {}
        self._graphs: dict[Any, tuple[Any, Graph]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, ()

    def inference(
        self, job: str, policy: nn.Module, function: Callable[..., Results], example: Sequence[Any], key: Hashable
    ) -> Inference:
        """``function`` without gradients. Of the two lists of tensors that it returns, the first becomes arrays.

        :param example: Arrays, which ``function`` gets as tensors on the policy's device, or tensors.
        """
        if self.uses_graphs:
            return functools.partial(self._infer_by_graph, job, policy, function, key)
        if (found := self._job(job, policy, example, key)) is None:
            return functools.partial(_infer_in_torch, function, policy)
        return functools.partial(_infer, found, functools.partial(_without_gradients, function), function, policy)

    def _infer_by_graph(self, job: str, policy: Any, function: Any, key: Hashable, args: Sequence[Any]) -> Any:
        graphed = self.graphed(job, policy, function, args, key)
        return _infer_in_torch(graphed or function, policy, args, copies=graphed is not None)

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
        if key in self._graphs and self._graphs[key][0].has_changed():
            self._graphs = {}
        if key not in self._graphs:
            modules = _modules(job, policy)
            obstacles = [f"{name}: {hooks}" for name, module in modules.items() if (hooks := hooks_in(module))]
            if sum(other[:2] == key[:2] for other in self._graphs) >= _MOST_PLANS:
                obstacles.append(_TOO_MANY)
            if obstacles:
                self.obstacles[job] = obstacles[0]
                return None
            self._graphs[key] = Watch.of(modules.values()).guard(), Graph(job, policy, optimizers)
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
        reaches_all: bool = False,
        graph_obstacle: str | None = None,
    ) -> Callable[..., tuple[Any, Gradients | None]]:
        """A function that returns what ``loss_of`` does, with the loss first, and then the gradients of ``weights``.

        Those are ``None`` on the torch path, where the loss has a graph. A plan overwrites its last results.

        :param reaches_all: Whether, on the torch path, the caller gives other weights their ``grad`` too.
        :param graph_obstacle: Why the caller cannot use a CUDA graph, if it cannot.
        """

        def with_gradients(islands: Any, *tensors: Tensor) -> Any:
            inputs = iter(tensors)
            result = loss_of(*map_tensors(lambda _: next(inputs), example))
            sources = [*weights, islands.anchor] if islands else weights
            gradients = [None] * len(weights)
            if result[0].requires_grad:
                gradients = torch.autograd.grad(result[0], sources, allow_unused=True)[: len(weights)]  # type: ignore
            return map_tensors(Tensor.detach, result), laid_out_apart(gradients, weights)

        def in_torch(*args: Any) -> tuple[Any, None]:
            return loss_of(*map_tensors(Tensor.clone, args)), None  # A user's code may keep what its caller refills.

        key = key, *map(id, weights)
        if not weights or (self.uses_graphs and graph_obstacle):
            self.obstacles["update"] = graph_obstacle if weights else "every weight is frozen"
            return in_torch
        if self.uses_graphs:
            graphed = self.graphed("update", policy, functools.partial(with_gradients, None), tensors_in(example), key)
            return in_torch if graphed is None else lambda *args: graphed(*tensors_in(*args))
        job = self._job("update", policy, tensors_in(example), key, weights, reaches_all)
        if job is None:
            return in_torch
        from sb3_stateful.plans.differentiation import Differentiation

        return Differentiation(job, with_gradients, in_torch, weights)

    def _job(self, name: str, policy: Any, example: Sequence[Any], key: Any, *of_gradients: Any) -> "Job | None":
        # copy.copy gives two policies one planner, but each its own attributes.
        key = name, key, id(policy), *[(each.shape, each.dtype) for each in example]
        if self.is_on and (job := self._jobs.get(key)) is not None:
            return job
        if not self.is_on or policy.device.type != "cpu":
            self.obstacles[name] = "cuda_graphs is off" if policy.device.type == "cuda" else "plans are off"
            return None
        from sb3_stateful.plans.jobs import Job

        self._jobs = {other: job for other, job in self._jobs.items() if other[0] != name or not job.is_stale()}
        if sum(other[0] == name for other in self._jobs) >= _MOST_PLANS:
            self.obstacles[name] = _TOO_MANY
            return None
        job = self._jobs[key] = Job(self, name, functools.partial(_modules, name, policy), *of_gradients)
        return job


def planners_in(policy: nn.Module) -> list[Planner]:
    return [module.planner for module in policy.modules() if "planner" in vars(module)]  # type: ignore[misc]


def _modules(job: str, policy: nn.Module) -> dict[str, nn.Module]:
    """A policy may name, in ``unused_in``, the children that a job does not run."""
    unused = tuple(f"policy.{name}." for name in getattr(policy, "unused_in", {}).get(job, ()))
    return {name: each for name, each in policy.named_modules(prefix="policy") if not f"{name}.".startswith(unused)}


def _infer(job: "Job", recorded: Any, function: Any, policy: Any, args: Sequence[Any]) -> Any:
    with job.lock:
        if (plan := job.run(recorded, args, _write_arrays)) is not None:
            hosted, kept = plan.arrays
            return [each.copy() for each in hosted], [torch.from_numpy(each.copy()) for each in kept]
    return _infer_in_torch(function, policy, args)


@torch.no_grad()
def _without_gradients(function: Callable[..., Results], _islands: Any, *tensors: Tensor) -> Results:
    return function(*tensors)


def _write_arrays(plan: "Plan", args: Sequence[Any]) -> None:
    for target, source in zip(plan.inputs, args, strict=True):
        target[...] = source if type(source) is np.ndarray else source.numpy(force=True)


@torch.no_grad()
def _infer_in_torch(
    function: Callable[..., Results], policy: Any, args: Sequence[Any], copies: bool = False
) -> tuple[list[np.ndarray], list[Tensor]]:
    hosted, kept = function(*to_device(args, policy.device))
    return to_host(hosted), [each.clone() if copies else each for each in kept]
