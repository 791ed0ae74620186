"""Turn-based games, and how a player is scored. Settings name these functions."""

import importlib
from typing import Any

import numpy as np

from benchmarks.experiments import Settings
from sb3_stateful import MAPPO, MultiAgentEnv, evaluate_agents


def game(name: str) -> MultiAgentEnv:
    """The game without the wrappers that check each call, which take a good part of its time."""
    return MultiAgentEnv(importlib.import_module(f"pettingzoo.classic.{name}").raw_env())


def takes_and_blocks(observation: dict[str, np.ndarray], info: Any) -> int:
    """A Connect Four player that wins at once if it can, or else stops such a win, or else moves at random."""
    own, other = (_bits(observation["observation"][..., side]) for side in (0, 1))
    legal = np.random.permutation(np.flatnonzero(observation["action_mask"])).tolist()
    return max(legal, key=lambda column: (_value_of(column, own, other, 1), _value_of(column, other, own, 1)))


def searches(observation: dict[str, np.ndarray], _: Any, depth: int = 4) -> int:
    """A Connect Four player that sees every win and loss within four plies, and else moves at random."""
    own, other = (_bits(observation["observation"][..., side]) for side in (0, 1))
    legal = np.random.permutation(np.flatnonzero(observation["action_mask"])).tolist()
    return max(legal, key=lambda column: _value_of(column, own, other, depth))


def _value_of(column: int, own: int, other: int, depth: int) -> int:
    """For the player who moves. A sooner win is worth more."""
    own |= ((own | other) + (1 << 7 * column)) & 63 << 7 * column
    if _has_four(own):
        return depth
    replies = [each for each in range(7) if depth > 1 and not (own | other) >> 7 * each & 32]
    return -max((_value_of(reply, other, own, depth - 1) for reply in replies), default=0)


def _bits(stones: np.ndarray) -> int:
    """Seven bits for each column, from the bottom up. The seventh is never set, so no line wraps around."""
    return sum(1 << 7 * int(column) + 5 - int(row) for row, column in np.argwhere(stones))


def _has_four(bits: int) -> bool:
    pairs = ((bits & bits >> shift, shift) for shift in (1, 6, 7, 8))
    return any(pair & pair >> 2 * shift for pair, shift in pairs)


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
        scores["won_against_4_plies"] = np.mean(outcomes(model, name, searches, games // 2) > 0)
    return scores
