"""The multi-agent tasks, and how a team is scored. Settings name these functions."""

import importlib
from typing import Any

import numpy as np
from pettingzoo.utils.conversions import aec_to_parallel_wrapper

from benchmarks.experiments import Settings
from sb3_stateful import MADDPG, MultiAgentEnv


def game(module: str, use_state: bool = True, **options: Any) -> MultiAgentEnv:
    """The game without the wrappers that check each action, which take a good part of a particle env's time."""
    return MultiAgentEnv(aec_to_parallel_wrapper(importlib.import_module(module).raw_env(**options)), use_state)


def mean_return(env: Any, model: MADDPG, seed: int) -> float:
    """The mean return per agent of one episode in PettingZoo's own loop."""
    observations, infos = env.reset(seed=seed)
    state = None
    total = 0.0
    while env.agents:
        actions, state = model.predict_agents(observations, infos, state, deterministic=True, agents=env.agents)
        observations, rewards, _, _, infos = env.step(actions)
        total += sum(rewards.values())
    return total / len(env.possible_agents)


def evaluate(model: MADDPG, settings: Settings, episodes: int) -> dict[str, float]:
    """Deterministic play in the stock ``parallel_env``, from reset seeds 0, 1, 2 and so on."""
    if not all(weight.isfinite().all() for weight in model.policy.parameters()):
        raise FloatingPointError("Training left weights that are not finite.")
    options = {name: value for name, value in settings["env_kwargs"].items() if name != "use_state"}
    env = importlib.import_module(options.pop("module")).parallel_env(**options)
    return {"score": np.mean([mean_return(env, model, seed) for seed in range(episodes)])}
