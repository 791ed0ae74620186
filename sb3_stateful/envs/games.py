"""The two ways in which an env presents a game: as a :class:`MultiAgentEnv`, or as a plain env with one agent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import is_vectorized_observation
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_stateful._finite import check_finite
from sb3_stateful.envs.batched import envs_have
from sb3_stateful.envs.team import Team, TeamObservation, write_flat
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout

SOLO_AGENT = "agent"
Infos = Sequence[dict[str, Any]]


class Outcome(NamedTuple):
    """What a step meant for each agent, ``[n_envs, N]``."""

    rewards: np.ndarray
    truncated: np.ndarray
    terminated: np.ndarray
    """It may be unset for an agent whose env ends with it."""


class JointGame:
    """Observations and actions are joint ones already."""

    def __init__(self, team: Team) -> None:
        self.team = team

    def observe(self, observations: Any, masks: np.ndarray | None) -> TeamObservation:
        return self.team.unpack(np.asarray(observations, np.float32))

    def observe_final(self, info: dict[str, Any], normalize: VecNormalize | None) -> TeamObservation:
        """An episode's final observation, as it was before normalisation."""
        row = info["terminal_observation"]
        raw: Any = row if normalize is None else normalize.unnormalize_obs(row)
        return self.team.unpack(row)._replace(features=raw[: self.team.n_features])

    def outcome(self, rewards: np.ndarray, infos: Infos) -> Outcome:
        nothing = np.zeros(self.team.n_agents, bool)  # A step that only resets has none of these.
        keys = "rewards", "truncations", "terminations"
        return Outcome(*(np.array([info.get(key, nothing) for info in infos]) for key in keys))

    def env_actions(self, joint_actions: np.ndarray) -> np.ndarray:
        return joint_actions

    def parse(self, observation: Any, action_masks: Any) -> tuple[TeamObservation, bool]:
        """Check what a user gave to ``predict``. Return it as a batch, and whether it was one."""
        if isinstance(observation, dict):
            raise ValueError("predict takes a MultiAgentEnv's observation. Give PettingZoo's dicts to predict_agents.")
        if action_masks is not None:
            raise ValueError("A MultiAgentEnv's observation already holds the masks. Leave out action_masks.")
        rows = np.asarray(observation, np.float32)
        if rows.ndim not in (1, 2) or rows.shape[-1] != self.team.row_width:
            raise ValueError(
                f"The observation must have shape ({self.team.row_width},) or (n_envs, {self.team.row_width}), but got "
                f"{rows.shape}. Wrap the game in a MultiAgentEnv with the options that training used."
            )
        check_finite("observation", np.atleast_2d(rows))
        return self.observe(np.atleast_2d(rows), None), rows.ndim == 2


class SoloGame:
    """A plain Gymnasium env. Its methods are those of :class:`JointGame`."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.team = Team({SOLO_AGENT: (observation_space, action_space)})
        (self._agent,) = self.team.members

    def observe(self, observations: Any, masks: np.ndarray | None) -> TeamObservation:
        n_envs = _batch_size(observations)
        features = np.empty((n_envs, self.team.n_features), np.float32)
        write_flat(features, self._agent.observation_space, observations, "The observation")
        masks = np.ones((n_envs, self.team.mask_width), bool) if masks is None else masks
        return TeamObservation(features, np.ones((n_envs, 1), bool), masks)

    def observe_final(self, info: dict[str, Any], normalize: VecNormalize | None) -> TeamObservation:
        observation = info["terminal_observation"]
        raw = observation if normalize is None else normalize.unnormalize_obs(observation)
        row = self.team.pack({SOLO_AGENT: raw}, {SOLO_AGENT: info}, acting=())
        return self.team.unpack(row)._replace(acting=np.ones(1, bool))

    def outcome(self, rewards: np.ndarray, infos: Infos) -> Outcome:
        return Outcome(rewards[:, None], *np.zeros((2, len(rewards), 1), bool))

    def env_actions(self, joint_actions: np.ndarray) -> np.ndarray:
        return np.array([self._agent.actions.for_env(action) for action in joint_actions])

    def parse(self, observation: Any, action_masks: Any) -> tuple[TeamObservation, bool]:
        is_dict = isinstance(observation, dict)
        observation = {key: np.asarray(x) for key, x in observation.items()} if is_dict else np.asarray(observation)
        observation = _in_channel_order(observation, self._agent.observation_space)
        is_batch = is_vectorized_observation(observation, self._agent.observation_space)
        if not is_batch:
            observation = {key: x[None] for key, x in observation.items()} if is_dict else observation[None]
        check_finite("observation", observation)
        if action_masks is not None or (is_dict and MASK_KEY in observation and self.team.mask_width):
            layout = MaskLayout(self._agent.actions.space)
            given = layout.newest(observation[MASK_KEY]) if action_masks is None else action_masks
            action_masks = layout.validate(given, _batch_size(observation))
        return self.observe(observation, action_masks), is_batch


def _in_channel_order(observation: Any, space: spaces.Space) -> Any:
    """As in SB3, an image may have its channels first or last, whichever its space has."""
    if isinstance(space, spaces.Dict) and isinstance(observation, dict):
        return observation | {
            key: _in_channel_order(observation[key], space[key]) for key in space if key in observation
        }
    if not is_image_space(space) or np.ndim(observation) < 3:
        return observation
    orders = observation, np.moveaxis(observation, -1, -3), np.moveaxis(observation, -3, -1)
    return next((each for each in orders if each.shape[-3:] == space.shape), observation)


def _batch_size(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


Game = JointGame | SoloGame


def describe(game: Game) -> dict[str, Any]:
    """The game as data for a saved file, which must not depend on the names of classes here."""
    team, is_joint = game.team, isinstance(game, JointGame)
    return {"spaces": team.spaces, "state_space": team.state_space, "joint": is_joint, "turns": team.takes_turns}


def rebuild(description: dict[str, Any]) -> Game:
    if description["joint"]:
        return JointGame(Team(description["spaces"], description["state_space"], description.get("turns", False)))
    return SoloGame(*description["spaces"][SOLO_AGENT])


def game_of(env: VecEnv) -> Game:
    if not envs_have(env, "team_layout"):
        return SoloGame(env.observation_space, env.action_space)
    team, *others = env.get_attr("team_layout")
    if any(other != team for other in others):
        raise ValueError("The VecEnv's envs have different agents or spaces. Make them copies of one game.")
    low, high = team.bounds()
    action_space = env.action_space
    if env.observation_space.shape != (team.row_width,) or action_space != spaces.Box(low, high):
        raise ValueError(
            f"A wrapper has changed the MultiAgentEnv's spaces to {env.observation_space} and {action_space}, so the "
            "agents' parts cannot be told apart. Wrap the PettingZoo env instead, inside the MultiAgentEnv."
        )
    return JointGame(team)
