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


def mean_return(env: Any, model: MADDPG | None, seed: int) -> float:
    """The mean return per agent of one episode in PettingZoo's own loop. Without a model, the team is random."""
    observations, infos = env.reset(seed=seed)
    for index, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(seed * len(env.possible_agents) + index)
    state, total = None, 0.0
    while env.agents:
        if model is None:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
        else:
            actions, state = model.predict_agents(observations, infos, state, deterministic=True, agents=env.agents)
        observations, rewards, _, _, infos = env.step(actions)
        total += sum(rewards.values())
    return total / len(env.possible_agents)


def evaluate(model: MADDPG, settings: Settings, episodes: int, random_team: bool = False) -> dict[str, float]:
    """Deterministic play in the stock ``parallel_env``, from reset seeds 0, 1, 2 and so on.

    :param random_team: Whether to score a random team on the same seeds too, with the standard error of the lead.
    """
    if not all(weight.isfinite().all() for weight in model.policy.parameters()):
        raise FloatingPointError("Training left weights that are not finite.")
    options = {name: value for name, value in settings["env_kwargs"].items() if name != "use_state"}
    env = importlib.import_module(options.pop("module")).parallel_env(**options)
    ours = np.array([mean_return(env, model, seed) for seed in range(episodes)])
    if not random_team:
        return {"score": ours.mean()}
    theirs = np.array([mean_return(env, None, seed) for seed in range(episodes)])
    error = (ours - theirs).std(ddof=1) / np.sqrt(episodes)
    return {"score": ours.mean(), "random_team": theirs.mean(), "error_of_the_lead": error}
