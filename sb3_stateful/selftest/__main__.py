"""Check and time every route on this machine, and print a table for a bug report. Exit with 0 if all are right."""

import argparse
import platform
import subprocess
import sys
from importlib.metadata import distributions

import torch
from stable_baselines3.common.utils import get_device

from sb3_stateful.selftest.parts import PARTS, row, rows_of

_TIME_LIMIT = 420  # A part that takes more seconds than this has hung.
_PACKAGES = "sb3-stateful", "torch", "triton", "stable-baselines3", "gymnasium", "numpy", "numba"


def _in_a_process(part: str, device: torch.device) -> list[str]:
    """So that a crash, or a GPU that is left unusable, hides no other part."""
    command = [sys.executable, "-m", __package__, "--device", str(device), "--child", part]
    try:
        ended = subprocess.run(command, capture_output=True, timeout=_TIME_LIMIT)
        output = ended.stdout
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        fault = f"its process ended with code {ended.returncode}: {last_words}" if ended.returncode else None
    except subprocess.TimeoutExpired as timeout:
        output = timeout.stdout or b""
        fault = f"it had not ended after {_TIME_LIMIT} s"
    rows = [line for line in output.decode(errors="replace").splitlines() if line.startswith(f"| {part} |")]
    return rows if fault is None else [*rows, row(part, "the rest", "FAILED", fault)]


def _machine(device: torch.device) -> str:
    hardware = f"{platform.machine()} CPU"
    if device.type == "cuda":
        capability = "".join(map(str, torch.cuda.get_device_capability(device)))
        software = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        hardware = f"{torch.cuda.get_device_name(device)} (sm_{capability}), {software}"
    versions = [f"{name} {each.version}" for name in _PACKAGES for each in distributions(name=name)]
    return ", ".join([hardware, platform.system(), f"Python {platform.python_version()}", *dict.fromkeys(versions)])


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sb3_stateful.selftest", description=__doc__)
    parser.add_argument("--device", default="auto", help="by default a GPU, if there is one")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="by default, all")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        device = get_device() if args.device == "auto" else torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"the device {args.device!r} cannot be used: {error}")
    if args.child:
        for line in rows_of(args.child, device):
            print(line, flush=True)
        return 0

    print(_machine(device), end="\n\n")
    print("| Part | Check | Result | Details |\n| --- | --- | --- | --- |", flush=True)
    n_failed = 0
    for part in args.parts:
        for line in _in_a_process(part, device):
            n_failed += "| FAILED |" in line
            print(line, flush=True)
    print(f"\n{n_failed} checks failed." if n_failed else "\nAll checks passed.")
    return int(n_failed > 0)


if __name__ == "__main__":
    sys.exit(_main())
