"""A model as SB3's evaluation loop sees it: with masks, fixed players and scores by agent."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._options import option_names
from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.algorithms.hosting import check_same_game
from sb3_stateful.algorithms.resizing import refuse_resized
from sb3_stateful.envs.batched import envs_have
from sb3_stateful.envs.episodes import ONLY_RESET
from sb3_stateful.envs.masks import MaskReader
from sb3_stateful.envs.team import Agent
from sb3_stateful.masking.parts import sizes_of
from sb3_stateful.networks.actor import policy_of
from sb3_stateful.training.collector import borrow
from sb3_stateful.training.opponents import Opponents, is_team


class AgentScores:
    """Who plays each agent in one evaluation, and what each has earned."""

    def __init__(self, model: Any, fixed_agents: Any = None, best_for: Any = None) -> None:
        if not is_team(model):
            raise ValueError(
                f"Scores by agent need a MAPPO, MADDPG or MATD3 that plays a PettingZoo game, but got a "
                f"{type(model).__name__} with one agent. Use evaluate_policy, or make it one of a team's fixed_agents."
            )
        self._team = team = model.policy.team
        given = Opponents(team, {} if fixed_agents is None else fixed_agents).players
        self.opponents = Opponents(team, model.players(given))
        if best_for is None:
            best_for = [agent for agent in team.agents if agent not in self.opponents.players] or team.agents
        is_several = isinstance(best_for, list | set | np.ndarray) or (
            isinstance(best_for, tuple) and best_for not in team.spaces
        )
        names = best_for if is_several else [best_for]
        self._counted = list(map(team.index, team.by_agent(dict.fromkeys(names))))
        if not self._counted:
            raise ValueError(f"best_for must name at least one of {team.agents}, but is empty.")
        self._running: dict[int, Any] = {}
        self._episodes: list[np.ndarray] = []
        self._histories: dict[int, int] = {}
        self.games: set[int] = set()
        """A hash of all that happened in each."""

    def add(self, step: dict[str, Any]) -> None:
        """Count a step of SB3's loop, and at an episode's end make the counted agents' return the one that it sees."""
        env = step["i"]
        info = step["info"]
        self._running[env] = self._running.get(env, 0) + info["rewards"].astype(float)
        shown = step["observations"][env], step["actions"][env], info["rewards"]
        self._histories[env] = hash((self._histories.get(env), *(each.tobytes() for each in shown)))
        if step["done"]:
            self.games.add(self._histories.pop(env))
            self._episodes.append(self._running.pop(env))
            if len(self._counted) < self._team.n_agents:
                step["current_rewards"][env] = info.get("episode", {})["r"] = self._episodes[-1][self._counted].mean()

    def cancel_out(self) -> bool:
        counted = np.reshape(self._episodes, (-1, self._team.n_agents))[:, self._counted]
        return bool(counted.any() and np.abs(counted.sum(1)).max() <= 1e-6 * np.abs(counted).max())

    def by_agent(self) -> dict[Agent, np.ndarray]:
        return dict(zip(self._team.agents, np.reshape(self._episodes, (-1, self._team.n_agents)).T, strict=True))


class Player:
    """Stands in for a model during one run of SB3's evaluation loop, and adds masks and fixed players to it."""

    def __init__(self, model: Any, env: VecEnv, use_masking: bool, scores: AgentScores | None = None) -> None:
        self.scores = AgentScores(model) if scores is None and is_team(model) else scores
        if self.scores is not None and envs_have(env, "team_layout"):
            check_same_game(model, env)
        if isinstance(model, StatefulAlgorithm):
            refuse_resized(model, env)
        borrow(env)
        self._model = model
        self._env = env
        self._use_masking = use_masking
        # Stock RecurrentPPO takes no masks, but our policies inside it do.
        owners = (model, getattr(model, "policy", model))
        self._takes_masks = next((o for o in owners if "action_masks" in option_names(o.predict)), None)
        self._reader: MaskReader | None = None
        self._last_step: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def observe(self, locals_: dict[str, Any], _: Any = None) -> None:
        if ONLY_RESET in locals_["info"]:  # A VecMonitor takes that step for an episode.
            locals_["info"].pop("episode", None)
        elif self.scores is not None:
            self.scores.add(locals_)
        self._last_step = locals_["dones"], locals_["infos"]

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        if self.scores is not None and self.scores.opponents.players:
            observed = self._model.game.observe(observation)
            starts = kwargs["episode_start"]
            actions, state = self._model.policy.decide(observed, kwargs["state"], starts, kwargs["deterministic"])
            self.scores.opponents.play(self._env, observed.acting, starts, actions, kwargs["deterministic"])
            return actions, state
        masks = self._masks(observation)
        if masks is None or self._takes_masks is None:
            return self._model.predict(observation, *args, **kwargs)
        return self._takes_masks.predict(observation, *args, **kwargs, action_masks=masks)

    def _masks(self, observation: Any) -> np.ndarray | None:
        env = self._env
        if not self._use_masking:  # Everything is allowed, or else the policy would use a mask in the observation.
            n_choices = sum(sizes_of(env.action_space))
            return np.ones((env.num_envs, n_choices), bool) if n_choices and self._takes_masks is not None else None
        if self._reader is None:  # It is made here because it needs an env that has been reset.
            self._reader = MaskReader(env, getattr(getattr(policy_of(self._model), "actions", None), "layout", None))
            if self._reader.source is not None and self._takes_masks is None:
                raise ValueError(
                    f"The env has action masks, but {type(self._model).__name__}.predict takes none, so they cannot be "
                    "applied. To play without them, pass use_masking=False."
                )
        return self._reader.read(observation, self._reader.from_infos(*self._last_step))
