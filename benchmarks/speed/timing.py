"""Timing candidates in turns, and printing their ratios."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from sb3_stateful.envs.local import patched

Job = Callable[[], object]
Candidate = Callable[[], Job]
"""Sets up outside the clock, and returns what to time. An ``ImportError`` marks it as missing."""


@dataclass
class Bench:
    device: torch.device
    rounds: int

    def seconds(self, job: Job, repeats: int = 1) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            job()
        self._wait()
        return (time.perf_counter() - start) / repeats

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def compare_calls(self, label: str, candidates: list[Candidate]) -> None:
        """Print a row for short jobs. Each is warmed up, then repeated for about 40 ms per round."""
        jobs = [_unless_missing(candidate) for candidate in candidates]
        repeats = [job and max(1, round(0.04 / min(self.seconds(job) for _ in range(3)))) for job in jobs]
        rounds = [
            [job and self.seconds(job, n) for job, n in zip(jobs, repeats, strict=True)] for _ in range(5 * self.rounds)
        ]
        print_ratios(label, rounds, "ms")


def peak_bytes(policy: torch.nn.Module, job: Job) -> int:
    """The most that torch holds at once during ``job``, beyond what it held before.

    A plan's memory is taken once, when it is recorded, so the job goes through torch instead.
    """
    with patched(policy.planner, "is_on", False), torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _unless_missing(candidate: Candidate) -> Job | None:
    try:
        return candidate()
    except ImportError:
        return None


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*names: str) -> None:
    print_row(names)
    print_row(["---"] * len(names))


def print_ratios(label: str, rounds: list[list[float | None]], unit: str, *more: str) -> None:
    """Each round holds our seconds first, then each other candidate's."""
    ours, *others = zip(*rounds, strict=True)
    cells = [label, f"{statistics.median(ours) * (1000 if unit == 'ms' else 1):.2f} {unit}"]
    for theirs in others:
        cells.append("missing" if theirs[0] is None else spread([b / a for a, b in zip(ours, theirs, strict=True)]))
    print_row([*cells, *more])


def spread(ratios: list[float]) -> str:
    digits = 1 if statistics.median(ratios) >= 3 else 2
    middle, low, high = (f"{summary(ratios):.{digits}f}" for summary in (statistics.median, min, max))
    return f"{middle}x" + (f" ({low}-{high})" if len(ratios) > 1 else "")
