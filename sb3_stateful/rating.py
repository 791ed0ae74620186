"""Elo ratings from a round robin."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_stateful._values import flag, positive_int
from sb3_stateful.envs.batched import as_vec_game
from sb3_stateful.envs.games import Game
from sb3_stateful.training.collector import borrow
from sb3_stateful.training.opponents import Opponents
from sb3_stateful.training.snapshots import score_of, sides_of

_MEAN_RATING = 1000
_POINTS_PER_LOGIT = 400 / np.log(10)


class Results(NamedTuple):
    wins: int
    draws: int
    losses: int


class Ratings(dict[Any, float]):
    """By name, the best first."""

    table: dict[Any, dict[Any, Results]]
    """``table[a][b]`` is the ``wins``, ``draws`` and ``losses`` of ``a`` against ``b``."""


def rate_players(env: Any, players: Mapping[Any, Any], n_games: int = 100, deterministic: bool = False) -> Ratings:
    """Play every player against every other, and return ``{name: Elo rating}``, with the results as ``.table``.

    The side with the higher return wins. The ratings are those under which the results are likeliest, with a mean of
    1000. Each pair is counted as having drawn one more game, so that a player who never loses has a finite rating.

    :param env: A game with two sides, as :class:`MAPPO` takes it.
    :param players: By name: ``"random"``, a model, or a function ``(observation, info) -> action``.
    :param n_games: For each pair. Each player takes each side in half of them.
    :param deterministic: Whether models take their most likely actions. Without chance, they then repeat one game.
    """
    if not isinstance(players, Mapping) or len(players) < 2:
        raise ValueError(f"players must be a dict of at least two players by name, but got {players!r}.")
    n_games = positive_int("n_games", n_games)
    deterministic = flag("deterministic", deterministic)
    env = as_vec_game(env)
    game = Game.of(env)
    sides = sides_of(game.team)
    for player in players.values():  # A mistake is better found before the first game.
        Opponents(game.team, dict.fromkeys(game.team.agents, player))
    if (normalize := unwrap_vec_normalize(env)) is not None:  # Each player has statistics of its own.
        env = normalize.venv
    borrow(env)

    table: dict[Any, dict[Any, Results]] = {name: {} for name in players}
    for first, second in itertools.combinations(players, 2):
        scores = []
        for side, count in zip(sides, (n_games - n_games // 2, n_games // 2), strict=True):
            seated = {a: players[first if is_on else second] for a, is_on in zip(game.team.agents, side, strict=True)}
            games = _returns(env, game, Opponents(game.team, seated), count, deterministic)
            scores += [score_of(side, returns) for returns in games]
        table[first][second] = results = Results(*map(scores.count, (1, 0.5, 0)))
        table[second][first] = Results(*results[::-1])
    ratings = Ratings(sorted(zip(table, _fitted(table), strict=True), key=lambda pair: -pair[1]))
    ratings.table = table
    return ratings


def _returns(env: VecEnv, game: Game, players: Opponents, n_games: int, deterministic: bool) -> Iterator[np.ndarray]:
    """Each agent's in each game. Every env plays its share, or short games would count for more."""
    remaining = (n_games + np.arange(env.num_envs)) // env.num_envs
    observations = env.reset()
    starts = np.ones(env.num_envs, bool)
    returns = np.zeros((env.num_envs, game.team.n_agents))
    while remaining.any():
        actions = np.zeros((env.num_envs, game.team.n_axes), np.float32)
        players.play(env, game.observe(observations).acting, starts, actions, deterministic)
        observations, _, starts, infos = env.step(actions)
        returns += game.by_agent(infos, "rewards")
        counted = starts & (remaining > 0) & ["rewards" in info for info in infos]
        yield from returns[counted]
        remaining -= counted
        returns[starts] = 0


def _fitted(table: dict[Any, dict[Any, Results]]) -> list[float]:
    """The Bradley-Terry model, by Zermelo's iteration."""
    counts = np.array([[table[a].get(b, (0, 0, 0)) for b in table] for a in table])
    counts[:, :, 1] += ~np.eye(len(table), dtype=bool)
    points = (counts @ (1, 0.5, 0)).sum(1)
    n_games = counts.sum(2)
    strengths = np.ones(len(table))
    for _ in range(100_000):
        last = strengths
        strengths = points / (n_games / np.add.outer(last, last)).sum(1)
        if np.allclose(strengths, last, rtol=1e-9, atol=0):
            break
    logits = np.log(strengths)
    return (_MEAN_RATING + _POINTS_PER_LOGIT * (logits - logits.mean())).tolist()
