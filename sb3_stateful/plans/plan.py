"""A function of tensors, made repeatable."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sb3_stateful.kernels.cpu.programs import Step, program
from sb3_stateful.kernels.tape import Call
from sb3_stateful.plans.checks import agrees
from sb3_stateful.plans.detours import Detours
from sb3_stateful.plans.islands import Islands
from sb3_stateful.plans.lanes import in_lanes
from sb3_stateful.plans.memory import Memory, UnrecordableError, array_of
from sb3_stateful.plans.recorder import Recorder
from sb3_stateful.plans.trees import map_tensors, tensors_in

_APART_FOR_THREADS = 32 * 2**20  # Calls that share memory cannot run side by side, so this much is not reused.


class Plan:
    """Making it calls ``function(*inputs)``. For each later call, write into :attr:`inputs` and call :attr:`replay`.

    Either leaves its values in :attr:`result`. The weights are read in place, and every other value that ``function``
    takes from outside is fixed.
    """

    replay: Step

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], detours: Detours, islands: Islands) -> None:
        n_threads = torch.get_num_threads()
        given = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor | np.ndarray)]
        self.inputs = [np.array(array_of(torch.as_tensor(each).cpu()), order="C") for each in given]
        self.input_tensors = list(map(torch.from_numpy, self.inputs))
        self.islands = islands
        self.memory = Memory(_APART_FOR_THREADS * (n_threads > 1))
        recorder = Recorder(self.memory, islands, detours)
        generator_state = torch.default_generator.get_state()
        try:
            with recorder.recording():
                self.result = function(*map(torch.from_numpy, self.inputs))
            rehearsal = [recorder.stand_ins.get(id(call), [call]) for call in recorder.calls]
            self._check([call for calls in rehearsal for call in calls])
        except UnrecordableError:
            if any(recorder.stand_ins.values()):  # The call is about to be made again, in torch.
                torch.default_generator.set_state(generator_state)
            raise
        self.arrays = map_tensors(array_of, self.result)
        self.calls = recorder.calls
        self.recorded = recorder.recorded
        threaded = _in_threads(self.calls, rehearsal, n_threads) if n_threads > 1 and not islands else None
        self.replay = threaded or program(self.calls)

    def _check(self, rehearsal: list[Call]) -> None:
        """Each call has been checked against torch. Together, on spoiled memory, they must give the same again."""
        results = list(map(array_of, tensors_in(self.result)))
        expected = [each.copy() for each in results]
        for block in self.memory.blocks:
            block.bytes.fill(0xFF)
        try:
            program(rehearsal)()
        except IndexError:
            expected = [np.empty(0)] * len(results)
        if not all(map(agrees, results, expected)):
            warnings.warn("A plan's first replay differs from its recording, so torch runs. Report this.", stacklevel=2)
            raise UnrecordableError("its first replay differs from an ordinary run")

    def read_among(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those whose memory the plan reads in place."""
        addresses = np.sort(self.memory.outside)
        storages = (tensor.untyped_storage() for tensor in tensors)
        spans = ((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)
        return [tensor for tensor, span in zip(tensors, spans, strict=True) if np.ptp(addresses.searchsorted(span))]


def _in_threads(calls: list[Call], rehearsal: list[list[Call]], n_threads: int) -> Step | None:
    steps = list(map(program, rehearsal))
    times = [time.perf_counter()]
    for step in steps:
        step()
        times.append(time.perf_counter())
    return in_lanes(calls, np.diff(times).tolist(), n_threads)
