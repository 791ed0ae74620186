"""What a step meant for each agent: its reward, and what it came to see."""

from collections import deque
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_stateful._finite import check_finite
from sb3_stateful.data.windows import scaled
from sb3_stateful.envs.games import Game, Observed, changes_rewards
from sb3_stateful.envs.masks import MaskReader
from sb3_stateful.envs.normalization import last_to_change
from sb3_stateful.plans.trees import map_leaves
from sb3_stateful.training.collector import Record, Step, map_parts


class AgentReturns:
    """What ``Monitor`` and ``VecNormalize`` keep, agent by agent. They see only the mean, which may always be 0."""

    def __init__(self, n_envs: int, n_agents: int, window: int | None) -> None:
        self.episode, self.discounted = np.zeros((2, n_envs, n_agents))
        self.recent: deque[np.ndarray] = deque(maxlen=window)
        self.moments = RunningMeanStd(shape=(n_agents,))

    def add(self, starts: np.ndarray, rewards: np.ndarray, dones: np.ndarray, normalize: VecNormalize | None) -> None:
        """Count one step's ``rewards``, ``[n_envs, n_agents]``."""
        self.episode[starts] = self.discounted[starts] = 0
        self.episode += rewards
        self.recent.extend(self.episode[dones])
        if normalize is not None and normalize.norm_reward and normalize.training:
            self.discounted = self.discounted * normalize.gamma + rewards
            self.moments.update(self.discounted)

    def restore(self, saved: dict[str, Any]) -> None:
        """Take ``vars`` of another, but for its episodes in progress if it had another number of envs."""
        self.recent.extend(saved.get("recent", ()))
        self.moments = saved.get("moments", self.moments)
        if np.shape(saved.get("episode", ())) == self.episode.shape:
            self.episode = saved["episode"]
            self.discounted = saved["discounted"]


class Outcomes:
    """Reads the steps of one env. Arrays are ``[n_envs, n_agents]``.

    :param keeps_raw: Whether to undo ``VecNormalize``, for a replay that applies later statistics. That is only
        possible where no wrapper around it may have changed what it gave.
    """

    def __init__(self, game: Game, env: VecEnv | None, returns: AgentReturns, keeps_raw: bool) -> None:
        self._game = game
        self.returns = returns
        self._normalize = None if env is None else unwrap_vec_normalize(env)
        can_undo = keeps_raw and env is not None and last_to_change(env) is not None
        self._has_raw_rewards = can_undo
        self.undone = self._normalize if can_undo or (keeps_raw and not game.is_solo) else None
        """The ``VecNormalize`` whose statistics the observations are still to get."""
        self._has_reward_wrapper = not game.is_solo and env is not None and changes_rewards(env)

    def reward_scale(self, is_for_replay: bool = True) -> tuple[np.ndarray, float] | None:
        """What to divide each agent's raw rewards by, and where to clip them."""
        normalize = self._normalize
        if normalize is None or not normalize.norm_reward or (is_for_replay and not self._has_raw_rewards):
            return None
        moments = normalize.ret_rms if self._game.is_solo else self.returns.moments
        return np.sqrt(moments.var + normalize.epsilon), normalize.clip_reward

    def rewards(self, step: Step) -> np.ndarray:
        """Call this once for each step."""
        if self._game.is_solo:
            return (step.raw_rewards if self._has_raw_rewards else step.rewards)[:, None]
        shares = self._game.by_agent(step.infos, "rewards").astype(np.float32)
        unwrapped = np.array([info.get("mean_reward", 0) for info in step.infos], np.float32)
        is_changed = _differ(step.raw_rewards, unwrapped) & _differ(step.raw_rewards, shares.mean(1))
        rewards = _shared_out(step.raw_rewards, is_changed | self._has_reward_wrapper, shares, shares)
        self.returns.add(step.before.starts, rewards, step.dones & step.played, self._normalize)
        if self._normalize is None or self._has_raw_rewards:
            return rewards
        is_changed = _differ(step.rewards, self._normalize.normalize_reward(step.raw_rewards))
        return _shared_out(step.rewards, is_changed, rewards, scaled(rewards, self.reward_scale(is_for_replay=False)))

    def observed(self, record: Record, masks: np.ndarray | None) -> Observed:
        return self._game.observe(record.observations if self.undone is None else record.raw_observations, masks)

    def after(self, step: Step, before: Observed, masks: np.ndarray | None, reader: MaskReader | None) -> Observed:
        """What a step led to. Where an episode ended, that is its final observation, with who would have acted on.

        Where that observation or its mask is not known, the last one that was acted on stands in.
        """
        after = self.observed(step.after, masks)
        if True not in step.dones.tolist():
            return after
        after = map_leaves(lambda part: None if part is None else part.copy(), after)
        for env in np.flatnonzero(step.dones).tolist():
            info = step.infos[env]
            final = self._final(info, reader, env)
            source, row = (before, env) if final is None else (final, 0)
            map_parts(partial(_copy_row, env, row), after.observations, source.observations)
            if after.masks is not None and source.masks is not None:
                after.masks[env] = source.masks[row]
            after.acting[env] = source.acting[row] & info.get("TimeLimit.truncated", False)
        return after

    def _final(self, info: dict[str, Any], reader: MaskReader | None, env: int) -> Observed | None:
        if info.get("terminal_observation") is None:
            return None
        needs_masks = reader is not None and reader.source is not None and info.get("TimeLimit.truncated")
        masks = reader.final(info) if reader is not None and needs_masks else None
        if needs_masks and masks is None:
            return None
        batch = map_parts(lambda part: np.asarray(part)[None], info["terminal_observation"])
        check_finite("final observation", batch, [env])
        final = self._game.observe(batch, masks)
        if self.undone is None:
            return final
        return final._replace(observations=self._game.observe(self.undone.unnormalize_obs(batch)).observations)


def _copy_row(target_row: int, source_row: int, target: np.ndarray, source: np.ndarray) -> None:
    target[target_row] = source[source_row]


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first - second) > 1e-5 * np.abs(second) + 1e-8


def _shared_out(given: np.ndarray, is_changed: np.ndarray, shares: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """A reward that a wrapper has changed goes to every agent, provided that they had earned the same."""
    if not is_changed.any():
        return otherwise
    if (shares[is_changed] != shares[is_changed, :1]).any():
        raise ValueError(
            "A wrapper around the MultiAgentEnv changes its reward, which is the mean of the agents' own. Those "
            f"differ, {shares[is_changed][0].tolist()}, so each agent's share of the new reward cannot be told. Wrap "
            "the PettingZoo env instead, inside the MultiAgentEnv."
        )
    return np.where(is_changed[:, None], given[:, None], otherwise)
