"""Brief trainings of every algorithm. Each check returns its details or raises."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful.algorithms.dqn import StatefulDQN
from sb3_stateful.algorithms.maddpg import MADDPG, MATD3
from sb3_stateful.algorithms.mappo import MAPPO
from sb3_stateful.algorithms.ppo import StatefulPPO
from sb3_stateful.algorithms.sac import StatefulSAC
from sb3_stateful.algorithms.td3 import StatefulTD3
from sb3_stateful.diagnostics import speed_report
from sb3_stateful.networks.named_cores import CORES
from sb3_stateful.selftest.envs import Jobs, Pair, Worlds

Checks = Iterator[tuple[str, Callable[[], str]]]

_NEED_A_BOX = StatefulSAC, StatefulTD3
_POLICIES: dict[str, tuple[str, dict[str, Any]]] = {
    **{core: ("RecurrentPolicy", {"core": core, "core_kwargs": {"hidden_size": 32}}) for core in CORES},
    **{name: (name, {}) for name in ("SpikingPolicy", "MlpPolicy")},
}


def in_ordinary_envs(device: torch.device) -> Checks:
    runs: list[tuple[Any, str]] = [(StatefulPPO, name) for name in _POLICIES]
    runs += [(StatefulSAC, "gru"), (StatefulTD3, "lstm"), (StatefulDQN, "gru"), (MADDPG, "MlpPolicy")]
    for algorithm, name in runs:
        env = partial(make_vec_env, "Pendulum-v1" if algorithm in _NEED_A_BOX else "CartPole-v1", 4)
        yield from _checks(name, algorithm, *_POLICIES[name], env, device)
    for algorithm, name in ((MAPPO, "gru"), (MADDPG, "SpikingPolicy"), (MATD3, "gru")):
        yield from _checks(f"{name}, two agents", algorithm, *_POLICIES[name], Pair, device)
    yield from _checks("actions with parts, and a set", StatefulPPO, "MlpPolicy", Jobs.options, Jobs, device)


def in_tensor_envs(device: torch.device) -> Checks:
    for algorithm in (StatefulPPO, MAPPO, StatefulSAC, StatefulTD3, StatefulDQN, MADDPG, MATD3):
        actions = spaces.Box(-1, 1) if algorithm in _NEED_A_BOX else spaces.Discrete(3)
        yield from _checks("gru", algorithm, *_POLICIES["gru"], partial(Worlds, actions, device), device)


def _checks(
    name: str, algorithm: Any, policy: str, options: dict[str, Any], env: Callable[[], Any], device: torch.device
) -> Checks:
    """Without CUDA graphs, and on a GPU with them too."""
    is_ppo = algorithm in (StatefulPPO, MAPPO)
    sizes = {"n_steps": 32, "n_epochs": 2} if is_ppo else {"learning_starts": 32, "buffer_size": 1000, "train_freq": 8}

    def check(graphs: bool) -> str:
        settings = sizes | {"batch_size": 32, "device": device, "cuda_graphs": graphs, "seed": 0}
        model = algorithm(policy, env(), policy_kwargs=options, **settings)
        before = model.policy.parameters_to_vector()
        change = abs(model.learn(256).policy.parameters_to_vector() - before).max()
        error = model.logger.name_to_value.get("train/replay_error", 0)
        report = speed_report(model)
        if not (0 < change < float("inf") and error < 1e-4) or (graphs and report.reasons):
            raise AssertionError(f"the weights moved by {change:.1e}, the replay error is {error:.1e}; {report.line}")
        ran = ", ".join(job for job, is_compiled in report.compiled.items() if is_compiled) or "nothing"
        return f"replay error {error:.0e}; " * is_ppo + f"compiled: {ran}"

    yield f"{algorithm.__name__}, {name}", partial(check, False)
    if device.type == "cuda":
        yield f"{algorithm.__name__}, {name}, cuda_graphs", partial(check, True)
