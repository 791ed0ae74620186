"""What is logged beyond SB3's keys: values by agent, and an env's own statistics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_stateful.envs.games import Game
from sb3_stateful.envs.team import Agent
from sb3_stateful.training.firing import FiringRates

_LONGEST_KEY_IN_TABLE = 33


def record_statistics(logger: Logger, episodes: Iterable[Mapping[str, Any]]) -> None:
    """The mean of each number that the env has added to ``info["episode"]``. A long name stays out of SB3's table."""
    by_key = defaultdict(list)
    for episode in episodes:
        for key in episode.keys() - {"r", "l", "t"}:
            if isinstance(episode[key], Real | np.bool_ | np.ndarray) and np.size(episode[key]) == 1:
                by_key[str(key)].append(np.asarray(episode[key]).item())
    for key, values in by_key.items():
        name = key if "/" in key else f"episode/{key}"
        is_long = len(name.partition("/")[2]) > _LONGEST_KEY_IN_TABLE
        logger.record(name, float(np.mean(values)), exclude=("stdout", "log") if is_long else None)


class AgentLog:
    """In a plain env the keys are SB3's, which name no agent."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._firing_rates = FiringRates()

    def record_for(self, logger: Logger, key: str, agent: Agent, value: float) -> None:
        """SB3's table cuts long keys short, and raises if two are then alike. There such an agent goes by number."""
        name = key if self._game.is_solo else f"{key}/{agent}"
        if self._game.is_solo or len(name.partition("/")[2]) <= _LONGEST_KEY_IN_TABLE:
            logger.record(name, value)
        else:
            logger.record(name, value, exclude=("stdout", "log"))
            logger.record(f"{key}/#{self._game.team.index(agent)}", value, exclude=("csv", "json", "tensorboard"))

    def record(self, logger: Logger, key: str, values: Mapping[Agent, float]) -> None:
        """Log each agent's value, and under ``key`` itself their mean."""
        logger.record(key, sum(values.values()) / len(values))
        for agent, value in () if self._game.is_solo else values.items():
            self.record_for(logger, key, agent, value)

    def record_firing(self, logger: Logger, agent: Agent, rates: Mapping[str, float]) -> None:
        for layer, rate in rates.items():
            self.record_for(logger, f"firing_rate/{layer}", agent, rate)
            self._firing_rates.check(layer if self._game.is_solo else f"{layer}/{agent}", rate)
