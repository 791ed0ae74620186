"""Level-Based Foraging, RWARE and VMAS, as they come. Settings name these functions."""

import importlib
import time
from typing import Any

import gymnasium as gym
import torch

from benchmarks.experiments import Settings
from sb3_stateful import MAPPO, MultiAgentEnv, evaluate_agents, evaluate_policy

_EVALUATION_SEED = 1_000_000


def listed(name: str) -> MultiAgentEnv:
    """Gymnasium's checker expects one reward."""
    return MultiAgentEnv(gym.make(name, disable_env_checker=True))


def team_return(model: MAPPO, settings: Settings, episodes: int) -> dict[str, float]:
    """The sum over the agents, with sampled actions. A deterministic agent on a grid can walk into a wall for ever."""
    env = listed(**settings["env_kwargs"])
    env.reset(seed=_EVALUATION_SEED)
    return {"score": float(sum(evaluate_agents(model, env, episodes, deterministic=False).values()).mean())}


def worlds(scenario: str, num_envs: int, seed: int | None = None, **options: Any) -> Any:
    import vmas

    return vmas.make_env(scenario, num_envs, seed=seed, **options)


def against_the_heuristic(model: MAPPO, settings: Settings, episodes: int) -> dict[str, float]:
    """The mean return per agent, beside that of the scenario's own heuristic from the same starts."""
    options = settings["env_kwargs"]
    score, _ = evaluate_policy(model, worlds(num_envs=episodes, seed=_EVALUATION_SEED, **options), episodes)
    theirs = _heuristics_return(worlds(num_envs=episodes, seed=_EVALUATION_SEED, **options), options["scenario"])
    return {"score": float(score), "heuristic": theirs, "share_of_the_envs_speed": _speed_ratio(model)}


def _heuristics_return(env: Any, scenario: str) -> float:
    heuristic = importlib.import_module(f"vmas.scenarios.{scenario}").HeuristicPolicy(continuous_action=True)
    observations = env.reset()
    returns = torch.zeros(env.num_envs)
    is_over = torch.zeros(env.num_envs, dtype=torch.bool)
    while not is_over.all():
        actions = heuristic.compute_action(torch.cat(observations), env.agents[0].u_range).float()
        observations, rewards, dones, _ = env.step(list(actions.clamp(-1, 1).chunk(env.n_agents)))
        returns += torch.stack(rewards).mean(0) * ~is_over
        is_over |= dones
    return returns.mean().item()


def _speed_ratio(model: MAPPO) -> float:
    """The share of a rollout's time that goes to VMAS's own ``step`` and resets."""
    env = model.get_env().unwrapped.worlds
    inside = [0.0]

    def timed(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = method(*args, **kwargs)
            inside[0] += time.perf_counter() - began
            return result

        return call

    vars(env).update({name: timed(getattr(env, name)) for name in ("step", "reset", "reset_at")})
    model.train = lambda: None
    began = time.perf_counter()
    model.learn(8 * model.n_steps * model.n_envs, reset_num_timesteps=False)
    return inside[0] / (time.perf_counter() - began)
