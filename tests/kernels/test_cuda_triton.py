"""The Triton kernels: interpreted on CPU tensors, built for real GPUs, and run on one if there is one."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from sb3_stateful.kernels import Neuron
from sb3_stateful.kernels.neuron import RESET_MECHANISMS, SURROGATES
from tests.grids import covering, in_turns
from tests.kernels import cuda_cases as cases

pytestmark = pytest.mark.slow

BOTH = [False, True]
# Any three of the equations' options meet in every combination. The surrogates take turns: one function reads them.
EQUATIONS = covering(RESET_MECHANISMS, [None, "threshold", "current"], *[BOTH] * 4, strength=3)
NEURONS = [
    (Neuron(reset, delay, detach, surrogate, 0.7, adaptation), synaptic, recurrent)
    for (reset, adaptation, delay, detach, synaptic, recurrent), surrogate in in_turns(EQUATIONS, SURROGATES)
]
INPUTS = {"spiking": cases.spiking_inputs, "affine": cases.affine_inputs, "matrix": cases.matrix_inputs}
INPUTS |= {name: partial(cases.gated_inputs, name) for name in ("lstm", "gru")}
SIZES = [{"steps": 1, "n_envs": 1, "width": 2}, {"steps": 4, "n_envs": 3, "width": 130}]


@pytest.fixture(scope="module")
def interpreter():
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.importorskip("triton", "3.7", "older interpreters turn arrays into scalars, which this NumPy refuses")
    with cases.triton_process(TRITON_INTERPRET="1") as call:
        yield call


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    with cases.triton_process(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))) as call:
        yield call


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "gpu":
        return lambda name, inputs: cases.run_cuda_scan(name, inputs, torch.device("cuda"))
    call = request.getfixturevalue("interpreter")
    return lambda name, inputs: call(cases.run_cuda_scan, name, inputs)


@pytest.mark.parametrize(("neuron", "synaptic", "recurrent"), NEURONS)
def test_the_spiking_kernels_equal_the_reference_loop(run, neuron, synaptic, recurrent):
    inputs = cases.spiking_inputs(neuron, synaptic, recurrent, width=29)
    actual = run("spiking", inputs)
    assert 0.05 < actual["result 0"].mean() < 0.95
    cases.assert_equals_reference("spiking", inputs, actual)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("recurrent", BOTH)
def test_the_spiking_kernels_take_one_tick_and_more_than_one_block(run, recurrent, sizes):
    inputs = cases.spiking_inputs(recurrent=recurrent, **sizes)
    cases.assert_equals_reference("spiking", inputs, run("spiking", inputs))


@pytest.mark.parametrize("surrogate", SURROGATES)
def test_gradients_are_finite_far_from_the_threshold(run, surrogate):
    drive, *rest = cases.spiking_inputs(Neuron("zero", True, False, surrogate, 0.04), recurrent=False, steps=2)
    assert all(tensor.isfinite().all() for tensor in run("spiking", [drive * 1e4, *rest]).values())


@pytest.mark.parametrize("sizes", [{}, *SIZES])
@pytest.mark.parametrize(("fixed_decay", "turn"), list(itertools.product(BOTH, BOTH)))
def test_the_affine_kernels_equal_the_reference_loop(run, fixed_decay, turn, sizes):
    inputs = cases.affine_inputs(fixed_decay, turn, **sizes)
    cases.assert_equals_reference("affine", inputs, run("affine", inputs))


@pytest.mark.parametrize("width", [1, 129])
def test_the_affine_kernels_take_an_odd_width(run, width):
    inputs = cases.affine_inputs(turn=False, width=width)
    cases.assert_equals_reference("affine", inputs, run("affine", inputs))


@pytest.mark.parametrize("sizes", SIZES)
def test_the_matrix_kernels_equal_the_reference_loop(run, sizes):
    inputs = cases.matrix_inputs(**sizes)
    cases.assert_equals_reference("matrix", inputs, run("matrix", inputs))


@pytest.mark.parametrize("sizes", [{"bias": False}, {"width": 1}, {"width": 64}, {"steps": 3, "width": 200}])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_the_gated_kernels_equal_the_reference_loop(run, name, sizes):
    inputs = cases.gated_inputs(name, **sizes)
    cases.assert_equals_reference(name, inputs, run(name, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [24, 100, 256])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_the_threads_of_a_gated_kernel_do_not_race(name, width):
    inputs = cases.gated_inputs(name, steps=40, n_envs=300, width=width)
    first, *others = (cases.run_cuda_scan(name, inputs, torch.device("cuda")) for _ in range(5))
    cases.assert_equals_reference(name, inputs, first)
    torch.testing.assert_close(others, [first] * 4, rtol=0, atol=0)


@pytest.mark.parametrize("name", INPUTS)
def test_the_kernels_pass_their_self_check(interpreter, name):
    inputs = INPUTS[name]()
    cases.assert_equals_reference(name, inputs, interpreter(cases.run_dispatched, name, inputs))


@pytest.mark.parametrize(
    ("name", "options", "capability"),
    [
        ("spiking", {"synaptic": False, "recurrent": False, "width": 1}, 80),
        ("spiking", {"synaptic": True, "recurrent": True, "width": 300}, 90),
        ("spiking", {"neuron": replace(cases.NEURON, adaptation="current")}, 80),
        ("affine", {"turn": False, "fixed_decay": False, "width": 1}, 80),
        ("affine", {"turn": True, "width": 256}, 90),
        ("matrix", {"width": 1}, 80),
        ("matrix", {"width": 64}, 90),
        ("lstm", {"width": 256}, 90),
        ("gru", {"width": 1, "bias": False}, 80),
    ],
)
def test_the_kernels_compile_ahead_of_time(compiler, name, options, capability):
    built = compiler(cases.compile_scan, name, INPUTS[name](**options), capability)
    assert list(built) == ["_forward", "_backward"]
    for ptx, cubin in built.values():
        assert f".target sm_{capability}" in ptx and cubin.startswith(b"\x7fELF")
        assert ".f64" not in ptx


@pytest.mark.parametrize(("name", "width", "capability"), covering(["lstm", "gru"], [32, 64, 128], [80, 90]))
def test_the_gated_kernels_spill_no_registers(compiler, name, width, capability):
    assert compiler(cases.spilled_bytes, name, INPUTS[name](width=width), capability) == {"_forward": 0, "_backward": 0}


@pytest.mark.parametrize("name", INPUTS)
def test_the_kernels_refuse_a_second_derivative(interpreter, name):
    with pytest.raises(RuntimeError, match="no second derivative"):
        interpreter(cases.differentiate_twice, name, INPUTS[name]())
