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
        observations = self._observations()
        rewards = dict(env.rewards)
        terminations = dict(env.terminations)
        truncations = dict(env.truncations)
        infos = dict(env.infos)
        # PettingZoo gives an agent that has ended one more turn, in which it leaves. Once all have, none is needed.
        while self._has_ended(env.agent_selection) and not all(map(self._has_ended, env.agents)):
            env.step(None)
            # What the others see, and may do, can depend on whose turn it now is.
            staying = [agent for agent in env.agents if not (terminations.get(agent) or truncations.get(agent))]
            observations |= {agent: env.observe(agent) for agent in staying}
            for results, latest in (terminations, env.terminations), (truncations, env.truncations), (infos, env.infos):
                results |= {agent: latest[agent] for agent in staying}
        return observations, rewards, terminations, truncations, infos

    def _has_ended(self, agent: Agent) -> bool:
        return self.aec_env.terminations[agent] or self.aec_env.truncations[agent]

    def _observations(self) -> ByAgent:
        return {agent: self.aec_env.observe(agent) for agent in self.aec_env.agents}
