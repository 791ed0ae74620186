"""One function of a policy, on arguments of one shape: its plan for as long as that holds, and then a new one."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sb3_stateful.kernels.backend import backend_for
from sb3_stateful.kernels.cpu.guard import Guard
from sb3_stateful.plans.detours import Detours
from sb3_stateful.plans.islands import ChangedResultError, Islands
from sb3_stateful.plans.memory import UnrecordableError
from sb3_stateful.plans.plan import Plan
from sb3_stateful.plans.watch import Watch

if TYPE_CHECKING:
    from sb3_stateful.plans.planner import Planner

_MOST_WASTED = 8  # Recording takes as long as some dozens of calls, so a policy that keeps changing stays in torch.
_RECORDING = threading.RLock()  # While a plan is recorded, the modules that hold a user's code have detours.


class Job:
    """
    :param modules: Gives the modules that the function may run, by name.
    :param weights: Those whose gradients the function gives. See :class:`Islands`, also for ``reaches_all``.
    """

    def __init__(
        self,
        planner: "Planner",
        name: str,
        modules: Callable[[], dict[str, nn.Module]],
        weights: Sequence[Tensor] = (),
        reaches_all: bool = False,
    ) -> None:
        self.lock = threading.RLock()
        """Hold it from :meth:`run` until the results have been read."""
        self._planner = planner
        self._name = name
        self._modules = modules
        self._weights = weights
        self._reaches_all = reaches_all
        self._guard: Guard | None = None
        self._proofs: list[tuple[str, Guard]] = []
        self._changed: set[str] = set()
        self._plan: Plan | None = None
        self._obstacle: str | None = None
        self._n_wasted = 0
        self._is_running = False

    def run(self, function: Callable[..., Any], inputs: Any, write: Callable[[Plan, Any], None]) -> Plan | None:
        """Leave the results in a plan, or return ``None`` if the caller must run the function in torch.

        :param function: It takes the plan's :class:`Islands`, and then tensors.
        :param inputs: Arrays and tensors, which may be nested.
        :param write: Puts ``inputs`` into a plan that is already recorded.
        """
        if self._is_running or torch._C._is_any_autocast_enabled() or torch.is_anomaly_enabled():
            self._planner.obstacles[self._name] = "autocast or anomaly detection is on, or a hook has called the policy"
            return None
        self._is_running = True
        try:
            if self._guard is None or self._guard.has_changed() or not self._replayed(inputs, write):
                with _RECORDING:
                    self._record(function, inputs)
        finally:
            self._is_running = False
        self._planner.obstacles[self._name] = self._obstacle
        return self._plan

    def is_stale(self) -> bool:
        """Whether its plan only holds on to weights that have been replaced."""
        return self._guard is not None and bool(self._guard.has_changed())

    def _replayed(self, inputs: Any, write: Callable[[Plan, Any], None]) -> bool:
        if (plan := self._plan) is not None:
            write(plan, inputs)
            if plan.islands:
                plan.islands.clear()
            try:
                plan.replay()
            except ChangedResultError:
                return False
            self._n_wasted = 0
        return True

    def _record(self, function: Callable[..., Any], inputs: Any) -> None:
        planner = self._planner
        changed = {name for name, guard in self._proofs if guard.has_changed()}
        planner.unsteady |= changed & self._changed
        self._changed |= changed
        self._n_wasted += self._plan is not None
        self._guard = self._plan = None
        self._proofs = []
        modules = self._modules()
        self._obstacle = self._general_obstacle(modules["policy"])
        if self._n_wasted >= _MOST_WASTED:
            self._guard = Guard()
            return
        detours = Detours(modules, planner.unsteady)
        self._obstacle = self._obstacle or detours.obstacle
        islands = Islands(self._weights, self._reaches_all, planner.seconds)
        try:
            if self._obstacle is None:
                self._plan = Plan(lambda *args: function(islands, *args), inputs, detours, islands)
        except UnrecordableError as error:
            self._obstacle = str(error)
        finally:
            planner.reasons |= islands.reasons
        self._watch(modules, detours)

    def _general_obstacle(self, policy: nn.Module) -> str | None:
        if self._n_wasted >= _MOST_WASTED:
            return "the policy's modules or tensors kept being replaced"
        if backend_for(next(policy.parameters())) != "cpu":
            return "plans need float32 weights on the CPU, and numba's compiler"
        return None

    def _watch(self, modules: dict[str, nn.Module], detours: Detours) -> None:
        plan = self._plan
        recorded = set() if plan is None else plan.recorded
        watch = Watch.of(modules.values(), detours.unopened(recorded))
        watch.include(detours.always_read)
        for detour in recorded:
            watch.include(detour.watch)
            self._proofs.append((detour.name, detour.watch.guard()))
        if plan is not None:
            watch.tensors = plan.read_among(watch.tensors)
        self._guard = watch.guard()
