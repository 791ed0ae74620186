"""A quicker simple_spread to train in. A test holds it to MPE2's own, in which teams are scored."""

from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from sb3_stateful import MultiAgentEnv

_PUSHES = 0, -5, 5, -5j, 5j
_DT = 0.1
_DAMPING = 0.25
_DIAMETER = 0.3
_STIFFNESS = 100.0
_LENGTH = 25


class Spread(ParallelEnv):
    """Three agents. Points in the plane are complex numbers."""

    max_cycles = _LENGTH
    metadata: ClassVar = {"render_modes": []}
    possible_agents: ClassVar = ["agent_0", "agent_1", "agent_2"]
    observation_spaces: ClassVar = dict.fromkeys(possible_agents, spaces.Box(-np.inf, np.inf, (18,)))

    def __init__(self, continuous_actions: bool = False) -> None:
        self._action_space = spaces.Box(0, 1, (5,)) if continuous_actions else spaces.Discrete(5)

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self._action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.rng = self.rng if seed is None and hasattr(self, "rng") else np.random.default_rng(seed)
        self.places, self.landmarks = self.rng.uniform(-1, 1, (2, 6)).view(complex).tolist()
        self.agents = list(self.possible_agents)
        self.t = 0
        self.velocities = [0j] * 3
        return self._observe(), {}

    def step(self, actions: dict) -> tuple[dict, ...]:
        forces = [_force_of(actions[agent]) for agent in self.agents]
        for a, b in combinations(range(3), 2):
            gap = self.places[a] - self.places[b]
            if (overlap := _DIAMETER - abs(gap)) > -0.03:
                force = _STIFFNESS * gap / abs(gap) * float(np.logaddexp(0, overlap * 1e3)) / 1e3
                forces[a] = forces[a] + force
                forces[b] = forces[b] - force
        self.places = [place + _DT * velocity for place, velocity in zip(self.places, self.velocities, strict=True)]
        self.velocities = [(1 - _DAMPING) * v + _DT * force for v, force in zip(self.velocities, forces, strict=True)]
        distance = sum(min(abs(place - landmark) for place in self.places) for landmark in self.landmarks)
        collisions = (sum(abs(own - other) < _DIAMETER for other in self.places) - 1 for own in self.places)
        rewards = {agent: -(distance + count) / 2 for agent, count in zip(self.agents, collisions, strict=True)}
        self.t += 1
        self.agents = self.agents if self.t < _LENGTH else []
        return self._observe(), rewards, dict.fromkeys(rewards, False), dict.fromkeys(rewards, not self.agents), {}

    def _observe(self) -> dict:
        rows = []
        for index, own in enumerate(self.places):
            seen = self.landmarks + self.places[:index] + self.places[index + 1 :]
            rows.append([self.velocities[index], own, *(each - own for each in seen), 0, 0])
        return dict(zip(self.possible_agents, np.array(rows, np.complex64).view(np.float32), strict=True))


def _force_of(action: Any) -> complex:
    if not np.ndim(action):
        return _PUSHES[action]
    return sum(share * push for share, push in zip(action.tolist(), _PUSHES, strict=True))


def game(continuous_actions: bool = False, **_: Any) -> MultiAgentEnv:
    """The ``env_kwargs`` that this ignores describe the stock game, for the evaluation."""
    return MultiAgentEnv(Spread(continuous_actions))
