"""The activations, softmax and sums between matrix products. Arrays are contiguous, and ``out`` comes first."""

import math

from sb3_stateful.kernels.cpu import jit
from sb3_stateful.kernels.cpu.jit import ONE, ZERO, Array, kernel


@kernel
def tanh(out: Array, x: Array) -> None:
    for i in range(len(out)):
        out[i] = jit.tanh(x[i])


@kernel
def tanh_backward(out: Array, d_y: Array, y: Array) -> None:
    for i in range(len(out)):
        out[i] = d_y[i] * (ONE - y[i] * y[i])


@kernel
def sigmoid(out: Array, x: Array) -> None:
    for i in range(len(out)):
        out[i] = jit.sigmoid(x[i])


@kernel
def sigmoid_backward(out: Array, d_y: Array, y: Array) -> None:
    for i in range(len(out)):
        out[i] = d_y[i] * y[i] * (ONE - y[i])


@kernel
def silu(out: Array, x: Array) -> None:
    for i in range(len(out)):
        out[i] = x[i] * jit.sigmoid(x[i])


@kernel
def silu_backward(out: Array, d_y: Array, x: Array) -> None:
    for i in range(len(out)):
        gate = jit.sigmoid(x[i])
        out[i] = d_y[i] * gate * (ONE + x[i] * (ONE - gate))


@kernel
def nan_to_num(out: Array, x: Array, nan: float, highest: float, lowest: float) -> None:
    for i in range(len(out)):
        value = x[i]
        out[i] = nan if value != value else highest if value == math.inf else lowest if value == -math.inf else value


@kernel
def relu(out: Array, x: Array) -> None:
    for i in range(len(out)):
        out[i] = ZERO if x[i] < ZERO else x[i]


@kernel
def threshold_backward(out: Array, d_y: Array, x: Array, threshold: float) -> None:
    for i in range(len(out)):
        gradient = d_y[i]
        out[i] = ZERO if x[i] <= threshold else gradient


@kernel
def leaky_relu(out: Array, x: Array, slope: float) -> None:
    for i in range(len(out)):
        out[i] = x[i] * (ONE if x[i] > ZERO else slope)


@kernel
def leaky_relu_backward(out: Array, d_y: Array, x: Array, slope: float) -> None:
    for i in range(len(out)):
        out[i] = d_y[i] * (ONE if x[i] > ZERO else slope)


@kernel
def softmax(out: Array, x: Array) -> None:
    for i in range(len(out)):
        largest = x[i, 0]
        total = ZERO
        for j in range(x.shape[1]):
            largest = max(largest, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - largest)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


@kernel
def softmax_backward(out: Array, d_y: Array, y: Array) -> None:
    for i in range(len(out)):
        total = ZERO
        for j in range(y.shape[1]):
            total += d_y[i, j] * y[i, j]
        for j in range(y.shape[1]):
            out[i, j] = y[i, j] * (d_y[i, j] - total)


@kernel
def log_softmax(out: Array, x: Array) -> None:
    for i in range(len(out)):
        largest, total = x[i, 0], ZERO
        for value in x[i]:
            largest = max(largest, value)
        for value in x[i]:
            total += math.exp(value - largest)
        log_total = math.log(total)
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] - largest - log_total


@kernel
def log_softmax_backward(out: Array, d_y: Array, y: Array) -> None:
    for i in range(len(out)):
        total = ZERO
        for value in d_y[i]:
            total += value
        for j in range(y.shape[1]):
            out[i, j] = d_y[i, j] - math.exp(y[i, j]) * total


@kernel
def total(out: Array, x: Array) -> None:
    """Sum ``[A, N, B]`` to ``[A, B]``."""
    for a in range(len(out)):
        for b in range(x.shape[2]):
            out[a, b] = ZERO
        for n in range(x.shape[1]):
            for b in range(x.shape[2]):
                out[a, b] += x[a, n, b]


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
