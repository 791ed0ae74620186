"""``learn`` from end to end, envs included, against sb3-contrib and against PPO without memory."""

import importlib.util
import warnings
from functools import partial

from benchmarks.experiments import Settings, load_settings, make_model, merged
from benchmarks.speed.timing import Bench, print_header, print_ratios, print_row

OURS = {"algorithm": "sb3_stateful:StatefulPPO", "policy": "MlpLstmPolicy"}
SB3_CONTRIB = OURS | {"algorithm": "sb3_contrib:RecurrentPPO"}

DEFAULTS = {"env": "CartPole-v1", "n_envs": 1, "model": {}}
_MEMORY_TASK = {
    "env": "benchmarks.envs:popgym",
    "env_kwargs": {"name": "RepeatPreviousEasy"},
    "n_envs": 16,
    "model": {
        "n_steps": 64,
        "batch_size": 256,
        "n_epochs": 6,
        "learning_rate": {"linear": 2e-3},
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "policy_kwargs": {"lstm_hidden_size": 64},
    },
}
_WORK = {
    "CartPoleNoVel, RL Zoo's settings": load_settings("cartpole-novel", "lstm"),
    "PendulumNoVel, RL Zoo's settings": load_settings("pendulum-novel", "lstm"),
    "CartPole, RecurrentPPO's defaults": DEFAULTS,
    "POPGym RepeatPreviousEasy": _MEMORY_TASK,
}


def _candidates(work: Settings) -> list[Settings]:
    model = {"n_steps": 128, "batch_size": 128} | work["model"]  # RecurrentPPO's defaults, which are not PPO's
    network = {name: value for name, value in model.get("policy_kwargs", {}).items() if "lstm" not in name}
    floor = {"algorithm": "stable_baselines3:PPO", "policy": "MlpPolicy", "model": model | {"policy_kwargs": network}}
    return [work | OURS, work | SB3_CONTRIB, work | floor]


def _seconds(bench: Bench, settings: Settings, seed: int, steps: int) -> float:
    with warnings.catch_warnings(action="ignore"):
        return bench.seconds(partial(make_model(settings, seed, str(bench.device)).learn, steps))


def _warm_up(bench: Bench, settings: Settings) -> float:
    return _seconds(bench, merged(settings, {"model": {"n_steps": 32, "n_epochs": 2}}), 0, 1)


def _compare(bench: Bench, label: str, steps: int, rounds: int) -> None:
    if "env_kwargs" in _WORK[label] and importlib.util.find_spec("popgym") is None:
        return print_row([label, *["missing"] * 3])
    candidates = _candidates(_WORK[label])
    for settings in candidates:
        _warm_up(bench, settings)
    print_ratios(label, [[_seconds(bench, s, seed, steps) for s in candidates] for seed in range(rounds)], "s")


def compile_time(bench: Bench) -> None:
    _warm_up(bench, DEFAULTS | SB3_CONTRIB)  # torch's own first-call costs
    first, second = (_warm_up(bench, DEFAULTS | OURS) for _ in range(2))
    print(f"Compiling what an LSTM policy needs, once: {first - second:.1f} s")


def first_steps(bench: Bench) -> None:
    print_header("First 8,192 steps", "Ours", "sb3-contrib", "PPO, no memory")
    for label in _WORK:
        _compare(bench, label, 8192, bench.rounds)


def whole_run(bench: Bench) -> None:
    print_header("100,000 steps, once", "Ours", "sb3-contrib", "PPO, no memory")
    _compare(bench, next(iter(_WORK)), 100_000, 1)
