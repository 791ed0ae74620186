"""A turn-based PettingZoo game, with the methods of a simultaneous one."""

from typing import Any

from sb3_stateful.envs.team import Agent

ByAgent = dict[Agent, Any]


class Turns:
    """In each step only ``agent_selection`` moves. Everyone is observed and paid, whoever's turn it is."""

    def __init__(self, env: Any) -> None:
        self.aec_env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "aec_env"), name)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        self.aec_env.reset(seed=seed, options=options)
        return self._observations(), dict(self.aec_env.infos)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        env = self.aec_env
        (action,) = actions.values()
        env.step(action)
        result = self._observations(), dict(env.rewards), dict(env.terminations), dict(env.truncations), dict(env.infos)
        _, _, terminations, truncations, _ = result
        has_ended = {agent: terminations[agent] or truncations[agent] for agent in env.agents}
        # PettingZoo gives an agent that has ended one more turn, in which it leaves. Once all have, none is needed.
        while not all(has_ended.values()) and has_ended[env.agent_selection]:
            env.step(None)
        return result

    def _observations(self) -> ByAgent:
        return {agent: self.aec_env.observe(agent) for agent in self.aec_env.agents}
