"""How time and memory per step change with the size of a rollout, a window or a team."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.env_util import make_vec_env
from torch.utils._pytree import tree_leaves

from benchmarks.experiments import make_model
from benchmarks.speed.timing import Bench, peak_bytes, print_header, print_row, spread
from benchmarks.speed.training import DEFAULTS, OURS, SB3_CONTRIB
from sb3_stateful import MAPPO, MultiAgentEnv, StatefulPPO
from sb3_stateful.diagnostics import speed_report


def _buffer_bytes(model: Any) -> int:
    leaves = tree_leaves(vars(model.rollout_buffer))
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray | torch.Tensor))


def growth(bench: Bench) -> None:
    """Every rollout is 4 minibatches, so ten times the envs also means ten times the minibatch."""
    print_header("Per step, against 8 envs with bptt_steps=32", "Time", "Buffer and peak of the update")
    sizes = {"": (8, 32), "80 envs": (80, 32), "bptt_steps=320": (8, 320)}
    models = {}
    for label, (n_envs, bptt_steps) in sizes.items():
        model = {"n_steps": 320, "batch_size": 80 * n_envs, "bptt_steps": bptt_steps, "n_epochs": 4}
        model |= {"refresh_states": False, "policy_kwargs": {"lstm_hidden_size": 64}}
        settings = DEFAULTS | OURS | {"n_envs": n_envs, "model": model}
        models[label] = make_model(settings, 0, str(bench.device)).learn(1)
    memory = {label: (_buffer_bytes(m) + peak_bytes(m.policy, m.train)) / m.n_envs for label, m in models.items()}
    rounds = [
        {label: bench.seconds(partial(m.learn, 1)) / m.n_envs for label, m in models.items()}
        for _ in range(2 * bench.rounds)
    ]
    for label in list(sizes)[1:]:
        print_row([label, spread([times[label] / times[""] for times in rounds]), spread([memory[label] / memory[""]])])


def window(bench: Bench) -> None:
    def model(size: int) -> StatefulPPO:
        options = {"core": "attention", "core_kwargs": {"window": size}}
        settings = {"policy_kwargs": options, "learning_rate": 1e-3, "device": bench.device}
        return StatefulPPO.recommended("RecurrentPolicy", "CartPole-v1", **settings)

    print_header("Attention, against a window of 80", "Time", "Buffer and peak of the update")
    short, long = (model(size).learn(1) for size in (80, 800))
    times = [
        bench.seconds(partial(long.learn, 1)) / bench.seconds(partial(short.learn, 1)) for _ in range(bench.rounds)
    ]
    memory = [_buffer_bytes(each) + peak_bytes(each.policy, each.train) for each in (short, long)]
    print_row(["A window of 800", spread(times), spread([memory[1] / memory[0]])])


class Crowd(ParallelEnv):
    """A game whose observations and state keep their sizes, however many play."""

    metadata: ClassVar = {"render_modes": []}
    state_space = spaces.Box(-1, 1, (8,))
    _actions = spaces.Discrete(4)
    _view = np.zeros(8, np.float32)

    def __init__(self, n_agents: int) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(n_agents)]

    def observation_space(self, agent: str) -> spaces.Space:
        return self.state_space

    def action_space(self, agent: str) -> spaces.Space:
        return self._actions

    def state(self) -> np.ndarray:
        return self._view

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.agents = list(self.possible_agents)
        self.t = 0
        return dict.fromkeys(self.agents, self._view), {}

    def step(self, actions: dict) -> tuple[dict, ...]:
        self.t += 1
        self.agents = self.agents if self.t < 25 else []
        return *(dict.fromkeys(actions, each) for each in (self._view, 1.0, False, not self.agents)), {}


def agents(bench: Bench) -> None:
    def seconds(model: MAPPO) -> float:
        return (bench.seconds(partial(model.learn, 1)) - speed_report(model).seconds["env"]) / len(model.agents)

    print_header("MAPPO with shared parameters, against 3 agents", "Time per agent step, without the env")
    envs = (make_vec_env(lambda size=size: MultiAgentEnv(Crowd(size)), 16) for size in (3, 30))
    few, many = (MAPPO("MlpPolicy", env, share_parameters=True, device=bench.device).learn(1) for env in envs)
    print_row(["30 agents", spread([seconds(many) / seconds(few) for _ in range(bench.rounds)])])


def buffer_size(bench: Bench) -> None:
    print_header("Rollout buffer", "Ours", "sb3-contrib")
    ours, theirs = (_buffer_bytes(make_model(DEFAULTS | c, 0, str(bench.device)).learn(1)) for c in (OURS, SB3_CONTRIB))
    print_row(["CartPole, RecurrentPPO's defaults", f"{ours / 1000:.1f} kB", spread([theirs / ours])])
