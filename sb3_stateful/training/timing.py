"""Where a run of ``learn`` spends its time."""

import dataclasses
from time import perf_counter


@dataclasses.dataclass(frozen=True)
class SpeedReport:
    """What :func:`speed_report` returns. Print it for a table."""

    n_steps: int
    seconds: dict[str, float]
    """For ``"env"``, ``"acting"``, ``"update"``, ``"callbacks"`` and ``"other"``."""
    compiled: dict[str, bool]
    """For ``"acting"`` and ``"update"``."""
    reasons: dict[str, str]
    """Why each of those that did not run compiled did not."""

    @property
    def line(self) -> str:
        total = sum(self.seconds.values())
        shares = (f"{part} {time / total:.0%}{self._route(part, ' ({})')}" for part, time in self.seconds.items())
        return f"{self.n_steps / total:,.0f} steps/s: {', '.join(shares)}"

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        rows = (
            f"{part:<10}{time:9.2f} s{time / total:6.0%}{self._route(part, '  {}')}"
            for part, time in self.seconds.items()
        )
        return "\n".join([f"{self.n_steps:,} steps in {total:.2f} s, {self.n_steps / total:,.0f} a second", *rows])

    def _route(self, part: str, form: str) -> str:
        if part not in self.compiled:
            return ""
        return form.format("compiled" if self.compiled[part] else f"in torch, because {self.reasons[part]}")


class Timing:
    """Whoever does one of these parts adds its seconds."""

    report: SpeedReport

    def __init__(self) -> None:
        self.env = self.acting = self.update = self.callbacks = 0.0
        self.n_steps = 0
        self._began = perf_counter()

    def stop(self, obstacles: list[dict[str, str | None]]) -> None:
        """:param obstacles: For each network and job, why it did not run compiled, or ``None`` if it did."""
        seconds = {part: getattr(self, part) for part in ("env", "acting", "update", "callbacks")}
        seconds["other"] = perf_counter() - self._began - sum(seconds.values())
        ran = [job for job in ("acting", "update") if seconds[job] and any(job in each for each in obstacles)]
        reasons = {job: obstacle for job in ran for each in obstacles if (obstacle := each.get(job))}
        self.report = SpeedReport(self.n_steps, seconds, {job: job not in reasons for job in ran}, reasons)
