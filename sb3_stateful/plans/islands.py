"""Code that runs in torch in the middle of a plan, forward and backward, exactly as often as it would without one.

An island gets copies of its arguments, and its results are copied into the plan's memory. So whatever it keeps or
changes is its own. It may keep a tensor for a later island, such as a term for ``extra_loss``. Its backward pass
then adds to the gradients of that earlier island's arguments, and leaves the graph that they share for it to free.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor

from sb3_stateful.kernels.cpu.programs import Bound
from sb3_stateful.kernels.tape import Call
from sb3_stateful.plans.gradients import Gradients, gradients_of, nodes_behind
from sb3_stateful.plans.memory import UnrecordableError, array_of, needs_usual_layout
from sb3_stateful.plans.trees import map_leaves
from sb3_stateful.plans.whole_graph import NoWholeGraph

if TYPE_CHECKING:
    from sb3_stateful.plans.recorder import Recorder

_PLAIN = bool, int, float, str, type(None)


class ChangedResultError(Exception):
    """An island has given a result of another form than the rest of the plan was recorded for."""


class Islands:
    """Those of one plan.

    :param weights: Those whose gradients the plan gives.
    :param reaches_all: Whether an island's other weights get their ``grad`` too, as from a plain ``backward()``.
    :param seconds: Each island adds its time to this ``defaultdict``, under its name.
    """

    def __init__(self, weights: Sequence[Tensor], reaches_all: bool, seconds: dict[str, float]) -> None:
        self.reasons: dict[str, str] = {}
        """Why each is one."""
        self.anchor = torch.zeros((), requires_grad=True)
        """Each island depends on the last and the first on this, so its gradient runs their backward passes in turn."""
        self._token = self.anchor
        self.seconds = seconds
        self._weights = list(weights)
        self._reaches_all = reaches_all
        self._islands: list[_Island] = []
        self._found: Gradients = [None] * len(weights)
        self._buffers: dict[int, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._islands)

    def enter(
        self, recorder: "Recorder", name: str, reason: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Call ``function`` while a plan is recorded."""
        tensors: list[Tensor] = []
        roots: set[_Island] = set()

        def placeholder(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                return _Argument(recorder.memory.alias(leaf), leaf.requires_grad)
            if isinstance(leaf, Held):
                roots.add(leaf.kept.island.root)
                return leaf.kept
            return leaf

        arguments = _map_arguments(placeholder, (args, kwargs))
        root = roots.pop() if function in (getattr, _call_method) and len(roots) == 1 else None
        island = _Island(self, name, function, arguments, root)
        self._islands.append(island)
        self.reasons.setdefault(name, reason)
        began = perf_counter()
        with recorder.paused():
            result = island.call()
        self.seconds[name] += perf_counter() - began
        token, *outputs = _Crossing.apply(recorder, island, self._token, *tensors)
        self._token = token if token.requires_grad else self._token
        remaining = iter(outputs)
        places = iter(range(len(island.objects)))

        def crossed(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return next(remaining)
            return leaf if isinstance(leaf, _PLAIN) else Held(recorder, _Kept(island, next(places)))

        return map_leaves(crossed, result)

    def leaves_up_to(self, last: "_Island") -> list[Tensor]:
        """The arguments that get gradients, of that island and of those before it."""
        islands = self._islands[: self._islands.index(last) + 1]
        return [leaf for island in islands for leaf in island.leaves if leaf.requires_grad]

    def propagate(self, island: "_Island", results: Sequence[Tensor], d_results: Sequence[Tensor]) -> None:
        """An island's backward pass. What it gives the plan's weights is kept apart from their ``grad``."""
        weights = self._weights
        before = [weight.grad for weight in weights]
        try:
            for weight in weights:
                weight.grad = None
            inputs = None if self._reaches_all else [*self.leaves_up_to(island), *weights]
            torch.autograd.backward(results, d_results, retain_graph=self._is_shared(island, results), inputs=inputs)
            pairs = zip(self._found, (weight.grad for weight in weights), strict=True)
            self._found = [new if old is None else old if new is None else old + new for old, new in pairs]
        finally:
            for weight, grad in zip(weights, before, strict=True):
                weight.grad = grad

    def _is_shared(self, island: "_Island", results: Sequence[Tensor]) -> bool:
        """Whether an earlier island, whose turn is to come, has a part of this graph too."""
        earlier = self._islands[: self._islands.index(island)]
        to_come = nodes_behind(result for each in earlier for result in each.awaited())
        return bool(to_come) and not to_come.isdisjoint(nodes_behind(results))

    def added_to(self, compiled: Gradients) -> Gradients:
        """The weights' whole gradients, each in the same tensor at every replay."""
        gradients = list(compiled)
        for index, found in enumerate(self._found):
            if found is None:
                continue
            if (own := compiled[index]) is not None:
                own.add_(found)
            elif index in self._buffers:
                gradients[index] = self._buffers[index].copy_(found)
            else:
                gradients[index] = self._buffers[index] = found
        return gradients

    def clear(self) -> None:
        """Drop the graphs and the gradients of a replay."""
        self._found = [None] * len(self._weights)
        for island in self._islands:
            island.clear()


class _Argument:
    def __init__(self, memory: Tensor, needs_gradient: bool) -> None:
        self.memory = memory
        self.needs_gradient = needs_gradient
        self._large: Tensor | None = None
        self._n_own_users = 0

    def copy_of(self, leaf: Tensor) -> Tensor:
        """New memory for a batch of images costs twice as much as filling it, so that serves until someone keeps it."""
        if self.needs_gradient or leaf.nbytes < 2**20:
            return leaf.clone()
        if self._large is None or _n_users(self._large) > self._n_own_users:
            with torch.inference_mode(False):
                self._large = torch.empty_like(leaf)
            self._n_own_users = _n_users(self._large)
        return self._large.copy_(leaf).detach()


def _n_users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class _Kept:
    """An object among an island's results, which is a new one at each replay."""

    def __init__(self, island: "_Island", index: int) -> None:
        self.island = island
        self.index = index

    def current(self) -> Any:
        return self.island.objects[self.index]


class Held:
    """Stands for an object that an island gave, such as a distribution. Whatever is asked of it is an island too."""

    def __init__(self, recorder: "Recorder", kept: _Kept) -> None:
        self._recorder = recorder
        self.kept = kept

    def __getattr__(self, name: str) -> Any:
        island = self.kept.island
        enter = functools.partial(self._recorder.island, island.name, island.owner.reasons[island.name])
        if not callable(getattr(type(self.kept.current()), name, None)):
            return enter(getattr, (self, name))
        return lambda *args, **kwargs: enter(_call_method, (self, name, *args), kwargs)


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _map_arguments(function: Callable[[Any], Any], arguments: Any) -> Any:
    """A distribution that was made outside the island is made again, of the island's own tensors."""

    def visit(leaf: Any) -> Any:
        if type(leaf) is _Argument or not isinstance(leaf, Distribution | torch.distributions.Distribution):
            return function(leaf)
        twin = copy.copy(leaf)
        vars(twin).update(map_leaves(visit, vars(leaf)))
        return twin

    return map_leaves(visit, arguments)


class _Island:
    """:param root: If it asks something of an object that an island gave, the first of those. They share a graph."""

    def __init__(
        self, owner: Islands, name: str, function: Callable[..., Any], arguments: Any, root: "_Island | None"
    ) -> None:
        self.owner = owner
        self.name = name
        self.root = root or self
        self._function = function
        self._arguments = arguments
        self._has_graph = torch.is_grad_enabled()
        self._form: Any = None
        self.with_gradients: list[bool] = []
        """For each result, whether the plan brings it a gradient."""
        self.clear()

    def clear(self) -> None:
        self.leaves: list[Tensor] = []
        self._copies: list[Tensor] = []
        self.results: list[Tensor] = []
        self.objects: list[Any] = []
        self._pending: list[tuple[Tensor, Tensor]] = []

    def awaited(self) -> list[Tensor]:
        """The results that its backward pass may start from."""
        return [*self.results, *(result for result, _ in self._pending)]

    def call(self) -> Any:
        with torch.set_grad_enabled(self._has_graph):
            args, kwargs = _map_arguments(self._given, self._arguments)
            leaves = self.owner.leaves_up_to(self) if self._has_graph else []
            with NoWholeGraph(self.name, leaves, self._copies) if leaves else contextlib.nullcontext():
                result = self._function(*args, **kwargs)
        form = map_leaves(self._taken, result)
        if self._form is None:  # A scalar is a term of a loss, which may be a constant at first.
            self._form = [form]
            may_have = (each.requires_grad or (each.is_floating_point() and not each.ndim) for each in self.results)
            self.with_gradients = [each and self._has_graph for each in may_have]
        pairs = zip(self.results, self.with_gradients, strict=False)
        if [form] != self._form or (self._has_graph and any(each.requires_grad > has_one for each, has_one in pairs)):
            raise ChangedResultError
        return result

    def _given(self, leaf: Any) -> Any:
        if type(leaf) is _Argument:
            self.leaves.append(own := leaf.memory.detach().requires_grad_() if leaf.needs_gradient else leaf.memory)
            self._copies.append(leaf.copy_of(own))
            return self._copies[-1]
        return leaf.current() if type(leaf) is _Kept else leaf

    def _taken(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            self.results.append(leaf)
            return leaf.shape, leaf.dtype
        if isinstance(leaf, _PLAIN):
            return leaf
        self.objects.append(leaf)
        return type(leaf)

    def forward(self, outputs: list[Tensor]) -> None:
        began = perf_counter()
        try:
            self.call()
        except RuntimeError as error:
            if needs_usual_layout(error):  # The recorded code answers this error by trying again.
                raise ChangedResultError from error
            raise
        self.write(outputs)
        self.owner.seconds[self.name] += perf_counter() - began

    def write(self, outputs: list[Tensor]) -> None:
        for output, result in zip(outputs, self.results, strict=True):
            output.copy_(result.detach())

    def backward(self, d_outputs: Gradients, d_inputs: Gradients) -> None:
        """The graph that several islands share is gone through once, by their root, whose turn comes last."""
        began = perf_counter()
        for result, d_output in zip(self.results, d_outputs, strict=True):
            if d_output is not None and result.requires_grad:
                self.root._pending.append((result, d_output.clone()))
        if self.root is not self:
            gradients = gradients_of(self.results, self.leaves, d_outputs, keeps_graph=True)
        else:
            if self._pending:
                self.owner.propagate(self, *zip(*self._pending, strict=True))
            gradients = [leaf.grad for leaf in self.leaves]
        for target, gradient in zip(d_inputs, gradients, strict=True):
            if target is not None:
                target.zero_() if gradient is None else target.copy_(gradient)
        self.owner.seconds[self.name] += perf_counter() - began


class _Crossing(torch.autograd.Function):
    """An island, as the recorded code sees it. Its first input and output only order the backward passes."""

    @staticmethod
    def forward(ctx: Any, recorder: "Recorder", island: _Island, _token: Tensor, *inputs: Tensor) -> Any:
        memory = recorder.memory
        with recorder.paused():
            outputs = [memory.like(result, is_contiguous=True) for result in island.results]
            aliases = list(map(memory.alias, outputs))
            island.write(aliases)
        _note(recorder, island, functools.partial(island.forward, aliases), aliases)
        pairs = zip(outputs, island.with_gradients, strict=True)
        ctx.mark_non_differentiable(*(output for output, has_one in pairs if not has_one))
        ctx.set_materialize_grads(False)
        ctx.recorder = recorder
        ctx.island = island
        return torch.from_numpy(np.zeros((), np.float32)), *outputs

    @staticmethod
    def backward(ctx: Any, _: None, *d_outputs: Tensor | None) -> Any:
        recorder = ctx.recorder
        island = ctx.island
        memory = recorder.memory
        with recorder.paused():
            d_inputs = [memory.like(leaf, is_contiguous=True) if leaf.requires_grad else None for leaf in island.leaves]
            given, wanted = ([x if x is None else memory.alias(x) for x in each] for each in (d_outputs, d_inputs))
            try:
                island.backward(given, wanted)
            except RuntimeError as error:  # A reentrant checkpoint, for one, refuses to run inside autograd.grad.
                raise UnrecordableError(f"the backward pass of {island.name} cannot run apart: {error}") from None
        _note(recorder, island, functools.partial(island.backward, given, wanted), wanted)
        return None, None, None, *d_inputs


def _note(recorder: "Recorder", island: _Island, step: Callable[[], None], written: Sequence[Tensor | None]) -> None:
    """Its call lists no memory that it reads, since a plan with islands is not shared among threads."""
    arrays = tuple(array_of(each) for each in written if each is not None)
    recorder.note_once(Call(Bound(island.name, step), arrays))
