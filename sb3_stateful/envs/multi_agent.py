"""A game as one Gymnasium env."""

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_stateful._values import ByPart, flag, rule
from sb3_stateful.envs.listed import Listed, counts_its_agents, has_spaces_by_agent, pays_each_agent
from sb3_stateful.envs.team import Agent, Team, not_finite
from sb3_stateful.envs.turns import Turns
from sb3_stateful.envs.vmas import is_vmas

_WITHOUT_STATE = "let critics read all observations instead, with MultiAgentEnv(env, use_state=False)."


def is_game(env: Any) -> bool:
    """Whether ``env`` is a PettingZoo env of either kind, or a Gymnasium env that says it has several agents."""
    is_pettingzoo = _is_pettingzoo(env, "ParallelEnv") or _is_pettingzoo(env, "AECEnv")
    return is_pettingzoo or isinstance(env, Listed) or counts_its_agents(env)


def as_game(env: Any, depends_on: Any = None) -> Any:
    """For where a game is expected: a :class:`MultiAgentEnv` of ``env``, if it is one or pays a list of rewards."""
    is_one = not is_vmas(env) and (is_game(env) or pays_each_agent(env))
    return MultiAgentEnv(env, depends_on=depends_on) if is_one else env


def _is_pettingzoo(env: Any, kind: str) -> bool:
    """PettingZoo is optional, and no env of its kinds can exist until something has imported it."""
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), kind, ()))


class MultiAgentEnv(gym.Env):
    """A game as a ``gymnasium.Env``, for Monitor, VecEnvs, :class:`MADDPG` and :class:`MAPPO`.

    An observation is one vector. It holds each agent's flattened observation, the env's state, a flag for each
    agent that is to act, and the action masks. An action is one vector too, in which a discrete choice is a
    number. The reward is the mean over all agents. The episode ends when no agent is left, and is truncated if
    any of the last ones was. In a turn-based game, a step is one move.

    ``info["rewards"]``, ``info["terminations"]`` and ``info["truncations"]`` are arrays in the order of
    :attr:`agents`. ``info["mean_reward"]`` is the reward as no wrapper has changed it. ``info["infos"]`` holds those of
    the agents' own infos that are not empty.

    :param env: A ``ParallelEnv`` or an ``AECEnv``. It must list every agent that can ever play in ``possible_agents``.
        It may also be a Gymnasium env with a Tuple of observations, a Tuple of actions and a list of rewards.
    :param use_state: Whether critics read the env's ``state()``, if it has one, in place of all observations.
    :param depends_on: As in :class:`RecurrentPolicy`, whose default it becomes. A mask that is a table needs it here.
    """

    agents: list[Agent]
    """``possible_agents``, with each moved up beside the others that have its spaces."""
    latest: tuple[Mapping[Agent, Any], Mapping[Agent, Any]] = {}, {}
    """The observations and infos as the game last gave them, which fixed players act on."""

    def __init__(self, env: Any, use_state: bool = True, depends_on: Mapping[Any, Any] | None = None) -> None:
        env = Listed(env) if has_spaces_by_agent(env) else env
        _check_game(env)
        takes_turns = _is_pettingzoo(env, "AECEnv")
        self.parallel_env = Turns(env) if takes_turns else env
        agent_spaces = {a: (env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
        state_space = _state_space(env) if flag("use_state", use_state) and not isinstance(env, Listed) else None
        self.team_layout = team = Team(agent_spaces, state_space, takes_turns, rule(ByPart)("depends_on", depends_on))
        self.agents = team.agents
        self.observation_space = spaces.Box(-np.inf, np.inf, (team.row_width,), team.dtype)  # type: ignore[arg-type]
        self.action_space = team.action_space()
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self.max_episode_steps = _time_limit(env)
        self._acting: set[Agent] = set()
        """Those who are in the game, whether or not it is their turn."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        observations, infos = self.parallel_env.reset(seed=seed, options=options)
        self._acting = set(self.parallel_env.agents)
        if not self._acting:
            raise ValueError("env.agents is empty after reset(). Start each episode with at least one agent.")
        return self._observe(observations, infos, with_state=True), _own_infos(infos)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.asarray(action)
        if action.shape != self.action_space.shape:
            raise ValueError(f"The joint action must have shape {self.action_space.shape}, but got {action.shape}.")
        present = self._acting
        actions = self.team_layout.actions_of(action, self._movers())
        observations, rewards, terminations, truncations, infos = self.parallel_env.step(actions)

        reward = self._by_agent(rewards, np.float32)
        if not np.isfinite(reward).all():
            index = int(np.argmin(np.isfinite(reward)))
            raise not_finite(f"Agent {self.agents[index]!r}'s reward", reward[index])
        # Some envs drop an agent from env.agents only at the next step.
        self._acting = {a for a in self.parallel_env.agents if not (terminations.get(a) or truncations.get(a))}
        truncated = {a: truncations.get(a) and not terminations.get(a) for a in present}
        # A truncated agent bootstraps from its final observation. If the game gives none, its last one stands in.
        last = {agent: seen for agent, seen in self.latest[0].items() if truncated.get(agent)}
        observations = last | dict(observations)
        info: dict[str, Any] = {
            "rewards": reward,
            "mean_reward": float(reward.sum()) / len(reward),
            "terminations": self._by_agent({a: a not in self._acting and not truncated[a] for a in present}, bool),
            "truncations": self._by_agent(truncated, bool),
            **_own_infos(infos),
        }
        over = not self._acting
        any_truncated = any(truncated.values())
        observation = self._observe(observations, infos, with_state=any_truncated or not over)
        return observation, info["mean_reward"], over and not any_truncated, over and any_truncated, info

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()

    def _movers(self) -> set[Agent]:
        return self._acting & {self.parallel_env.agent_selection} if self.team_layout.takes_turns else self._acting

    def _by_agent(self, values: Mapping[Agent, Any], dtype: type) -> np.ndarray:
        return np.array([values.get(agent, 0) for agent in self.agents], dtype).reshape(len(self.agents))

    def _observe(self, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any], with_state: bool) -> np.ndarray:
        """:param with_state: False once all have terminated, when nothing reads a state and a game may have none."""
        team = self.team_layout
        if strangers := self._acting - team.spaces.keys():
            raise ValueError(
                f"Agent {strangers.pop()!r} has joined, but is not in possible_agents, {self.agents}. "
                "List every agent that can ever play there."
            )
        state = _state_of(self.parallel_env) if with_state and team.state_space is not None else None
        self.latest = dict(observations), infos
        return team.pack(observations, infos, self._movers(), state)


def _time_limit(env: Any) -> Any:
    """Under the name that PettingZoo, Level-Based Foraging or RWARE has for it."""
    limits = (getattr(env.unwrapped, name, None) for name in ("max_cycles", "_max_episode_steps", "max_steps"))
    return next(filter(None, limits), None)


def _own_infos(infos: Mapping[Agent, Any]) -> dict[str, Any]:
    filled = {agent: info for agent, info in infos.items() if info}
    return {"infos": filled} if filled else {}  # DummyVecEnv deep-copies every info at every step.


def _check_game(env: Any) -> None:
    if not is_game(env):
        raise TypeError(
            f"MultiAgentEnv takes a PettingZoo ParallelEnv or AECEnv, or a Gymnasium env with Tuple spaces, but got "
            f"{env!r}. Give an algorithm any other Gymnasium env, or VMAS's, as it is."
        )
    if not getattr(env, "possible_agents", None):
        raise ValueError(
            f"{type(env).__name__} has no possible_agents, but each agent needs its networks before training starts. "
            "Set possible_agents to a list of every agent that can ever play."
        )


def _state_space(env: Any) -> spaces.Space | None:
    """Both ``state()`` and ``state_space`` are optional, and wrappers define the first anyway, so this tries it."""
    pettingzoo = sys.modules["pettingzoo"]
    if type(env).state in (pettingzoo.ParallelEnv.state, pettingzoo.AECEnv.state):
        return None
    env.reset()
    if not callable(env.unwrapped.state):  # Some of PettingZoo's own games keep their data under this name.
        return None
    try:
        state = _state_of(env)
    except NotImplementedError:
        return None
    if state is None:
        return None
    if (declared := getattr(env, "state_space", None)) is not None:
        return declared
    if isinstance(state, Mapping):
        raise ValueError(f"The env's state() is a dict, but it has no state_space. Give it one, or {_WITHOUT_STATE}")
    return spaces.Box(-np.inf, np.inf, np.shape(state), np.float32)


def _state_of(env: Any) -> Any:
    try:
        return env.state()
    except NotImplementedError:
        raise
    except Exception as error:
        raise ValueError(f"The env's state() raised {error!r}. Mend it, or {_WITHOUT_STATE}") from error
