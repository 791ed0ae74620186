"""Logging a value for each agent."""

from collections.abc import Sequence

from stable_baselines3.common.logger import Logger

from sb3_stateful.envs.team import Agent, Team

_LONGEST_KEY_IN_TABLE = 33


def record_by_agent(logger: Logger, key: str, team: Team, values: Sequence[float]) -> None:
    for agent, value in zip(team.agents, values, strict=True):
        record_for_agent(logger, key, team, agent, value)


def record_for_agent(logger: Logger, key: str, team: Team, agent: Agent, value: float) -> None:
    """SB3's table cuts long keys short, and raises if two are then alike. There such an agent goes by number."""
    name = f"{key}/{agent}"
    if len(name.partition("/")[2]) <= _LONGEST_KEY_IN_TABLE:
        logger.record(name, value)
    else:
        logger.record(name, value, exclude=("stdout", "log"))
        logger.record(f"{key}/#{team.index(agent)}", value, exclude=("csv", "json", "tensorboard"))
