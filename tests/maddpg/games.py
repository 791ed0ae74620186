"""Tiny PettingZoo games, each of which can be won only with one ability."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MultiAgentEnv


def box(size, low=-1.0, high=1.0):
    return spaces.Box(low, high, (size,), np.float32)


def vectorised(game, n_envs=8, **options):
    return make_vec_env(lambda: MultiAgentEnv(game(**options)), n_envs, seed=0)


class Game(ParallelEnv):
    """Random observations and no rewards, until a subclass says otherwise. It refuses an action that is not legal.

    :param lives: For an agent, the steps (first, end) in which it acts. By default, all `length` of them.
    :param truncated: The agents that end by truncation. The others terminate.
    :param masks: Where discrete agents get a random mask: "observation", "info" or None.
    """

    def __init__(self, actions=None, sizes=None, length=5, lives=None, truncated=(), masks=None):
        self.action_spaces = actions or {"a": box(1), "b": box(1)}
        self.possible_agents = list(self.action_spaces)
        self.sizes = dict.fromkeys(self.possible_agents, 3) | (sizes or {})
        self.lives = dict.fromkeys(self.possible_agents, (0, length)) | (lives or {})
        self.truncated, self.masks, self.rng, self.played = truncated, masks, np.random.default_rng(0), []

    def action_space(self, agent):
        return self.action_spaces[agent]

    def observation_space(self, agent):
        space = box(self.sizes[agent], -np.inf, np.inf)
        if self.masks == "observation" and self.axes(agent):
            return spaces.Dict(observation=space, action_mask=spaces.MultiBinary(sum(self.axes(agent))))
        return space

    def axes(self, agent):
        space = self.action_spaces[agent]
        return [int(space.n)] if isinstance(space, spaces.Discrete) else [int(n) for n in getattr(space, "nvec", [])]

    def begin(self):
        pass

    def observe(self, agent):
        return self.rng.normal(size=self.sizes[agent])

    def rewards(self, actions):
        return dict.fromkeys(actions, 0.0)

    def mask(self, agent):
        """One random choice on each axis is illegal. An agent that has ended has no legal one."""
        axes = [np.arange(size) != self.rng.integers(size) for size in self.axes(agent)]
        return np.concatenate(axes).astype(np.int8) * (agent in self.agents)

    def reset(self, seed=None, options=None):
        self.rng, self.t = self.rng if seed is None else np.random.default_rng(seed), 0
        self.begin()
        return self._show([])

    def step(self, actions):
        assert set(actions) == set(self.agents), f"{list(actions)} acted, but the agents are {self.agents}"
        for agent, action in actions.items():
            space = self.action_spaces[agent]
            assert space.contains(action), f"{agent} played {action!r}"
            if agent in self.legal:
                choices = np.cumsum([0, *self.axes(agent)[:-1]]) + action - space.start
                assert self.legal[agent][choices].all(), f"{agent} played the illegal {action}"
        self.played.append(actions)
        rewards = self.rewards(actions)
        self.t += 1
        observations, infos = self._show(actions)
        ended = {agent: agent not in self.agents for agent in observations}
        terminations = {agent: end and agent not in self.truncated for agent, end in ended.items()}
        truncations = {agent: end and agent in self.truncated for agent, end in ended.items()}
        return observations, rewards, terminations, truncations, infos

    def _show(self, acted):
        self.agents = [agent for agent, (first, end) in self.lives.items() if first <= self.t < end]
        shown = [agent for agent in self.lives if agent in self.agents or agent in acted]
        self.seen = {agent: np.asarray(self.observe(agent), np.float32) for agent in shown}
        self.legal = {agent: self.mask(agent) for agent in shown if self.masks and self.axes(agent)}
        observations, infos = dict(self.seen), {agent: {} for agent in shown}
        for agent, mask in self.legal.items():
            if self.masks == "info":
                infos[agent]["action_mask"] = mask
            else:
                observations[agent] = {"observation": observations[agent], "action_mask": mask}
        return observations, infos


class Mixed(Game):
    """Every kind of agent at once, with a random reward for each."""

    def __init__(self, **options):
        actions = {
            "mover_0": box(2, -3, 5),
            "mover_1": box(2, -3, 5),
            "chooser": spaces.Discrete(4, start=2),
            "dialler": spaces.MultiDiscrete([2, 3]),
        }
        super().__init__(**{"actions": actions, "sizes": {"chooser": 2}, "masks": "info", **options})

    def rewards(self, actions):
        return {agent: self.rng.normal() for agent in actions}


class WithState(Mixed):
    state_space = box(5, -np.inf, np.inf)

    def state(self):
        return np.cos(np.arange(5, dtype=np.float32) * self.t)


class Clock(Game):
    """An agent observes [episode, step, 1] and is paid 10 ** step, so that any number shows where it came from."""

    episode = 0

    def reset(self, seed=None, options=None):
        self.episode = 1 if seed is not None else self.episode + 1
        return super().reset(seed)

    def observe(self, agent):
        return [self.episode, self.t, 1]

    def rewards(self, actions):
        return dict.fromkeys(actions, 10.0**self.t)


class Match(Game):
    """Each agent sees a sign, and gets 1 if the sign of its action, or its choice of 0 or 1, is the same.

    The sign is shown `delay` steps before the one step that counts. Chance is 0.5.
    """

    def __init__(self, actions=None, delay=0, scale=1.0, offset=0.0, **options):
        actions = actions or {"a": spaces.Discrete(2), "b": spaces.Discrete(2)}
        super().__init__(actions, dict.fromkeys(actions, 2), delay + 1, **options)
        self.delay, self.scale, self.offset = delay, scale, offset

    def begin(self):
        self.cues = {agent: self.rng.choice([-1, 1]) for agent in self.possible_agents}

    def observe(self, agent):
        return np.array([self.cues[agent] * (self.t == 0), self.t == self.delay]) * self.scale + self.offset

    def rewards(self, actions):
        right = {agent: np.all((np.asarray(action) > 0) == (self.cues[agent] > 0)) for agent, action in actions.items()}
        return {agent: float(is_right and self.t == self.delay) for agent, is_right in right.items()}


def play(model, game, episodes=100):
    """The mean return of each agent, in PettingZoo's own loop."""
    totals = dict.fromkeys(game.possible_agents, 0.0)
    for seed in range(episodes):
        (observations, infos), state = game.reset(seed=seed), None
        while game.agents:
            actions, state = model.predict_agents(observations, infos, state, deterministic=True, agents=game.agents)
            observations, rewards, _, _, infos = game.step(actions)
            for agent, reward in rewards.items():
                totals[agent] += reward
    return {agent: total / episodes for agent, total in totals.items()}
