"""The parts of the selftest. Each yields checks, which return their details or raise."""

import statistics
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful.algorithms.ppo import StatefulPPO
from sb3_stateful.kernels import Neuron, NeuronState, NeuronWeights, reference
from sb3_stateful.kernels.cuda.self_check import self_check
from sb3_stateful.selftest.training import Checks, in_ordinary_envs, in_tensor_envs

_SHAPES = {"cpu": [(64, 8), (256, 1)], "cuda": [(width, n) for width in (64, 128, 256, 512) for n in (8, 256, 2048)]}
_STEPS = 32


def row(part: str, check: str, result: str, details: str) -> str:
    return f"| {part} | {check} | {result} | {details.replace('|', '/')} |"


def rows_of(part: str, device: torch.device) -> Iterator[str]:
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The fused .* scan|cuda_graphs cannot capture")  # A fallback is a failure here.
    torch.set_num_threads(1)
    for name, check in PARTS[part](device):
        try:
            yield row(part, name, "ok", check())
        except Exception as error:  # Whatever goes wrong is this check's result.
            yield row(part, name, "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def _routes(scan: str, device: torch.device) -> dict[str, str]:
    """By name, the modules of ``kernels`` that run ``scan`` on this device."""
    if device.type != "cuda":
        return {"numba": "cpu"}
    return {"triton": "cuda.gated", "cudnn": "cuda.cudnn"} if scan in ("lstm", "gru") else {"triton": f"cuda.{scan}"}


def _arguments(scan: str, width: int, n_envs: int, device: torch.device) -> tuple[Any, ...]:
    """The input, and what comes after ``starts``."""

    def new(*shape: int) -> torch.Tensor:
        return (torch.rand(shape, device=device) / width).requires_grad_()

    x = new(_STEPS, n_envs, width)
    h = new(n_envs, width)
    if scan == "spiking":
        weights = NeuronWeights(new(width), new(width), new(width), new(width, width), new(3, width))
        return x, NeuronState(h, h, h, h), weights, Neuron("subtract", True, False, "atan", 1.0, "current")
    if scan == "affine":
        return x, h, new(width), new(width)
    if scan == "matrix":
        return new(_STEPS, n_envs, 16), new(n_envs, 16 * width), x, x, new(width)
    rows = width * (4 if scan == "lstm" else 3)
    gates = reference.GateWeights(new(rows, width), new(rows, width), new(rows), new(rows))
    return (x, h, h, gates) if scan == "lstm" else (x, h, gates)


def _scans(device: torch.device) -> Checks:
    def check(module: str, scan: str) -> str:
        for width in (24, 64, 200):
            x, *rest = _arguments(scan, width, 3, device)
            self_check(resolve_name(f"sb3_stateful.kernels.{module}:{scan}"), getattr(reference, scan), x, rest)
        return "results and gradients equal the reference loop's"

    for scan in ("lstm", "gru", "spiking", "affine", "matrix"):
        for route, module in _routes(scan, device).items():
            yield f"{scan}, {route}", partial(check, module, scan)


def _seconds(job: Callable[[], Any], device: torch.device, repeats: int = 1) -> float:
    def finish() -> None:
        job()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return statistics.median(timeit.repeat(finish, "import gc; gc.enable()", repeat=repeats, number=1))


def _route_times(device: torch.device) -> Checks:
    def check(scan: str, width: int, n_envs: int) -> str:
        x, *rest = _arguments(scan, width, n_envs, device)
        starts = torch.rand(_STEPS, n_envs) < 0.04

        def both_ways(module: str) -> None:
            outputs = resolve_name(f"sb3_stateful.kernels.{module}:{scan}")(x, starts, *rest)
            (outputs[0] if isinstance(outputs, tuple) else outputs).sum().backward()

        routes = _routes(scan, device) | {"reference": "reference"}
        times = {route: _seconds(partial(both_ways, module), device, 5) for route, module in routes.items()}
        return ", ".join(f"{route} {1000 * times[route]:.2f} ms" for route in sorted(times, key=times.__getitem__))

    for scan in ("lstm", "gru"):
        for width, n_envs in _SHAPES.get(device.type, ()):
            yield f"{scan} {width}, {_STEPS} steps of {n_envs} envs", partial(check, scan, width, n_envs)


def _speed(device: torch.device) -> Checks:
    def seconds(algorithm: Any, n_steps: int, **options: Any) -> float:
        settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 10, "policy_kwargs": {"lstm_hidden_size": 64}}
        model = algorithm("MlpLstmPolicy", make_vec_env("CartPole-v1", 8), seed=0, device=device, **settings, **options)
        return _seconds(partial(model.learn(256).learn, n_steps), device) / n_steps

    def check() -> str:
        ours = seconds(StatefulPPO, 4096)
        theirs = seconds(RecurrentPPO, 1024)
        details = f"{1 / ours:,.0f} steps/s, {theirs / ours:.1f}x sb3-contrib"
        if device.type == "cuda":
            graphed = seconds(StatefulPPO, 4096, cuda_graphs=True)
            details += f"; with cuda_graphs {1 / graphed:,.0f} steps/s, {theirs / graphed:.1f}x sb3-contrib"
        return details

    yield "PPO with LSTMs of 64, 8 CartPoles", check


PARTS = {
    "scans": _scans,
    "routes": _route_times,
    "training": in_ordinary_envs,
    "tensors": in_tensor_envs,
    "speed": _speed,
}
