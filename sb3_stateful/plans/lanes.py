"""Sharing a plan's calls out among threads, so that independent parts, such as actor and critic, run side by side.

Each call computes the same thing in whichever thread it runs, so the results do not depend on the sharing.
"""

import functools
import graphlib
import heapq
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.lib.array_utils import byte_bounds

from sb3_stateful.kernels.cpu.programs import Step, program
from sb3_stateful.kernels.tape import Call

Work = list[tuple[int, Step, list[int]]]  # Each call's index, its step, and the calls that it awaits in other lanes

_WAKING = 1e-4  # It takes a thread about this many seconds to hear from another.
_LEAST_GAIN = 1e-3  # Starting threads, and taking turns with the interpreter, costs less than this many seconds.


def in_lanes(calls: list[Call], seconds: list[float], n_threads: int) -> Step | None:
    """A step that makes ``calls``, which each take so many ``seconds``, in threads, if that would be quicker."""
    if sum(seconds) < 2 * _LEAST_GAIN:
        return None
    needs = _needs(calls)
    order = graphlib.TopologicalSorter(dict(enumerate(needs)))
    order.prepare()
    lanes = [_Lane(_WAKING * (number > 0)) for number in range(n_threads)]
    placed: dict[int, tuple[float, int, _Lane]] = {}  # When each call ends, its turn, and its lane
    for turn in range(len(calls)):  # Of the calls that are ready, the one that can start first goes next.
        for index in order.get_ready():
            for lane in lanes:
                heard = (end + _WAKING * (other is not lane) for end, _, other in map(placed.__getitem__, needs[index]))
                heapq.heappush(lane.coming, (max(heard, default=0), index))
        began, index, number = min((*lane.first(placed), number) for number, lane in enumerate(lanes))
        lane = lanes[number]
        last_needed = {placed[each][2]: each for each in sorted(needs[index], key=placed.__getitem__)}
        last_needed.pop(lane, None)
        lane.work.append((index, program([calls[index]]), list(last_needed.values())))
        lane.free = began + seconds[index]
        placed[index] = lane.free, turn, lane
        order.done(index)
    if max(lane.free for lane in lanes) > sum(seconds) - _LEAST_GAIN:
        return None
    return functools.partial(_run, [lane.work for lane in lanes if lane.work])


class _Lane:
    """A thread's work so far, when it is free, and heaps of the calls that could start by then or only later."""

    def __init__(self, free: float) -> None:
        self.work: Work = []
        self.free = free
        self.due: list[int] = []
        self.coming: list[tuple[float, int]] = []

    def first(self, placed: dict[int, Any]) -> tuple[float, int]:
        """The earliest start of any call in this lane, and that call."""
        while self.coming and (self.coming[0][0] <= self.free or self.coming[0][1] in placed):
            heapq.heappush(self.due, heapq.heappop(self.coming)[1])
        while self.due and self.due[0] in placed:
            heapq.heappop(self.due)
        return (self.free, self.due[0]) if self.due else self.coming[0]


def _needs(calls: list[Call]) -> list[set[int]]:
    """For each call, the last writers of its memory, and the readers since then of the memory that it writes."""
    rows = [(i, array.flags.writeable, byte_bounds(array)) for i, call in enumerate(calls) for array in call.arrays()]
    # Memory is cut into pieces at the ends of every array.
    piece_at = {edge: piece for piece, edge in enumerate(sorted({edge for *_, bounds in rows for edge in bounds}))}
    users = [[-1] for _ in piece_at]  # Each piece's last writer, and then its readers
    needs: list[set[int]] = [set() for _ in calls]
    for index, writes, (low, high) in rows:
        for piece in users[piece_at[low] : piece_at[high]]:
            needs[index].update(piece if writes else piece[:1])
            if writes:
                piece.clear()
            piece.append(index)
    return [each - {-1, index} for index, each in enumerate(needs)]


def _run(lanes: list[Work]) -> None:
    done = {index: threading.Event() for lane in lanes for *_, awaited in lane for index in awaited}

    def run_lane(lane: Work) -> None:
        try:
            for index, step, awaited in lane:
                for other in awaited:
                    done[other].wait()
                step()
                if index in done:
                    done[index].set()
        except BaseException:  # The other threads must not wait for ever.
            for event in done.values():
                event.set()
            raise

    with ThreadPoolExecutor(len(lanes) - 1) as pool:  # A pool that outlived the call would not survive a fork.
        others = [pool.submit(run_lane, lane) for lane in lanes[1:]]
        run_lane(lanes[0])
        for other in others:
            other.result()
