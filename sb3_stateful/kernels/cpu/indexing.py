"""Kernels that find or move elements by an index. Arrays are contiguous, and ``out`` comes first."""

from sb3_stateful.kernels.cpu.jit import Array, kernel


@kernel
def scatter(out: Array, columns: Array, values: Array, adds: bool) -> None:
    """Set one column of each row to a value, or add the value to it."""
    for i in range(len(out)):
        if not 0 <= columns[i] < out.shape[1]:
            raise IndexError("A discrete observation or action is outside its space.")
        out[i, columns[i]] = out[i, columns[i]] + values[i] if adds else values[i]


@kernel
def gather(out: Array, x: Array, columns: Array) -> None:
    """Take one column of each row."""
    for i in range(len(out)):
        if not 0 <= columns[i] < x.shape[1]:
            raise IndexError("An action is outside its space.")
        out[i] = x[i, columns[i]]


@kernel
def argmax(out: Array, x: Array) -> None:
    """As in torch, the first of equals wins, and NaN is the largest."""
    for i in range(len(out)):
        best = 0
        largest = x[i, 0]
        for j in range(1, x.shape[1]):
            if not x[i, j] <= largest and largest == largest:
                best = j
                largest = x[i, j]
        out[i] = best


@kernel
def load_step(out: Array, steps: Array, time: Array) -> None:
    row = steps[time[0]]
    for i in range(len(out)):
        out[i] = row[i]


@kernel
def store_step(steps: Array, values: Array, time: Array) -> None:
    row = steps[time[0]]
    for i in range(len(values)):
        row[i] = values[i]
