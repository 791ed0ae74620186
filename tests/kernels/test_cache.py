"""Compiling the CPU kernels, and keeping them on disk."""

import os
import shutil
from pathlib import Path

import numba
import pytest

import sb3_stateful
from sb3_stateful.kernels.cpu import jit
from tests.processes import run_script


def double(x):
    return 2 * x


def is_served_from_disk():
    kernel = jit.kernel(double)
    assert kernel(21) == 42
    return bool(kernel.stats.cache_hits)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-100], flip_a_bit])
def test_a_damaged_file_costs_one_compile(cache, damage):
    assert [is_served_from_disk(), is_served_from_disk()] == [False, True]
    for file in cache.rglob("*.nb?"):
        file.write_bytes(damage(file.read_bytes()))
    assert [is_served_from_disk(), is_served_from_disk()] == [False, True]


def test_each_signature_gets_its_own_code(cache):
    for _ in range(2):
        kernel = jit.kernel(double)
        assert (kernel(2), kernel(0.25)) == (4, 0.5)
    assert len(kernel.stats.cache_hits) == 2


@pytest.mark.parametrize(
    ("owner", "method"),
    [(numba.core.caching._CacheLocator, "ensure_cache_path"), (os, "replace")],
)
def test_an_unwritable_cache_only_costs_a_compile(cache, owner, method, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(owner, method, refuse)
    assert [is_served_from_disk(), is_served_from_disk()] == [False, False]


PADDING = """
import sys, torch, sb3_stateful
assert "numba" not in sys.modules and "triton" not in sys.modules
from sb3_stateful.kernels.cpu import matmul
print(matmul.pack(torch.ones(1, 1))[0, 0, 1], len(matmul._fill_panels.stats.cache_hits))
"""


@pytest.mark.slow
def test_importing_loads_no_compiler_and_a_cached_kernel_follows_what_it_inlines(tmp_path):
    package = tmp_path / "sb3_stateful"
    shutil.copytree(Path(sb3_stateful.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    assert [run_script(PADDING, tmp_path, NUMBA_CACHE_DIR="cache") for _ in range(2)] == ["0.0 0", "0.0 1"]
    source = package / "kernels/cpu/jit.py"
    source.write_text(source.read_text().replace("ZERO = float32(0)", "ZERO = float32(7)"))
    assert run_script(PADDING, tmp_path, NUMBA_CACHE_DIR="cache") == "7.0 0"


WITHOUT_JIT = """
from sb3_stateful import StatefulPPO
from sb3_stateful.cores import GRUCore, LRUCore, LSTMCore, MinGRUCore, SpikingCore, check_core
for core in (GRUCore(3, 4), LRUCore(3, 4), LSTMCore(3, 4), MinGRUCore(3, 4), SpikingCore(3, 4, recurrent=True)):
    check_core(core)
model = StatefulPPO("RecurrentPolicy", "CartPole-v1", n_steps=64, batch_size=64, n_epochs=3, device="cpu").learn(64)
print(model.logger.name_to_value["train/replay_error"])
"""


@pytest.mark.slow
def test_with_numbas_jit_disabled_every_core_is_right_and_trains():
    assert float(run_script(WITHOUT_JIT, NUMBA_DISABLE_JIT="1")) < 1e-5
