import copy
import importlib
import itertools
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from sb3_stateful import kernels
from sb3_stateful.cores import GRUCore, LSTMCore, SpikingCore, check_core
from sb3_stateful.kernels.cpu import jit, matmul
from sb3_stateful.kernels.cpu.adam import AdamStep
from sb3_stateful.kernels.neuron import RESET_MECHANISMS, SURROGATES
from tests.training import assert_close


def test_tanh_is_as_exact_as_float32_and_keeps_nan():
    x = np.concatenate([np.linspace(-12, 12, 100_001), [1e-20, 1e30, np.inf, -np.inf, np.nan]]).astype(np.float32)
    with np.errstate(all="ignore"):
        ours = numba.vectorize(lambda value: jit.tanh(value))(x)
    np.testing.assert_allclose(ours, np.tanh(x.astype(np.float64)), rtol=5e-7)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 1, 1), (3, 5, 17), (7, 64, 64), (9, 33, 130)])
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
    monkeypatch.setattr(module, "_TILES_BEAT_BLAS", use_tiles)
    monkeypatch.setattr(module, "_LEAST_WORK", 0)
    layer, x = kernels.Linear(n_in, n_out, has_bias), torch.randn(7, 37, n_in).transpose(0, 1).requires_grad_()
    ours, theirs = layer(x), torch.nn.Linear.forward(layer, x)
    assert ours.grad_fn.name() == "_LinearBackward"
    upstream, sources = torch.randn_like(theirs), [x, *layer.parameters()]
    results = ((output, *torch.autograd.grad(output, sources, upstream)) for output in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize("reset", RESET_MECHANISMS)
def test_every_neuron_is_fused_correctly(reset, surrogate):
    for recurrent, synaptic, delay, detach in itertools.product([False, True], repeat=4):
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


@pytest.mark.parametrize("max_norm", [0.1, 1e6])
def test_adam_kernel_equals_torch(max_norm):
    nets = [net := torch.nn.Sequential(torch.nn.Linear(5, 37), torch.nn.Linear(37, 1)), copy.deepcopy(net)]
    ours, theirs = (torch.optim.Adam(net.parameters(), lr=0.01, eps=1e-5) for net in nets)
    for step, x in enumerate(torch.randn(20, 8, 5)):
        losses = [net.zero_grad() or net(x).square().mean() for net in nets]
        sum(losses).backward()
        torch.nn.utils.clip_grad_norm_(nets[1].parameters(), max_norm)
        theirs.step()
        if step % 10:  # either may take any step
            assert AdamStep.of(ours)(losses[0], max_norm)
        else:
            torch.nn.utils.clip_grad_norm_(nets[0].parameters(), max_norm)
            ours.step()
    for our_parameter, their_parameter in zip(*(net.parameters() for net in nets), strict=True):
        assert_close(our_parameter, their_parameter)
        for name, value in theirs.state[their_parameter].items():
            assert_close(ours.state[our_parameter][name], value, 1e-3)


@pytest.mark.parametrize("change", ["weight_decay", "amsgrad", "hook", "float64"])
def test_adam_kernel_leaves_other_variants_to_torch(change):
    parameter = torch.ones(3, dtype=torch.float64 if change == "float64" else None, requires_grad=True)
    optimizer = torch.optim.Adam(
        [parameter], weight_decay=0.1 * (change == "weight_decay"), amsgrad=change == "amsgrad"
    )
    if change == "hook":
        optimizer.register_step_post_hook(lambda *_: None)
    parameter.sum().backward()
    optimizer.step()
    assert AdamStep.of(optimizer) is None


def test_importing_loads_no_compiler_and_a_kernel_is_cached_on_disk(tmp_path):
    script = """
import sys, torch, sb3_stateful
assert "numba" not in sys.modules and "triton" not in sys.modules
from sb3_stateful.kernels.cpu import matmul
matmul.pack(torch.ones(2, 2))
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize("when", ["ensure_cache_path", "save"])
def test_an_unwritable_cache_only_costs_a_compile(when, monkeypatch):
    refusals = []

    def refuse(*_):
        refusals.append(when)
        raise PermissionError

    def double(x):
        return 2 * x

    owner = numba.core.caching._CacheLocator if when == "ensure_cache_path" else numba.core.caching.IndexDataCacheFile
    monkeypatch.setattr(owner, when, refuse)
    assert jit.kernel(double)(21) == 42
    assert refusals
