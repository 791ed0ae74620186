"""SB3's evaluation, with action masks and observation statistics carried as well as state."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_stateful._options import CALL_OPTIONS, call_options, converted, option_names
from sb3_stateful._process import rank_and_size
from sb3_stateful._values import positive_int
from sb3_stateful.envs.batched import as_vec_env, envs_have, overlap
from sb3_stateful.envs.episodes import ONLY_RESET
from sb3_stateful.envs.masks import MaskReader
from sb3_stateful.envs.normalization import FrozenNormalize, trained_statistics
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.envs.team import Agent
from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.training.collector import borrow
from sb3_stateful.training.opponents import Opponents, is_team


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool = True,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's ``evaluate_policy``, with its arguments and results, which also passes on the env's action masks.

    :param env: A Gymnasium env or vector env, a VecEnv or a PettingZoo game. Unless it has a ``VecNormalize``, the
        statistics that the model was trained under are applied to it. A model that learns from it resets it next.
    :param use_masking: Whether to find and apply masks, as ``learn`` does.
    """
    player = _Player(model, as_vec_env(env), *call_options(use_masking=use_masking))

    def after_step(locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        player.observe(locals_)
        if callback is not None and ONLY_RESET not in locals_["info"]:
            callback(locals_ | {"model": model}, globals_)

    options: dict[str, Any] = {"n_eval_episodes": n_eval_episodes, "deterministic": deterministic, "render": render}
    options |= {"reward_threshold": reward_threshold, "return_episode_rewards": return_episode_rewards, "warn": warn}
    options = converted(options, CALL_OPTIONS)
    return evaluation.evaluate_policy(player, player.played_env, callback=after_step, **options)


def evaluate_agents(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    fixed_agents: Mapping[Agent, Any] | None = None,
) -> dict[Agent, np.ndarray]:
    """Play a game, and return each agent's return in each episode.

    :param model: A :class:`MAPPO`, :class:`MADDPG` or :class:`MATD3`.
    :param env: A PettingZoo game, a :class:`MultiAgentEnv`, or a VecEnv of those.
    :param deterministic: Whether models take their most likely actions, those among ``fixed_agents`` too.
    :param fixed_agents: Players, as in :class:`MADDPG`, in the place of some agents. The model's own fixed agents keep
        their players unless this names them.
    """
    player = _Player(model, as_vec_env(env), True, _AgentScores(model, fixed_agents))
    options = converted({"n_eval_episodes": n_eval_episodes, "deterministic": deterministic}, CALL_OPTIONS)
    positive_int("n_eval_episodes", options["n_eval_episodes"])
    evaluation.evaluate_policy(player, player.played_env, callback=player.observe, warn=False, **options)
    return player.scores.by_agent()  # type: ignore[union-attr]


class EvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, with its arguments, which plays as this package's :func:`evaluate_policy` does.

    In a distributed run, only rank 0 evaluates. In a game, it logs each agent's mean return as ``eval/return/AGENT``.

    :param use_masking: Whether to find and apply masks, as ``learn`` does.
    :param fixed_agents: As in :func:`evaluate_agents`.
    :param best_for: An agent, or a list of them, whose mean return is the score that is logged and decides which model
        is best. By default it is that of all agents that have no fixed player.
    """

    def __init__(
        self,
        eval_env: Any,
        *args: Any,
        use_masking: bool = True,
        fixed_agents: Mapping[Agent, Any] | None = None,
        best_for: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(as_vec_env(eval_env), *args, **kwargs)
        self.fixed_agents, self.best_for = fixed_agents, best_for
        self.use_masking, self.eval_freq = call_options(use_masking=use_masking, eval_freq=self.eval_freq)
        self.n_eval_episodes, self.deterministic = call_options(
            n_eval_episodes=self.n_eval_episodes, deterministic=self.deterministic
        )

    def _init_callback(self) -> None:
        super()._init_callback()
        self._scores()  # A mistake is better found now than at the first evaluation.
        if overlap(self.training_env, self.eval_env):  # type: ignore[arg-type]
            warnings.warn(
                "EvalCallback got the training env, so each evaluation ends the episodes in progress. Give it an env "
                "of its own.",
                stacklevel=2,
            )

    def _scores(self) -> "_AgentScores | None":
        if not is_team(self.model) and self.fixed_agents is None and self.best_for is None:
            return None
        return _AgentScores(self.model, self.fixed_agents, self.best_for)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq or rank_and_size()[0]:
            return True
        # SB3's method plays whatever self.model and self.eval_env are.
        model, env = self.model, self.eval_env
        self._player = _Player(model, env, self.use_masking, self._scores())  # type: ignore[arg-type]
        self.model, self.eval_env = self._player, self._player.played_env  # type: ignore[assignment]
        try:
            return super()._on_step()
        finally:
            self.model, self.eval_env = model, env
            if self._player.scores is not None and self._player.scores.cancel_out():
                warnings.warn(
                    "The agents' returns cancel, so EvalCallback's score is always 0 and the first model stays the "
                    "best. Give it fixed_agents to play against, or best_for.",
                    stacklevel=2,
                )

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self._player.observe(locals_)
        if locals_["done"] and (scores := self._player.scores) is not None:
            for agent, returns in scores.by_agent().items():
                self.model._record_for("eval/return", agent, float(returns.mean()))  # type: ignore[attr-defined]
        super()._log_success_callback(locals_, globals_)


def as_in_training(model: Any, env: VecEnv) -> VecEnv:
    """``env``, with the statistics that ``model`` was trained under, unless it has a ``VecNormalize`` of its own."""
    statistics = trained_statistics(model)
    if statistics is None or unwrap_vec_normalize(env) is not None:
        return env
    shapes = {key: part.shape for key, part in parts_of(env.observation_space).items()}
    if statistics and all(shapes.get(key) == each.mean.shape for key, each in statistics.items()):
        return FrozenNormalize(env, statistics)
    warnings.warn(
        "This model was trained under VecNormalize, but this env has none, and the model has no statistics that fit "
        "its observations. If they were normalised, wrap the env as in training, with VecNormalize.load(path, env).",
        stacklevel=4,
    )
    return env


@contextlib.contextmanager
def frozen(env: VecEnv) -> Iterator[VecEnv]:
    """Inside ``with``, the env's ``VecNormalize`` updates no statistics and leaves rewards raw."""
    with contextlib.ExitStack() as undo:
        if (normalize := unwrap_vec_normalize(env)) is not None:
            for switch in ("training", "norm_reward"):
                undo.callback(setattr, normalize, switch, getattr(normalize, switch))
                setattr(normalize, switch, False)
        yield env


class _AgentScores:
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
        self._counted = [team.index(agent) for agent in (best_for if is_several else [best_for])]
        if not self._counted:
            raise ValueError(f"best_for must name at least one of {team.agents}, but is empty.")
        self._running: dict[int, Any] = {}
        self._episodes: list[np.ndarray] = []

    def add(self, step: dict[str, Any]) -> None:
        """Count a step of SB3's loop, and at an episode's end make the counted agents' return the one that it sees."""
        env, info = step["i"], step["info"]
        self._running[env] = self._running.get(env, 0) + info["rewards"].astype(float)
        if step["done"]:
            self._episodes.append(self._running.pop(env))
            if len(self._counted) < self._team.n_agents:
                step["current_rewards"][env] = info.get("episode", {})["r"] = self._episodes[-1][self._counted].mean()

    def cancel_out(self) -> bool:
        counted = np.reshape(self._episodes, (-1, self._team.n_agents))[:, self._counted]
        return bool(counted.any() and np.abs(counted.sum(1)).max() <= 1e-6 * np.abs(counted).max())

    def by_agent(self) -> dict[Agent, np.ndarray]:
        return dict(zip(self._team.agents, np.reshape(self._episodes, (-1, self._team.n_agents)).T, strict=True))


class _Player:
    """Stands in for a model during one run of SB3's evaluation loop, and adds masks and fixed players to it."""

    def __init__(self, model: Any, env: VecEnv, use_masking: bool, scores: _AgentScores | None = None) -> None:
        self.scores = _AgentScores(model) if scores is None and is_team(model) else scores
        if self.scores is not None and envs_have(env, "team_layout"):
            model._check_same_game(env)
        borrow(env)
        self._model, self.played_env, self._use_masking = model, as_in_training(model, env), use_masking
        # Stock RecurrentPPO takes no masks, but our policies inside it do.
        owners = (model, getattr(model, "policy", model))
        self._takes_masks = next((o for o in owners if "action_masks" in option_names(o.predict)), None)
        self._reader: MaskReader | None = None
        self._last_step: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_vec_normalize_env(self) -> Any:
        """SB3's callback copies this one's statistics to the env, which only an env with a VecNormalize can take."""
        return None if unwrap_vec_normalize(self.played_env) is None else self._model.get_vec_normalize_env()

    def observe(self, locals_: dict[str, Any], _: Any = None) -> None:
        if ONLY_RESET in locals_["info"]:  # A VecMonitor takes that step for an episode.
            locals_["info"].pop("episode", None)
        elif self.scores is not None:
            self.scores.add(locals_)
        self._last_step = locals_["dones"], locals_["infos"]

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        if self.scores is not None and self.scores.opponents.players:
            actions, state = (policy := self._model.policy).predict(observation, *args, **kwargs)
            acting, starts = policy.game.observe(observation, None).acting, kwargs["episode_start"]
            self.scores.opponents.play(self.played_env, acting, starts, actions, kwargs["deterministic"])
            return actions, state
        masks = self._masks(observation)
        if masks is None or self._takes_masks is None:
            return self._model.predict(observation, *args, **kwargs)
        return self._takes_masks.predict(observation, *args, **kwargs, action_masks=masks)

    def _masks(self, observation: Any) -> np.ndarray | None:
        env = self.played_env
        if not self._use_masking:  # Everything is allowed, or else the policy would use a mask in the observation.
            if isinstance(env.action_space, spaces.Box) or self._takes_masks is None:
                return None
            return np.ones((env.num_envs, MaskLayout(env.action_space).width), bool)
        if self._reader is None:  # It is made here because it needs an env that has been reset.
            self._reader = MaskReader(env)
            if self._reader.source is not None and self._takes_masks is None:
                warnings.warn(
                    f"The env has action masks, but {type(self._model).__name__}.predict takes none, so they are "
                    "not applied. Pass use_masking=False to accept that.",
                    stacklevel=2,
                )
        return self._reader.read(observation, self._reader.from_infos(*self._last_step))
