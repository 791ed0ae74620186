"""Checking NIR's nodes against the cores that they were read from, whose subclasses may compute something else."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from sb3_stateful.cores import Core
from sb3_stateful.export.nir_nodes import TICK, Stage

_BATCH_SIZE = 64
_TOLERATED_SHARE = 0.25  # Rounding flips a spike in a few rows at most.


def check_stages(stages: list[Stage], cores: Sequence[Core], shape: tuple[int, ...], n_steps: int, ticks: int) -> None:
    """Raise unless NIR's equations, read at the last of each step's ``ticks``, give the output of ``cores`` in turn.

    :param shape: That of one tick's input. A step's holds one for all its ticks, or one for each.
    """
    x = torch.from_numpy(np.random.default_rng(0).random((n_steps, _BATCH_SIZE, cores[0].input_size)) < 0.3).float()
    expected = x
    actual = x.unflatten(2, (-1, *shape)).transpose(1, 2).expand(-1, ticks, -1, *shape).flatten(0, 1)
    for core in cores:
        expected = core.unroll(expected, core.initial_state(_BATCH_SIZE), torch.zeros(n_steps, _BATCH_SIZE)).output
    for node, feedback, _ in stages:
        if hasattr(node, "r"):
            actual = _simulated(node, feedback, actual)
        else:
            actual = _applied(node, actual.flatten(0, 1)).unflatten(0, actual.shape[:2])
    differs = ~torch.isclose(actual[ticks - 1 :: ticks].flatten(2), expected, rtol=1e-3, atol=1e-3)
    if differs.any(2).any(0).float().mean() > _TOLERATED_SHARE:
        core = getattr(cores[0], "core", cores[0])
        raise RuntimeError(
            f"NIR's neurons do not give the spikes of {type(core).__name__}, so nothing was written. "
            "Use export_onnx or export_torch for a core with equations of its own."
        )


def _applied(node: Any, x: Tensor) -> Tensor:
    """A node without state, on a batch."""
    if hasattr(node, "kernel_size"):
        return functional.avg_pool2d(x, *(each.tolist() for each in (node.kernel_size, node.stride, node.padding)))
    if not hasattr(node, "weight"):
        return x.flatten(1)
    weight = torch.from_numpy(node.weight)
    bias = torch.from_numpy(node.bias) if hasattr(node, "bias") else None
    if weight.ndim == 2:
        return functional.linear(x, weight, bias)
    return functional.conv2d(x, weight, bias, node.stride, node.padding, node.dilation)


def _simulated(neurons: Any, feedback: Any, drives: Tensor) -> Tensor:
    constants = tree_map_only(np.ndarray, torch.from_numpy, vars(neurons))
    tau = constants.get("tau_mem", constants.get("tau"))
    outputs = []
    voltage = current = spikes = torch.zeros_like(drives[0])
    for drive in drives:
        drive = drive if feedback is None else drive + _applied(feedback, spikes)
        if "tau_syn" in constants:
            drive = current = current + TICK / constants["tau_syn"] * (constants["w_in"] * drive - current)
        voltage = voltage + TICK / tau * (constants["r"] * drive - voltage)
        if "v_threshold" in constants:
            spikes = (voltage > constants["v_threshold"]).float()
            voltage = voltage * (1 - spikes)
        outputs.append(spikes if "v_threshold" in constants else voltage)
    return torch.stack(outputs)
