"""Inputs for the CUDA scans, and checks that run in a process of their own.

Triton decides between compiling and interpreting when it is first imported, so one process cannot do both.
"""

import contextlib
import importlib
import re
import subprocess
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from sb3_stateful.kernels import Neuron, NeuronState, NeuronWeights, backend, cuda, reference
from sb3_stateful.kernels.cuda.self_check import results_and_gradients
from tests.processes import new_process

CPU = torch.device("cpu")
NEURON = Neuron("subtract", True, True, "atan", 1.0)


def cuda_scan(name):
    """The Triton version of the scan."""
    return getattr(importlib.import_module(f"{cuda.__name__}.{'gated' if name in ('lstm', 'gru') else name}"), name)


def gated_inputs(name, steps=6, n_envs=2, width=5, bias=True):
    n_gates, n_parts = (4, 2) if name == "lstm" else (3, 1)
    biases = torch.randn(2, n_gates * width) if bias else (None, None)
    recurrent = torch.randn(n_gates * width, width) / width**0.5
    weights = reference.GateWeights(torch.randn(n_gates * width, 3), recurrent, *biases)
    return [torch.randn(steps, n_envs, 3), *torch.randn(n_parts, n_envs, width), weights]


def spiking_inputs(neuron=NEURON, synaptic=True, recurrent=True, steps=6, n_envs=2, width=37):
    state = torch.randn(n_envs, width), torch.randn(n_envs, width), torch.rand(n_envs, width).round()
    beta, threshold, alpha = 0.4 + torch.rand(3, width) / 2
    synapses = torch.randn(width, width) / width**0.5 if recurrent else None
    level, adapting = (torch.rand(n_envs, width), torch.rand(3, width) / 2) if neuron.adaptation else (None, None)
    heard = state[2] if recurrent or neuron.adaptation else None
    return [
        (torch.randn(n_envs, steps, width) + 0.3).transpose(0, 1),  # The drive is not contiguous.
        NeuronState(state[0], state[1] if synaptic else None, heard, level),
        NeuronWeights(beta, threshold, alpha if synaptic else None, synapses, adapting),
        neuron,
    ]


def affine_inputs(fixed_decay=True, turn=True, steps=6, n_envs=2, width=38):
    decay = torch.rand(width) if fixed_decay else torch.rand(steps, n_envs, width)
    drive = torch.randn(n_envs, steps, width).transpose(0, 1)
    return [drive, torch.randn(n_envs, width), decay, torch.randn(width) / 2 if turn else None]


def matrix_inputs(steps=6, n_envs=2, width=21):
    keys, queries = torch.randn(2, n_envs, steps, width).transpose(1, 2)
    return [torch.randn(steps, n_envs, 5), torch.randn(n_envs, 5 * width), keys, queries, torch.rand(width)]


def some_starts(x):
    """Env 0 goes on from its state and is reset twice in a row; the last env starts afresh."""
    starts = torch.zeros(x.shape[:2], dtype=torch.bool)
    starts[2:4, 0] = starts[0, 1:][-1:] = True
    return starts


def assert_equals_reference(name, inputs, actual, starts=None):
    starts = some_starts(inputs[0]) if starts is None else starts
    expected = results_and_gradients(getattr(reference, name), inputs, starts, CPU)
    assert actual.keys() == expected.keys()
    # The error is taken in the norm, because a GPU's rounding shows in entries that nearly cancel.
    for key, value in expected.items():
        assert actual[key].shape == value.shape and (actual[key] - value).norm() <= 1e-4 * value.norm() + 1e-6, key


def run_cuda_scan(name, inputs, device=CPU):
    return results_and_gradients(cuda_scan(name), inputs, some_starts(inputs[0]), device)


def run_dispatched(name, inputs):
    """Take the route of a CUDA tensor, self-check included, with a fallback as an error."""
    with mock.patch.object(backend, "backend_for", return_value="cuda"), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return results_and_gradients(getattr(backend, name), inputs, some_starts(inputs[0]), CPU)


def compile_scan(name, inputs, capability):
    """Build each kernel that the scan launches, forward and backward, for the very arguments that it passes."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its builds by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    built, run = {}, triton.JITFunction.run

    def build_only(kernel, *args, warmup, **options):
        assembly = run(kernel, *args, warmup=True, **options).asm
        built[kernel.__name__] = assembly["ptx"], assembly["cubin"]

    with mock.patch.object(triton.JITFunction, "run", build_only):
        run_cuda_scan(name, inputs)
    return built


def spilled_bytes(name, inputs, capability):
    """For each kernel, the size of a thread's stack, which is where registers spill to."""
    from triton import knobs

    spills = {}
    with tempfile.TemporaryDirectory() as folder:
        for kernel, (_, cubin) in compile_scan(name, inputs, capability).items():
            (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
            usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
            spills[kernel] = int(re.search(r"STACK:(\d+)", usage)[1])
    return spills


@contextlib.contextmanager
def triton_process(**environment):
    """Yield `call(function, *args)`, which runs it in a new process with these environment variables."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton, which is built only for Linux")
    with new_process(**environment) as call:
        yield call


def differentiate_twice(name, inputs):
    x, *rest = inputs
    outputs = cuda_scan(name)(x.requires_grad_(), some_starts(x), *rest)
    torch.autograd.grad(outputs[0].sum(), x, create_graph=True)
