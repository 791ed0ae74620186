"""One function of a policy, on arguments of one shape: its plan for as long as that holds, and then a new one."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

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


class _Version(NamedTuple):
    """A plan, or else why there is none, for as long as the guard finds no change."""

    guard: Guard
    plan: Plan | None
    obstacle: str | None
    proofs: list[tuple[str, Guard, list[tuple[Any, str, Any]]]]
    """For each part of a user's that was recorded: its name, its own guard, and the entries that it read."""

    @classmethod
    def of(cls, plan: Plan | None, obstacle: str | None, modules: dict[str, nn.Module], detours: Detours) -> Self:
        recorded = set() if plan is None else plan.recorded
        watch = Watch.of(modules.values(), detours.unopened(recorded))
        watch.include(detours.always_read)
        proofs = []
        for detour in recorded:
            watch.include(detour.watch)
            entries = [(table, key, table.get(key)) for table, key in detour.watch.entries]
            proofs.append((detour.name, detour.watch.guard(), entries))
        if plan is not None:
            watch.tensors = plan.read_among(watch.tensors)
        return cls(watch.guard(), plan, obstacle, proofs)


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
        self._current: _Version | None = None
        self._previous: _Version | None = None  # A hook that comes and goes needs no new recording each time.
        self._changed: set[str] = set()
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
            if (version := self._replayed(inputs, write)) is None:
                with _RECORDING:
                    version = self._record(function, inputs)
        finally:
            self._is_running = False
        self._planner.obstacles[self._name] = version.obstacle
        return version.plan

    def is_stale(self) -> bool:
        """Whether its plan may only be holding on to weights that have been replaced."""
        return self._current is not None and bool(self._current.guard.has_changed())

    def _replayed(self, inputs: Any, write: Callable[[Plan, Any], None]) -> _Version | None:
        if (version := self._current) is None or version.guard.has_changed():
            if (version := self._previous) is None or version.guard.has_changed():
                return None
            self._current, self._previous = version, self._current
        if (plan := version.plan) is not None:
            write(plan, inputs)
            if plan.islands:
                plan.islands.clear()
            try:
                plan.replay()
            except ChangedResultError:
                self._current = None
                self._n_wasted += 1
                return None
            except UnrecordableError as error:
                version = self._current = version._replace(plan=None, obstacle=str(error))
            self._n_wasted = 0
        return version

    def _record(self, function: Callable[..., Any], inputs: Any) -> _Version:
        if (last := self._current) is not None:
            self._n_wasted += last.plan is not None
            self._note_changes(last)
        self._current = None
        self._previous = last
        modules = self._modules()
        detours = Detours(modules, self._planner.unsteady)
        plan, obstacle = self._plan(function, inputs, modules["policy"], detours)
        self._current = _Version.of(plan, obstacle, modules, detours)
        if self._n_wasted >= _MOST_WASTED:
            self._current = self._current._replace(guard=Guard())
        return self._current

    def _note_changes(self, version: _Version) -> None:
        changed = {name: values for name, guard, values in version.proofs if guard.has_changed()}
        for name in changed.keys() & self._changed:
            culprits = [key for table, key, value in changed[name] if table.get(key) is not value]
            self._planner.unsteady[name] = f"{culprits[0] if culprits else 'a list or a closure'} keeps changing"
        self._changed |= changed.keys()

    def _plan(self, function: Any, inputs: Any, policy: nn.Module, detours: Detours) -> tuple[Plan | None, str | None]:
        """A plan, or else why there is none."""
        if (obstacle := self._general_obstacle(policy) or detours.obstacle) is not None:
            return None, obstacle
        islands = Islands(self._weights, self._reaches_all, self._planner.seconds)
        try:
            return Plan(lambda *args: function(islands, *args), inputs, detours, islands), None
        except UnrecordableError as error:
            return None, str(error)
        finally:
            self._planner.reasons |= islands.reasons

    def _general_obstacle(self, policy: nn.Module) -> str | None:
        if self._n_wasted >= _MOST_WASTED:
            return "the policy's modules or tensors kept being replaced"
        if backend_for(next(policy.parameters())) != "cpu":
            return "plans need float32 weights on the CPU, and numba's compiler"
        return None
