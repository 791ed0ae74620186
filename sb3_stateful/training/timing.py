"""Where a run of ``learn`` spends its time."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from sb3_stateful.plans.planner import Planner

_GROUP = re.compile(r"policy\.groups\.\d+")


@dataclasses.dataclass(frozen=True)
class SpeedReport:
    """What :func:`speed_report` returns. Print it for a table."""

    n_steps: int
    seconds: dict[str, float]
    """For ``"env"``, ``"acting"``, ``"update"``, ``"callbacks"`` and ``"other"``."""
    compiled: dict[str, bool]
    """For ``"acting"`` and ``"update"``."""
    in_torch: dict[str, float]
    """The seconds of each part, such as a user's extractor, that ran in torch between compiled ones."""
    reasons: dict[str, str]
    """Why each of those parts did, and why a job that is not ``compiled`` is not."""

    @property
    def line(self) -> str:
        total = sum(self.seconds.values())
        shares = (f"{part} {time / total:.0%}{self._route(part, ' ({})')}" for part, time in self.seconds.items())
        parts = ", ".join(f"{name} {time / total:.0%}" for name, time in self.in_torch.items())
        return f"{self.n_steps / total:,.0f} steps/s: {', '.join(shares)}" + (parts and f"; of that in torch: {parts}")

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        rows = (
            f"{part:<10}{time:9.2f} s{time / total:6.0%}{self._route(part, '  {}')}"
            for part, time in self.seconds.items()
        )
        parts = (
            f"{'in torch':<10}{time:9.2f} s{time / total:6.0%}  {name}, because {self.reasons[name]}"
            for name, time in self.in_torch.items()
        )
        heading = f"{self.n_steps:,} steps in {total:.2f} s, {self.n_steps / total:,.0f} a second"
        return "\n".join([heading, *rows, *parts])

    def _route(self, part: str, form: str) -> str:
        if part not in self.compiled:
            return ""
        return form.format("compiled" if self.compiled[part] else f"in torch, because {self.reasons[part]}")


class Timing:
    """Whoever does one of these parts adds its seconds."""

    report: SpeedReport

    def __init__(self, planners: Sequence[Planner] = ()) -> None:
        self._planners = planners
        for planner in planners:
            planner.seconds.clear()
        self.env = self.acting = self.update = self.callbacks = 0.0
        self.n_steps = 0
        self._began = perf_counter()

    def stop(self) -> None:
        obstacles = [planner.obstacles for planner in self._planners]
        seconds = {part: getattr(self, part) for part in ("env", "acting", "update", "callbacks")}
        seconds["other"] = perf_counter() - self._began - sum(seconds.values())
        ran = [job for job in ("acting", "update") if seconds[job] and any(job in each for each in obstacles)]
        reasons = {job: obstacle for job in ran for each in obstacles if (obstacle := each.get(job))}
        compiled = {job: job not in reasons for job in ran}
        in_torch: Any = collections.Counter()
        for planner in self._planners:
            for name, time in planner.seconds.items():
                part = _GROUP.sub("policy", name)  # The groups of a game have the same parts.
                in_torch[part] += time
                reasons[part] = _GROUP.sub("policy", planner.reasons[name])
        self.report = SpeedReport(self.n_steps, seconds, compiled, dict(in_torch.most_common()), reasons)
