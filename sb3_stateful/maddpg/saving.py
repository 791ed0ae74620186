"""Saving and loading a team and its replay buffer."""

import copy
import io
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv

from sb3_stateful._saving import PathOrFile, atomic_write, check_model_archive
from sb3_stateful.maddpg.collector import TeamCollector
from sb3_stateful.maddpg.normalize import Normalizer, normalizer_of
from sb3_stateful.maddpg.replay import TeamReplayBuffer


class TeamSaving(TeamCollector):
    """The part of :class:`MADDPG` that writes and reads files."""

    _n_critics: ClassVar[int] = 1
    # A saved file holds these as plain data, so that it depends on no private name, and on no device.
    _game_description: dict[str, Any] | None = None
    _saved_normalizer: tuple[np.ndarray, ...] | None = None
    _saved_state: Sequence[np.ndarray] | None = None
    _saved_n_critics: int | None = None
    _saved_replay: bytes | None = None

    @property
    def normalizer(self) -> Normalizer | None:
        """What ``VecNormalize`` did to the features in training, if anything. It outlasts that env."""
        if self._saved_normalizer is not None:
            return Normalizer(*self._saved_normalizer)
        return normalizer_of(self._vec_normalize_env, self._game.team)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. The env must have the agents that the model has."""
        trained_under = tuple(self.normalizer or ()) or None
        super().set_env(env, force_reset)
        self._saved_normalizer = trained_under

    def _restore_experience(self) -> None:
        """Make the replay buffer, and take it and the state of the episodes from the file, if they were in it."""
        if self._saved_replay is None:
            self.replay_buffer = TeamReplayBuffer(self.buffer_size, self._game.team, self.n_envs)
        else:
            self.load_replay_buffer(io.BytesIO(self._saved_replay), truncate_last_traj=False)
        if self._saved_state is not None:
            self._last_state = tuple(torch.tensor(part, device=self.device) for part in self._saved_state)
        self._saved_replay = self._saved_state = None

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_actors", "_critics", "_last_state", "_last_seen", "_mask_reader", "_continuous"]
        rebuilt += ["_last_batch", "_warned_layers"]
        return [*super()._excluded_save_params(), *rebuilt]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.actor_optimizer", "policy.critic_optimizer"], []

    def save(self, path: PathOrFile, exclude: Any = None, include: Any = None) -> None:
        """Save as SB3 does, with the state of the episodes in progress. A failed save leaves the old file whole."""
        include, plain = set(include or ()), copy.copy(self)
        plain._saved_state = [part.numpy(force=True) for part in self._last_state]
        plain._saved_normalizer, plain._saved_n_critics = tuple(self.normalizer or ()) or None, self._n_critics
        if "replay_buffer" in include:
            self.replay_buffer.save(replay := io.BytesIO())
            plain._saved_replay = replay.getvalue()
        with atomic_write(path, "zip") as file:
            TeamCollector.save(plain, file, exclude, include - {"replay_buffer"})

    @classmethod
    def load(cls, path: PathOrFile, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Load a saved model, with SB3's arguments.

        With ``force_reset=False`` its episodes go on, unless a callback saved it: the envs were then a step ahead.
        """
        check_model_archive(path, cls.__name__, "logit_penalty")
        return super().load(path, *args, **kwargs)

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Load weights and the optimisers' state, with SB3's arguments."""
        if not isinstance(load_path_or_dict, dict):
            check_model_archive(load_path_or_dict, type(self).__name__, "logit_penalty")
        super().set_parameters(load_path_or_dict, *args, **kwargs)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer as a NumPy archive. A failed save leaves the old file whole."""
        self.replay_buffer.save(path)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Replace the replay buffer with a saved one, of the same game and number of envs.

        :param truncate_last_traj: Whether the episodes that were in progress end there. Pass ``False`` only if
            the envs are still in them.
        """
        self.replay_buffer = TeamReplayBuffer.load(path, self._game.team, self.n_envs)
        if truncate_last_traj:
            self.replay_buffer.end_episodes()
