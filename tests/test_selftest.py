import contextlib
import io
import os
import runpy
import subprocess
import sys
from importlib.metadata import version
from unittest import mock

import pytest

from sb3_stateful.selftest.training import in_tensor_envs
from tests.stand_in import stand_in

pytestmark = pytest.mark.slow

# Python imports this file in every process, so it reaches the selftest's own.
SABOTAGE = """
import os, sys
if "--child" in sys.orig_argv:
    from sb3_stateful.kernels import cpu
    right = cpu.gru
    cpu.gru, cpu.affine = lambda *args: 1.01 * right(*args), lambda *_: os.abort()
"""


def selftest(*arguments):
    """The exit code and the output of the command, run in this process."""
    with (
        mock.patch.object(sys, "argv", ["selftest", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.raises(SystemExit) as ended,
    ):
        runpy.run_module("sb3_stateful.selftest", run_name="__main__")
    return ended.value.code, printed.getvalue()


def test_every_part_passes_on_the_cpu(monkeypatch):
    """The parts run in this process too. The next test gives them their own."""

    def run_here(command, run=subprocess.run, **options):
        if "--child" not in command:
            return run(command, **options)
        code, output = selftest(*command[3:])
        return subprocess.CompletedProcess(command, code, output.encode(), b"")

    monkeypatch.setattr(subprocess, "run", run_here)
    code, output = selftest("--device", "cpu")
    assert code == 0 and "FAILED" not in output, output
    assert all(f"| {part} |" in output for part in ("scans", "routes", "training", "tensors", "speed"))
    assert f"torch {version('torch')}" in output.partition("\n")[0]


def test_every_algorithm_passes_in_its_tensor_env_on_a_device():
    assert [check().endswith("compiled: nothing") for _, check in in_tensor_envs(stand_in())] == [True] * 7


def test_a_wrong_kernel_and_a_crash_fail_it_and_hide_no_other_check(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    code, output = selftest("--device", "cpu", "--parts", "scans", "routes")
    assert code == 1
    for row in ("lstm, numba | ok", "gru, numba | FAILED", "spiking, numba | ok", "the rest | FAILED", "| routes |"):
        assert row in output
