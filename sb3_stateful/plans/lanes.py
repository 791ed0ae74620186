"""Sharing a plan's calls out among threads, so that independent parts, such as actor and critic, run side by side.

Each call computes the same thing in whichever thread it runs, so the results do not depend on the sharing.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from sb3_stateful.kernels.tape import Call

Step = Callable[[], Any]

_WAKING = 1e-4  # It takes a thread about this many seconds to hear from another.
_LEAST_GAIN = 1e-3  # Starting threads, and taking turns with the interpreter, costs less than this many seconds.


def in_lanes(calls: list[Call], steps: list[Step], seconds: list[float], n_threads: int) -> list[Step]:
    """One step that makes all of ``steps`` in threads, or else ``steps`` if that would not be quicker."""
    if sum(seconds) < 2 * _LEAST_GAIN:
        return steps
    needs = _needs(calls)
    lanes: list[list[int]] = [[] for _ in range(n_threads)]
    lane_of: dict[int, int] = {}
    ends: dict[int, float] = {}

    def start(index: int, number: int) -> float:
        free = ends[lanes[number][-1]] if lanes[number] else _WAKING * (number > 0)
        return max([free, *(ends[each] + _WAKING * (lane_of[each] != number) for each in needs[index])])

    while len(ends) < len(calls):  # Of the calls that are ready, the one that can start first goes next.
        ready = (index for index in range(len(calls)) if index not in ends and needs[index] <= ends.keys())
        began, index, number = min(
            (start(index, number), index, number) for index in ready for number in range(n_threads)
        )
        lanes[number].append(index)
        lane_of[index], ends[index] = number, began + seconds[index]
    if max(ends.values()) > sum(seconds) - _LEAST_GAIN:
        return steps

    def awaited(index: int) -> list[int]:
        """The last call that it needs in each other lane."""
        others = (lane for lane in lanes if index not in lane)
        return [last for lane in others for last in [each for each in lane if each in needs[index]][-1:]]

    return [functools.partial(_run, [[(i, steps[i], awaited(i)) for i in lane] for lane in lanes if lane])]


def _needs(calls: list[Call]) -> list[set[int]]:
    """For each call, the earlier ones that it shares memory with, where either writes to it."""
    rows = [(i, *byte_bounds(array), array.flags.writeable) for i, call in enumerate(calls) for array in call.arrays()]
    index, low, high, writes = np.array(rows, np.int64).T
    clashes = (low[:, None] < high) & (low < high[:, None]) & (writes[:, None] | writes > 0) & (index < index[:, None])
    return [set(index[clashes[index == i].any(0)].tolist()) for i in range(len(calls))]


def _run(lanes: list[list[tuple[int, Step, list[int]]]]) -> None:
    done = {index: threading.Event() for lane in lanes for *_, awaited in lane for index in awaited}

    @np.errstate(all="ignore")
    def run_lane(lane: list[tuple[int, Step, list[int]]]) -> None:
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
