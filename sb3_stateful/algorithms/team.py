"""What algorithms for teams share: the game, fixed agents, and each agent's returns. One agent is a team of one."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._options import merged
from sb3_stateful._values import is_none
from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.cores import Core
from sb3_stateful.envs.batched import for_team, innermost
from sb3_stateful.envs.games import Game, describe, game_of
from sb3_stateful.envs.normalization import Normalizer, flat_normalizer
from sb3_stateful.envs.supersuit import is_supersuit
from sb3_stateful.envs.team import Agent, TeamObservation
from sb3_stateful.networks.team_features import needs_extractor
from sb3_stateful.policies.acting_team import ActingTeam
from sb3_stateful.training.collector import Step
from sb3_stateful.training.opponents import Opponents
from sb3_stateful.training.returns import AgentReturns

_LONGEST_KEY_IN_TABLE = 33


class TeamAlgorithm(StatefulAlgorithm):
    """A subclass's ``_build`` makes the policy, and then calls :meth:`_meet_the_team`."""

    policy: ActingTeam
    fixed_agents: dict[Agent, Any] | None = None
    _fixed: frozenset[Agent] = frozenset()
    """Their names, which a file keeps although it does not keep their players."""

    def __init__(self, env: Any, **options: Any) -> None:
        if env is not None:
            env = self._wrap_env(maybe_make_env(env, self._rules["verbose"]("verbose", options["verbose"])))
            self._check_game(game := game_of(env), env)  # SB3's own checks come next, and they name no agent.
            self._game_description = describe(game)
        super().__init__(env=env, **options)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return for_team(env, monitor_wrapper)

    def _check_game(self, game: Game, env: VecEnv) -> None:
        """Raise if this algorithm cannot play it."""
        if is_supersuit(innermost(env)):
            warnings.warn(
                f"SuperSuit's VecEnv shows each agent as an env of its own, so {self.algorithm_name} trains a team of "
                "one, whose critic sees no other agent. Give it the PettingZoo env, or a VecEnv of MultiAgentEnvs.",
                stacklevel=5,
            )

    def _check_gets_a_cnn(self, policy: Any) -> None:
        if policy != "CnnPolicy" or self.env is None:
            return
        observed = [member.observation_space for member in game_of(self.env).team.members]
        if not any(needs_extractor(space, self.policy_kwargs) for space in observed):
            raise ValueError(
                f"CnnPolicy needs uint8 images of at least 36 x 36, but the observations are {observed}. For floats, "
                "give policy_kwargs features_extractor_class=NatureCNN and features_extractor_kwargs="
                "dict(normalized_image=True). To flatten them, use MlpPolicy."
            )

    def _default_networks(self) -> dict[str, Any]:
        return {}

    def _network_options(self) -> dict[str, Any]:
        """``policy_kwargs`` over this algorithm's defaults. A file keeps the defaults that it was built with."""
        defaults = vars(self).setdefault("_policy_defaults", self._default_networks())
        return merged(defaults, {name: value for name, value in self.policy_kwargs.items() if not is_none(value)})

    def _meet_the_team(self) -> None:
        if self.env is not None:
            self._check_same_game(self.env)
        self._returns = AgentReturns(self.n_envs, self.policy.team.n_agents, self._stats_window_size)
        given = set(self.fixed_agents or ())
        are_some_missing = self.fixed_agents != {} and given < self._fixed
        self._seat(self._fixed if are_some_missing else given)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. The env must have the agents that the model has."""
        env = self._wrap_env(maybe_make_env(env, self.verbose))
        self._check_same_game(env)
        super().set_env(env, force_reset)

    def _check_same_game(self, env: VecEnv) -> None:
        if (team := game_of(env).team) != self.policy.team:
            raise ValueError(f"The model plays {self.policy.team}, but the env is another game: {team}.")

    @property
    def normalizer(self) -> Normalizer | None:
        """:attr:`observation_statistics`, over the team's features."""
        return flat_normalizer(self.observation_statistics, self.observation_space, self.policy.team.n_features)

    @property
    def agents(self) -> list[Agent]:
        """The agents' names, in the order of every array that has an entry for each."""
        return list(self.policy.team.agents)

    # Fixed agents

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if name == "fixed_agents":
            self._seat(self.fixed_agents or ())

    def _seat(self, fixed: Iterable[Agent]) -> None:
        self._opponents = Opponents(self.policy.team, self.fixed_agents or {})
        self._fixed = frozenset(fixed)
        self._learns = np.array([agent not in self._fixed for agent in self.agents])

    def players(
        self, given: Mapping[Agent, Any] | None = None, among: Iterable[Agent] | None = None
    ) -> dict[Agent, Any]:
        """The players of the fixed agents, with ``given`` over them. Raise if one ``among`` these agents has none."""
        players = {**(self.fixed_agents or {}), **(given or {})}
        needed = self.agents if among is None else among
        if missing := [agent for agent in needed if agent in self._fixed and agent not in players]:
            raise ValueError(
                f"The agents {missing} were fixed, and a file does not keep their players. Give them again, as in "
                f"load(path, fixed_agents={{{missing[0]!r}: 'random'}}), or give fixed_agents={{}} to have them learn."
            )
        return players

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self.players()
        if not self._learns.any():
            raise ValueError("Every agent is in fixed_agents, so none is left to learn. Leave one out.")
        return super()._setup_learn(*args, **kwargs)

    # Playing

    @functools.wraps(StatefulAlgorithm.predict)
    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        if self._fixed:
            warnings.warn(
                "A joint observation is not what the players of fixed agents take, so their networks act here instead. "
                "Use predict_agents, evaluate_agents or this package's evaluate_policy.",
                stacklevel=2,
            )
        return super().predict(*args, **kwargs)

    def predict_agents(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any] | None = None,
        state: tuple[np.ndarray, ...] | None = None,
        deterministic: bool = False,
        *,
        agents: Iterable[Agent] | None = None,
    ) -> tuple[dict[Agent, Any], tuple[np.ndarray, ...]]:
        """Act in the PettingZoo env itself. Return each agent's action, and the state to pass next time.

        :param observations: As the env gives them. They are normalised here, if they were in training. In a
            turn-based game, give only that of the agent whose turn it is.
        :param infos: As the env gives them. They are needed if they hold the masks.
        :param state: What the last call returned, or ``None`` at the start of an episode.
        :param deterministic: See :meth:`predict`.
        :param agents: Who is to act: the env's ``agents``. Give it if agents can leave, since an env still observes
            one that has just ended. Without it, all that are observed act, except any whose mask allows nothing.
        """
        infos, is_start = infos or {}, state is None
        actions, state = self.policy.predict_agents(observations, infos, state, deterministic, agents, self.normalizer)
        self.players(among=actions)
        return actions | self._opponents.moves(None, is_start, observations, infos, list(actions), deterministic), state

    def agent_actor(self, agent: Agent) -> Core:
        """A copy of one agent's actor as a plain :class:`Core`, to study its state and its spikes.

        Its input is the agent's raw observation, flattened as by ``gymnasium.spaces.flatten`` and with images
        scaled to [0, 1]. Its output is the logits, or for a Box the values before tanh or clipping.
        """
        return self.policy.copy_of_actor(agent, self.normalizer)

    def _after(self, step: Step, masks: np.ndarray | None) -> TeamObservation:
        """What a step led to, before normalisation. Where an episode ended, this is its final observation."""
        game = self.policy.game
        after = game.observe(step.after.unnormalized, masks)
        if step.dones.any():
            after = TeamObservation(*(part.copy() for part in after))
            for env in np.flatnonzero(step.dones):
                final = game.observe_final(step.infos[env], self._vec_normalize_env)
                after.features[env], after.masks[env] = final.features, final.masks
                # A time limit outside the game truncates the agents that would have acted on.
                after.acting[env] = final.acting & step.infos[env].get("TimeLimit.truncated", False)
        return after

    def _learn_from(self, env: VecEnv) -> None:
        super()._learn_from(env)
        if self.num_timesteps == 0:
            self._returns.recent.clear()

    # Logging and saving

    def _record_for(self, key: str, agent: Agent, value: float) -> None:
        """SB3's table cuts long keys short, and raises if two are then alike. There such an agent goes by number."""
        name = f"{key}/{agent}"
        if len(name.partition("/")[2]) <= _LONGEST_KEY_IN_TABLE:
            self.logger.record(name, value)
        else:
            self.logger.record(name, value, exclude=("stdout", "log"))
            self.logger.record(f"{key}/#{self.policy.team.index(agent)}", value, exclude=("csv", "json", "tensorboard"))

    def _record_by_agent(self, key: str, values: Mapping[Agent, float]) -> None:
        """Log each agent's value, and under ``key`` itself their mean."""
        self.logger.record(key, sum(values.values()) / len(values))
        for agent, value in values.items():
            self._record_for(key, agent, value)

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        """Write SB3's log, with each agent's mean return."""
        if self._returns.recent:
            for agent, value in zip(self.agents, np.mean(self._returns.recent, 0).tolist(), strict=True):
                self._record_for("rollout/return", agent, value)
        super().dump_logs(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "fixed_agents", "_opponents", "_learns"]

    def _saved_data(self, include: set[str]) -> dict[str, Any]:
        return super()._saved_data(include) | {"_returns": vars(self._returns)}

    def _restore(self, data: dict[str, Any]) -> None:
        super()._restore(data)
        self._returns.restore(data.get("_returns", {}))
