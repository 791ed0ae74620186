"""SB3's evaluation, with action masks and observation statistics carried as well as state."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_stateful._process import rank_and_size
from sb3_stateful._values import Bound, Natural, Steps, flag, positive_int, rule
from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.algorithms.hosting import refuse_bare_id
from sb3_stateful.algorithms.player import AgentScores, Player
from sb3_stateful.algorithms.resizing import refuse_resized
from sb3_stateful.envs.batched import as_vec_env, as_vec_game, overlap
from sb3_stateful.envs.copies import is_recipe
from sb3_stateful.envs.episodes import ONLY_RESET
from sb3_stateful.envs.listed import has_spaces_by_agent
from sb3_stateful.envs.multi_agent import is_game
from sb3_stateful.envs.normalization import Statistics, as_in_training
from sb3_stateful.envs.team import Agent
from sb3_stateful.training import evaluations
from sb3_stateful.training.opponents import is_team

_natural = rule(Natural)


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

    :param env: A Gymnasium env or a game, its id, a function that makes it, or a vector env. Unless it has statistics
        of its own, those that the model was trained under are applied. None move. A model that learns from it resets
        it next.
    :param use_masking: Whether to find and apply masks, as ``learn`` does.
    """
    flags = {"deterministic": deterministic, "render": render, "return_episode_rewards": return_episode_rewards}
    options: dict[str, Any] = {name: flag(name, value) for name, value in (flags | {"warn": warn}).items()}
    options["n_eval_episodes"] = _natural("n_eval_episodes", n_eval_episodes)
    options["reward_threshold"] = rule(Bound, optional=True)("reward_threshold", reward_threshold)

    def after_step(locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        player.observe(locals_)
        if callback is not None and ONLY_RESET not in locals_["info"]:
            callback(locals_ | {"model": model}, globals_)

    with _opened(model, env, options["render"]) as opened, as_in_training(model, opened) as played:
        player = Player(model, played, flag("use_masking", use_masking))
        return evaluation.evaluate_policy(player, played, callback=after_step, **options)


def _vec_env_for(model: Any, env: Any) -> VecEnv:
    return as_vec_game(env, model.game.team.depends_on, monitor=False) if is_team(model) else as_vec_env(env)


def _opened(model: Any, env: Any, render: bool) -> contextlib.AbstractContextManager[VecEnv]:
    """An env that is made here is closed again, since no one else could."""
    refuse_bare_id(model, env)
    if not is_recipe(env):
        return contextlib.nullcontext(_vec_env_for(model, env))
    made = env() if callable(env) else gym.make(env, render_mode="human") if render else env
    if is_team(model):
        return contextlib.closing(as_vec_game(made, model.game.team.depends_on))
    return contextlib.closing(as_vec_env(made, monitor=True))


def evaluate_agents(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    fixed_agents: Mapping[Agent, Any] | None = None,
) -> "ReturnsByAgent":
    """Play a game, and return each agent's return in each episode.

    The result's ``n_distinct`` is the number of different games among them. Deterministic players in a game without
    chance repeat one.

    :param model: A :class:`MAPPO`, :class:`MADDPG` or :class:`MATD3`.
    :param env: A game, as that algorithm takes it.
    :param deterministic: Whether models take their most likely actions, those among ``fixed_agents`` too.
    :param fixed_agents: Players, as in :class:`MADDPG`, in the place of some agents. The model's own fixed agents keep
        their players unless this names them.
    """
    scores = AgentScores(model, fixed_agents)
    options = positive_int("n_eval_episodes", n_eval_episodes), flag("deterministic", deterministic)
    with _opened(model, env, render=False) as opened, as_in_training(model, opened) as played:
        player = Player(model, played, True, scores)
        evaluation.evaluate_policy(player, played, *options, callback=player.observe, warn=False)
    returns = ReturnsByAgent(scores.by_agent())
    returns.n_distinct = len(scores.games)
    if returns.n_distinct == 1 < options[0]:
        warnings.warn(
            f"All {options[0]} episodes were the same game, so they count as one. Pass deterministic=False, or a "
            "player with chance in it.",
            stacklevel=2,
        )
    return returns


class ReturnsByAgent(dict[Agent, np.ndarray]):
    n_distinct: int

    def __repr__(self) -> str:
        return f"{super().__repr__()} in {self.n_distinct} distinct game{'s' * (self.n_distinct > 1)}"


class EvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, with its arguments, which plays as this package's :func:`evaluate_policy` does.

    In a distributed run, only rank 0 evaluates. In a game, it logs each agent's mean return as ``eval/return/AGENT``.
    When a run goes on, so do the best score and the log in its folders. A new run renames the files that it finds.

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
        is_made_here = callable(eval_env)
        eval_env = eval_env() if is_made_here else eval_env
        super().__init__(as_vec_env(eval_env, monitor=is_made_here), *args, **kwargs)
        self._id = eval_env if isinstance(eval_env, str) else None
        self._game = eval_env if is_game(eval_env) or has_spaces_by_agent(eval_env) else None
        self.fixed_agents = fixed_agents
        self.best_for = best_for
        self.use_masking = flag("use_masking", use_masking)
        self.eval_freq = rule(Steps)("eval_freq", self.eval_freq)
        self.n_eval_episodes = _natural("n_eval_episodes", self.n_eval_episodes)
        self.deterministic = flag("deterministic", self.deterministic)
        self._has_begun = False

    def _init_callback(self) -> None:
        # Only the model knows whether a game is expected, and what room its masks need.
        if self._game is not None and is_team(self.model) and not self._has_begun:
            self.eval_env = _vec_env_for(self.model, self._game)
        if isinstance(self.model, StatefulAlgorithm):
            refuse_resized(self.model, self.eval_env)
        refuse_bare_id(self.model, self._id)
        with warnings.catch_warnings():  # Statistics and the order of channels follow the model, whatever wraps an env.
            warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            super()._init_callback()
        self._scores()  # A mistake is better found now than at the first evaluation.
        if overlap(self.training_env, self.eval_env):  # type: ignore[arg-type]
            warnings.warn(
                "EvalCallback got the training env, so each evaluation ends the episodes in progress. Give it an env "
                "of its own.",
                stacklevel=2,
            )
        if not self._has_begun and not rank_and_size()[0]:
            self._go_on_from_folders()
        self._has_begun = True

    def _go_on_from_folders(self) -> None:
        steps = self.model.num_timesteps
        best, log = evaluations.take_over(self._best_path, self._log_file, steps, self.n_eval_episodes)
        self.best_mean_reward = max(self.best_mean_reward, best)
        for name, rows in self._log().items():
            rows[:0] = log.get(name, [])
        if log.get("timesteps") or self.best_mean_reward > -np.inf:  # Evaluations keep their places in the run.
            self.n_calls = steps // (self.model.n_envs * rank_and_size()[1])

    @property
    def _best_path(self) -> Path | None:
        return None if self.best_model_save_path is None else Path(self.best_model_save_path, "best_model.zip")

    @property
    def _log_file(self) -> Path | None:
        return None if self.log_path is None else Path(f"{self.log_path}.npz")

    def _log(self) -> evaluations.Log:
        log: evaluations.Log = {"timesteps": self.evaluations_timesteps, "results": self.evaluations_results}
        return log | {"ep_lengths": self.evaluations_length, "successes": self.evaluations_successes}

    def _scores(self) -> AgentScores | None:
        if not is_team(self.model) and self.fixed_agents is None and self.best_for is None:
            return None
        return AgentScores(self.model, self.fixed_agents, self.best_for)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq or rank_and_size()[0]:
            return True
        returns, lengths = self._evaluate()
        self.last_mean_reward = score = float(np.mean(returns))
        is_best = score > self.best_mean_reward
        if is_best:
            self.best_mean_reward = score
            self._save_best()
        self._record(returns, lengths, is_best)
        go_on = not is_best or self.callback_on_new_best is None or self.callback_on_new_best.on_step()
        return go_on and self._on_event()

    def _evaluate(self) -> Any:
        """Each episode's return, and its length."""
        scores = self._scores()
        self._is_success_buffer = []
        with as_in_training(self.model, self.eval_env) as played:  # type: ignore[arg-type]
            ours = Statistics.of(self.model.get_vec_normalize_env())
            if ours is not None and (theirs := unwrap_vec_normalize(played)) is not None:
                ours.give_to(theirs)  # As SB3's callback does, even if that env has statistics of its own.
            self._player = Player(self.model, played, self.use_masking, scores)
            options = self.n_eval_episodes, self.deterministic, self.render, self._log_success_callback
            episodes = evaluation.evaluate_policy(
                self._player, played, *options, return_episode_rewards=True, warn=self.warn
            )
        if scores is not None and scores.cancel_out():
            warnings.warn(
                "The agents' returns cancel, so EvalCallback's score is always 0 and the first model stays the "
                "best. Give it fixed_agents to play against, or best_for.",
                stacklevel=2,
            )
        return episodes

    def _save_best(self) -> None:
        if self._best_path is not None:
            with contextlib.ExitStack() as undo:
                setattr(self.model, evaluations.SCORE, self.best_mean_reward)
                undo.callback(delattr, self.model, evaluations.SCORE)
                self.model.save(self._best_path)

    def _record(self, returns: list[float], lengths: list[int], is_best: bool) -> None:
        """Under SB3's names."""
        successes = self._is_success_buffer
        if self._log_file is not None:
            for rows, row in zip(self._log().values(), (self.num_timesteps, returns, lengths, successes), strict=True):
                rows += [row] if row != [] else []
            evaluations.write_log(self._log_file, self._log())
        means: evaluations.Log = {"mean_reward": returns, "mean_ep_length": lengths}
        means |= {"success_rate": successes} if successes else {}
        for name, values in means.items():
            self.logger.record(f"eval/{name}", float(np.mean(values)))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        if self.verbose:
            print(
                f"After {self.num_timesteps:,} steps, the return is {np.mean(returns):.2f} +/- {np.std(returns):.2f} "
                f"in episodes of {np.mean(lengths):.1f} steps" + ", the best so far" * is_best
            )

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self._player.observe(locals_)
        if locals_["done"] and (scores := self._player.scores) is not None:
            for agent, returns in scores.by_agent().items():
                self._player._log.record_for(self.logger, "eval/return", agent, float(returns.mean()))
        super()._log_success_callback(locals_, globals_)
