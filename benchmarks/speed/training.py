"""``learn`` from end to end, envs included, against sb3-contrib and against PPO without memory."""

import importlib.util
import warnings
from functools import partial

import torch

from benchmarks.experiments import Settings, load_settings, make_model, merged
from benchmarks.speed.timing import Bench, Job, print_header, print_ratios, print_row
from examples.tensor_env import TensorCartPole
from sb3_stateful import StatefulPPO
from sb3_stateful.diagnostics import speed_report

OURS = {"algorithm": "sb3_stateful:StatefulPPO", "policy": "MlpLstmPolicy"}
SB3_CONTRIB = OURS | {"algorithm": "sb3_contrib:RecurrentPPO"}
STEPS = 8192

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


def _seconds(bench: Bench, settings: Settings, seed: int, steps: int, shares: list[float] | None = None) -> float:
    """:param shares: The share of the time that our model spent in its envs is added to these."""
    with warnings.catch_warnings(action="ignore"):
        model = make_model(settings, seed, str(bench.device))
        seconds = bench.seconds(partial(model.learn, steps))
    if shares is not None and settings["algorithm"].startswith("sb3_stateful"):
        shares.append(speed_report(model).seconds["env"] / seconds)
    return seconds


def _warm_up(bench: Bench, settings: Settings) -> float:
    shorter = {"n_steps": 64, "n_epochs": 2} if "PPO" in settings["algorithm"] else {"learning_starts": 0}
    return _seconds(bench, merged(settings, {"model": shorter}), 0, 8)


def compare(bench: Bench, label: str, candidates: list[Settings], steps: int, rounds: int | None = None) -> None:
    if "popgym" in candidates[0]["env"] and importlib.util.find_spec("popgym") is None:
        return print_row([label, *["missing"] * len(candidates)])
    for settings in candidates:
        _warm_up(bench, settings)
    shares: list[float] = []
    times = [
        [_seconds(bench, each, seed, steps, shares) for each in candidates] for seed in range(rounds or bench.rounds)
    ]
    print_ratios(label, times, "s", f"{sum(shares) / len(shares):.0%}")


def compile_time(bench: Bench) -> None:
    _warm_up(bench, DEFAULTS | SB3_CONTRIB)  # This pays torch's own first-call costs.
    first, second = (_warm_up(bench, DEFAULTS | OURS) for _ in range(2))
    print(f"Compiling what an LSTM policy needs, once: {first - second:.1f} s")


def first_steps(bench: Bench) -> None:
    print_header("First 8,192 steps", "Ours", "sb3-contrib", "PPO, no memory", "Our time in the env")
    for label, work in _WORK.items():
        compare(bench, label, _candidates(work), STEPS)


def whole_run(bench: Bench) -> None:
    print_header("100,000 steps, once", "Ours", "sb3-contrib", "PPO, no memory", "Our time in the env")
    label, work = next(iter(_WORK.items()))
    compare(bench, label, _candidates(work), 100_000, 1)


def without_memory(bench: Bench) -> None:
    print_header("MlpPolicy's defaults", "Ours", "Theirs", "Our time in the env")
    ours = DEFAULTS | OURS | {"policy": "MlpPolicy"}
    peers = [("CartPole, PPO", "CartPole-v1", "stable_baselines3:PPO", STEPS)]
    peers += [("Taxi with masks, MaskablePPO", "benchmarks.envs:masked_taxi", "sb3_contrib:MaskablePPO", STEPS)]
    if importlib.util.find_spec("sbx") is not None:  # JAX compiles for each new model, so it also gets a long run.
        peers += [
            (f"CartPole, SBX's PPO, {steps:,} steps", "CartPole-v1", "sbx:PPO", steps) for steps in (STEPS, 100_000)
        ]
    for label, env, peer, steps in peers:
        candidates = [ours | {"env": env}, ours | {"env": env, "algorithm": peer}]
        compare(bench, label, candidates, steps, bench.rounds if steps == STEPS else 1)


def off_policy(bench: Bench) -> None:
    print_header("MlpPolicy's defaults", "Ours", "SB3", "Our time in the env")
    small = {"policy_kwargs": {"net_arch": [64, 64]}}
    cases = [("DQN", "CartPole-v1", STEPS, {}), ("SAC", "Pendulum-v1", 2000, small)]
    cases += [("SAC", "Pendulum-v1", 600, {}), ("TD3", "Pendulum-v1", 600, {})]
    for name, env, steps, model in cases:
        work = DEFAULTS | {"env": env, "policy": "MlpPolicy", "model": model}
        candidates = [work | {"algorithm": each + name} for each in ("sb3_stateful:Stateful", "stable_baselines3:")]
        compare(bench, f"{name}{' with two layers of 64' * bool(model)}, {env}, {steps:,} steps", candidates, steps)


def tensor_env(bench: Bench) -> None:
    """The peer steps Gymnasium's own CartPoles, since it takes no env that gives tensors."""
    model = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "policy_kwargs": {"lstm_hidden_size": 64}}
    work = {"env": "benchmarks.envs:cartpole_no_vel", "n_envs": 256, "model": model}
    steps = 2 * STEPS

    def on_tensors(seed: int) -> float:
        env = TensorCartPole(work["n_envs"], bench.device)
        return bench.seconds(
            partial(StatefulPPO("MlpLstmPolicy", env, seed=seed, device=bench.device, **model).learn, steps)
        )

    print_header("16,384 steps of 256 envs", "Ours, tensor env", "Ours, DummyVecEnv", "sb3-contrib, DummyVecEnv")
    peers = [partial(_seconds, bench, work | each, steps=steps) for each in (OURS, SB3_CONTRIB)]
    rounds = [[each(seed) for each in (on_tensors, *peers)] for seed in range(bench.rounds + 1)]
    print_ratios("CartPoleNoVel, LSTM 64", rounds[1:], "s")


def predict(bench: Bench) -> None:
    def one_step(algorithm: Settings) -> Job:
        settings = merged(DEFAULTS | algorithm, {"model": {"policy_kwargs": {"lstm_hidden_size": 64}}})
        model = make_model(settings, 0, str(bench.device))
        observation = model.get_env().reset()[0]
        return partial(model.predict, observation, model.predict(observation)[1], deterministic=True)

    print_header("predict", "Ours", "sb3-contrib")
    bench.compare_calls("One observation, LSTM 64", [partial(one_step, each) for each in (OURS, SB3_CONTRIB)])


def threads(bench: Bench) -> None:
    def seconds(n_threads: int, seed: int) -> float:
        torch.set_num_threads(n_threads)
        return _seconds(bench, DEFAULTS | OURS, seed, STEPS)

    before = torch.get_num_threads()
    print_header("First 8,192 steps", "Two threads", "One thread")
    print_ratios(
        "CartPole, RecurrentPPO's defaults", [[seconds(2, seed), seconds(1, seed)] for seed in range(bench.rounds)], "s"
    )
    torch.set_num_threads(before)
