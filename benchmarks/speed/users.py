"""Training with what a project adds: its own extractor, core and callback, images, many actions and slow envs."""

import contextlib
import importlib.util
import tempfile
from functools import partial
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.envs import Busy
from benchmarks.experiments import Settings
from benchmarks.networks import OwnGRU
from benchmarks.speed.timing import Bench, print_header, print_ratios, print_row
from benchmarks.speed.training import DEFAULTS, OURS, SB3_CONTRIB, STEPS, compare
from sb3_stateful import StatefulPPO

_MLP = DEFAULTS | OURS | {"policy": "MlpPolicy"}


def _with(settings: Settings, **policy_kwargs: Any) -> Settings:
    return settings | {"model": {"policy_kwargs": policy_kwargs}}


def extractors(bench: Bench) -> None:
    print_header("CartPole with a user's extractor", "Ours", "Theirs", "Our time in the env")
    for name, kind in [("SmallExtractor", "recorded"), ("CountingExtractor", "in torch")]:
        extractor = {"features_extractor_class": {"ref": f"benchmarks.networks:{name}"}}
        ours = _with(_MLP, **extractor)
        compare(bench, f"MlpPolicy, {kind}; PPO", [ours, ours | {"algorithm": "stable_baselines3:PPO"}], STEPS)
        ours = _with(DEFAULTS | OURS, lstm_hidden_size=64, **extractor)
        compare(bench, f"LSTM 64, {kind}; sb3-contrib", [ours, ours | SB3_CONTRIB], STEPS)


def own_core(bench: Bench) -> None:
    def seconds(core: Any, seed: int, steps: int = 4 * STEPS) -> float:
        options = {"core": core, "core_kwargs": {"hidden_size": 64}}
        settings = {"policy_kwargs": options, "seed": seed, "device": bench.device}
        model = StatefulPPO.recommended("RecurrentPolicy", env, **settings)
        return bench.seconds(partial(model.learn, steps))

    print_header("32,768 steps under recommended", "Built-in GRU", "A user's GRU")
    for env in ("CartPole-v1", "Pendulum-v1"):
        rounds = [[seconds(core, seed) for core in ("gru", OwnGRU)] for seed in range(bench.rounds + 1)]
        print_ratios(env, rounds[1:], "s")


def callbacks(bench: Bench) -> None:
    """The runs are short, many and next to each other, since the difference is smaller than a machine's drift.

    A first rollout, which records the plans and would hide the callback's share, is left off the clock.
    """
    ours, theirs = (
        each("MlpPolicy", "CartPole-v1", seed=0, device=bench.device).learn(1) for each in (StatefulPPO, PPO)
    )
    with tempfile.TemporaryDirectory() as folder:
        idle = CheckpointCallback(10**9, folder)
        print_header("MlpPolicy on CartPole, 2,048 steps", "Ours, idle CheckpointCallback", "The other")
        for label, other, n_rounds in [
            ("Ours with none", partial(ours.learn, 2048), 15 * bench.rounds),
            ("PPO with the same", partial(theirs.learn, 2048, idle), bench.rounds),
        ]:
            jobs = partial(ours.learn, 2048, idle), other
            print_ratios(label, [list(map(bench.seconds, jobs)) for _ in range(n_rounds)], "s")


def images(bench: Bench) -> None:
    print_header("Pong, CnnLstmPolicy, 8 envs, 3,072 steps", "Ours", "sb3-contrib", "Our time in the env")
    if importlib.util.find_spec("ale_py") is None:
        return print_row(["missing"] * 4)
    zoo = {"policy_kwargs": {"enable_critic_lstm": False, "lstm_hidden_size": 128}}
    for label, frames, network in [
        ("RL Zoo's: 4 frames, one LSTM of 128", 4, zoo),
        ("1 frame, two LSTMs of 256", 1, {}),
    ]:
        work = {"env": "benchmarks.envs:pong", "env_kwargs": {"frames": frames}, "n_envs": 8, "policy": "CnnLstmPolicy"}
        work["model"] = {"batch_size": 256, "n_epochs": 4} | network
        compare(bench, label, [OURS | work, SB3_CONTRIB | work], 3072)


def many_actions(bench: Bench) -> None:
    print_header("Masked Discrete(10_000), 2,048 steps", "Ours", "MaskablePPO", "Our time in the env")
    for batch_size in (64, 512):
        ours = _MLP | {"env": "benchmarks.envs:Shelves", "n_envs": 8}
        ours["model"] = {"n_steps": 256, "batch_size": batch_size}
        compare(bench, f"batch_size={batch_size}", [ours, ours | {"algorithm": "sb3_contrib:MaskablePPO"}], 2048)


def workers(bench: Bench) -> None:
    print_header("16 envs of 1 ms a step, 4,096 steps", "Two workers", "One process", "SubprocVecEnv")
    envs = [(Busy, 2), (Busy, 0), (make_vec_env(Busy, 16, vec_env_cls=SubprocVecEnv), 0)]
    models = [StatefulPPO.recommended("MlpPolicy", env, 16, n, device=bench.device).learn(1) for env, n in envs]
    with contextlib.ExitStack() as closing:
        for model in models:
            closing.callback(model.get_env().close)
        rounds = [[bench.seconds(partial(model.learn, STEPS // 2)) for model in models] for _ in range(bench.rounds)]
    print_ratios("MlpPolicy under recommended", rounds, "s")
