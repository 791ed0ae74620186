import importlib

import numba
import numpy as np
import pytest
import torch

from sb3_stateful import kernels
from sb3_stateful.cores import GRUCore, LSTMCore, SpikingCore, check_core
from sb3_stateful.kernels.cpu import jit, matmul
from sb3_stateful.kernels.cuda.self_check import results_and_gradients
from sb3_stateful.kernels.neuron import RESET_MECHANISMS, SURROGATES
from tests.grids import covering, in_turns
from tests.kernels import cuda_cases as cases
from tests.training import assert_close


@pytest.mark.slow
def test_tanh_is_as_exact_as_float32_and_keeps_nan():
    x = np.concatenate([np.linspace(-12, 12, 100_001), [1e-20, 1e30, np.inf, -np.inf, np.nan]]).astype(np.float32)
    with np.errstate(all="ignore"):
        ours = numba.vectorize(lambda value: jit.tanh(value))(x)
    np.testing.assert_allclose(ours, np.tanh(x.astype(np.float64)), rtol=5e-7)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 1), (3, 5, 17), (7, 64, 64), (9, 33, 130)])
@pytest.mark.slow
def test_packed_product_equals_matmul(rows, depth, width):
    left, matrix = torch.randn(rows, depth), torch.randn(width, depth).T
    panels = matmul.pack(matrix)
    out = matmul.product_space(rows, panels)
    matmul.multiply(left.numpy(), panels, out, 0, rows, 1)
    assert_close(torch.from_numpy(out[:, :width]), left @ matrix, 1e-6)


@pytest.mark.parametrize("use_tiles", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("n_in", "n_out"), [(1, 1), (3, 64), (130, 7), (300, 100), (64, 129)])
def test_linear_over_a_sequence_equals_torch(n_in, n_out, has_bias, use_tiles, monkeypatch):
    module = importlib.import_module("sb3_stateful.kernels.cpu.linear")
    monkeypatch.setattr(module, "TILES_BEAT_BLAS", use_tiles)
    monkeypatch.setattr(module, "_LEAST_WORK", 0)
    layer, x = kernels.Linear(n_in, n_out, has_bias), torch.randn(7, 37, n_in).transpose(0, 1).requires_grad_()
    ours, theirs = layer(x), torch.nn.Linear.forward(layer, x)
    assert ours.grad_fn.name() == "_LinearBackward"
    upstream, sources = torch.randn_like(theirs), [x, *layer.parameters()]
    results = ((output, *torch.autograd.grad(output, sources, upstream)) for output in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("sizes", [{"steps": 1, "n_envs": 1, "width": 1}, {"width": 16}, {"n_envs": 3, "width": 37}])
def test_the_matrix_scan_equals_the_reference_loop(sizes):
    inputs = cases.matrix_inputs(**sizes)
    actual = results_and_gradients(kernels.matrix, inputs, cases.some_starts(inputs[0]), cases.CPU)
    cases.assert_equals_reference("matrix", inputs, actual)


def test_the_matrix_scan_is_attention_without_a_softmax():
    values, memory, keys, queries, decay = cases.matrix_inputs(n_envs=1)
    lags = torch.arange(6)[:, None] - torch.arange(6)
    scores = (queries * keys[:, 0] * decay ** lags[..., None]).sum(-1).tril()
    reads, _ = kernels.matrix(values, lags[:, :1] == 0, memory, keys, queries, decay)
    assert_close(reads[:, 0], scores @ values[:, 0], 1e-5)


@pytest.mark.parametrize(("reset", "surrogate"), in_turns(RESET_MECHANISMS, SURROGATES))
@pytest.mark.slow
def test_every_neuron_is_fused_correctly(reset, surrogate):
    for recurrent, synaptic, delay, detach in covering(*[[False, True]] * 4, strength=3):
        options = {"reset_mechanism": reset, "reset_delay": delay, "detach_reset": detach, "recurrent": recurrent}
        options |= {"alpha": 0.6 if synaptic else None, "learn_alpha": synaptic, "surrogate": surrogate}
        check_core(SpikingCore(4, 9, learn_beta=True, learn_threshold=True, surrogate_width=0.7, **options))


@pytest.mark.parametrize("core_class", [LSTMCore, GRUCore, lambda *sizes: SpikingCore(*sizes, recurrent=True)])
def test_a_batch_split_between_threads_holds_the_invariants(core_class, monkeypatch):
    pools = []
    monkeypatch.setattr(jit, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(jit.torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(jit, "ThreadPoolExecutor", lambda n, make=jit.ThreadPoolExecutor: pools.append(n) or make(n))
    check_core(core_class(3, 10))
    assert set(pools) == {2}
