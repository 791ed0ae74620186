import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Python imports this file in every process, so it reaches the selftest's own.
SABOTAGE = """
import os, sys
if "--child" in sys.orig_argv:
    from sb3_stateful.kernels import cpu
    right = cpu.gru
    cpu.gru, cpu.affine = lambda *args: 1.01 * right(*args), lambda *_: os.abort()
"""


def selftest(*arguments, **environment):
    command = [sys.executable, "-m", "sb3_stateful.selftest", "--device", "cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_every_part_passes_on_the_cpu():
    ended = selftest()
    assert ended.returncode == 0 and "FAILED" not in ended.stdout, ended.stdout
    assert all(f"| {part} |" in ended.stdout for part in ("scans", "routes", "training", "speed"))


def test_a_wrong_kernel_and_a_crash_fail_it_and_hide_no_other_check(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    ended = selftest("--parts", "scans", "routes", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert ended.returncode == 1
    for row in ("lstm, numba | ok", "gru, numba | FAILED", "spiking, numba | ok", "the rest | FAILED", "| routes |"):
        assert row in ended.stdout
