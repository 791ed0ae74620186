"""CUDA graphs: a function's launches, captured once and replayed as one."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from sb3_stateful.plans.capturing import capture, rehearsal
from sb3_stateful.plans.trees import tensors_in

_WARM_UP = 2  # A function's first calls build the kernels, check them, and give the optimisers their state.
_TOLERANCE = 1e-4

is_capturing: ContextVar[bool] = ContextVar("is_capturing", default=False)


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


class Graph:
    """Stands in for one function, on arguments of fixed shapes. Each replay overwrites the results of the last.

    The function may change the tensors of ``policy`` and step ``optimizers``, whose learning rates may vary.
    """

    def __init__(self, job: str, policy: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.obstacle: str | None = None
        """Why the function cannot be captured, once that is known."""
        self._job = job
        self._policy = policy
        self._optimizers = optimizers
        self._device = next(policy.parameters()).device
        self._signature: Any = None
        self._replay: Callable[[], None] | None = None

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        """``function`` must do the same as at every other call. In a graph, all its tensors are on the device."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        settings = [{name: value for name, value in group.items() if name not in ("params", "lr")} for group in groups]
        if (signature := (settings, list(map(Tensor.data_ptr, self._optimizer_state())))) != self._signature:
            self._signature = signature
            self._n_calls = 0
            self._replay = None
        self._n_calls += 1
        if self.obstacle is not None or self._n_calls <= _WARM_UP:
            return function(*args)
        if self._replay is None:
            return self._first_replay(torch.set_grad_enabled(torch.is_grad_enabled())(function), args, groups)
        torch._foreach_copy_(self._inputs, tensors_in(args), non_blocking=True)
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        self._replay()
        return self._result

    def _optimizer_state(self) -> list[Tensor]:
        return tensors_in([optimizer.state for optimizer in self._optimizers])

    @torch.inference_mode(False)  # A graph outlives any inference mode.
    def _first_replay(self, function: Callable[..., Any], args: tuple[Any, ...], groups: list[dict[str, Any]]) -> Any:
        """Capture, and compare with an ordinary run from the same weights, optimiser state and random numbers."""
        inputs = tree_map_only(Tensor, lambda each: each.detach().to(self._device, copy=True), args)
        self._inputs = tensors_in(inputs)
        self._rates = [torch.tensor(float(group["lr"]), device=self._device) for group in groups]
        state = [
            each.detach() for each in (*self._policy.parameters(), *self._policy.buffers(), *self._optimizer_state())
        ]

        def run() -> Any:
            with _capturable(groups, self._rates):
                return tree_map_only(Tensor, Tensor.detach, function(*inputs))

        changed = [*state, *self._inputs]
        try:
            with _undone(changed, self._device), rehearsal(self._device):
                expected = list(map(Tensor.clone, tensors_in(run(), state)))
            with _undone(changed, self._device):
                replay, self._result = capture(run, self._device)
            with _undone(changed, self._device):
                replay()
                _require_equal(tensors_in(self._result, state), expected)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # CUDA and torch report whatever a capture cannot hold in this way.
            self.obstacle = str(error).partition("\n")[0]
            warnings.warn(
                f"cuda_graphs cannot capture the {self._job}, which runs without: {self.obstacle}", stacklevel=2
            )
            return function(*args)
        self._replay = replay
        replay()
        return self._result


def _require_equal(actual: list[Tensor], expected: list[Tensor]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        if not ours.double().allclose(theirs.double(), _TOLERANCE, _TOLERANCE / 100, equal_nan=True):
            raise RuntimeError("its first replay differs from an ordinary run")


@contextlib.contextmanager
def _capturable(groups: list[dict[str, Any]], rates: list[Tensor]) -> Iterator[None]:
    """Only inside this do the optimisers hold tensors for rates, so schedules and saved files see nothing new."""
    before = [dict(group) for group in groups]
    token = is_capturing.set(True)
    try:
        for group, rate in zip(groups, rates, strict=True):
            if not group.get("fused"):
                raise RuntimeError("only a fused Adam or AdamW, which is the default, can skip a step on the device")
            group.update(lr=rate, capturable=True)
        yield
    finally:
        is_capturing.reset(token)
        for group, options in zip(groups, before, strict=True):
            group.update(options)


@contextlib.contextmanager
def _undone(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    before = list(map(Tensor.clone, tensors))
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    try:
        yield
    finally:
        generator.set_state(state)
        for tensor, value in zip(tensors, before, strict=True):
            tensor.copy_(value)
