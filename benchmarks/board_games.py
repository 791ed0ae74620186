"""Turn-based games, and how a player is scored. Settings name these functions."""

import importlib
from typing import Any

import numpy as np

from benchmarks.experiments import Settings
from sb3_stateful import MAPPO, MultiAgentEnv, evaluate_agents


def game(name: str) -> MultiAgentEnv:
    """The game without the wrappers that check each call, which take a good part of its time."""
    return MultiAgentEnv(importlib.import_module(f"pettingzoo.classic.{name}").raw_env())


def _wins(stones: np.ndarray) -> bool:
    padded = np.pad(stones, 3)
    lines = (
        [np.roll(padded, (k * dy, k * dx), (0, 1)) for k in range(4)] for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1))
    )
    return any(np.logical_and.reduce(line).any() for line in lines)


def takes_and_blocks(observation: dict[str, np.ndarray], _: Any) -> int:
    """A Connect Four player that wins at once if it can, or else stops such a win, or else moves at random."""
    board, legal = observation["observation"], np.random.permutation(np.flatnonzero(observation["action_mask"]))
    for side in (0, 1):
        for column in legal:
            stones = board[..., side].copy()
            stones[np.flatnonzero(~board[:, column].any(1))[-1], column] = 1
            if _wins(stones):
                return column
    return legal[0]


def outcomes(model: MAPPO, name: str, opponent: Any, games: int) -> np.ndarray:
    """1, 0 or -1 for each game. The model has each seat in half of them, in the stock env."""
    env = importlib.import_module(f"pettingzoo.classic.{name}").env()
    seats = model.agents, model.agents[::-1]
    return np.concatenate([evaluate_agents(model, env, games // 2, fixed_agents={b: opponent})[a] for a, b in seats])


def evaluate(model: MAPPO, settings: Settings, games: int) -> dict[str, float]:
    """The score is the share of wins against a random player."""
    name = settings["env_kwargs"]["name"]
    against_random = outcomes(model, name, "random", games)
    scores = {"score": np.mean(against_random > 0), "lost": np.mean(against_random < 0)}
    if name.startswith("connect_four"):
        scores["won_against_a_blocker"] = np.mean(outcomes(model, name, takes_and_blocks, games // 2) > 0)
    return scores
