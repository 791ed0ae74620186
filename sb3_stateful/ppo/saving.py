"""Saving :class:`StatefulPPO`, and loading its files and sb3-contrib's."""

import pathlib
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv

from sb3_stateful._saving import PathOrFile, atomic_write, check_model_archive, with_local_execution
from sb3_stateful.policies.actor_critic import PolicyState
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.ppo.ranks import Ranks
from sb3_stateful.ppo.sb3_contrib_policies import translate_parameters


class Saving(RecurrentPPO):
    """The part of :class:`StatefulPPO` that writes and reads files."""

    policy: RecurrentPolicy
    _ranks: Ranks
    _last_state: PolicyState
    _saved_state: list[list[np.ndarray]] | None = None
    """``_last_state`` as the file holds it: NumPy arrays load on any machine, and pickled tensors do not."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_ranks", "_last_state", "_mask_reader", "_warned_layers"]

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does, with the state of the episodes in progress. A failed save leaves the old file whole.

        In a distributed run, only rank 0 writes.
        """
        if self._ranks.rank == 0:
            self._saved_state = [[part.numpy(force=True) for part in state] for state in self._last_state]
            with atomic_write(path, "zip") as file:
                super().save(file, exclude, include)

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model that this class or ``sb3_contrib.RecurrentPPO`` saved, with SB3's arguments.

        :param force_reset: With ``False``, the episodes that were in progress go on, memory included.
        """
        check_model_archive(path, cls.__name__, "gae_lambda")
        # Older releases of sb3-contrib pickled these tensors, which would need the device that they were on.
        custom_objects = {"_last_lstm_states": None} | (custom_objects or {})
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        if not force_reset and model._last_obs is not None and model._saved_state is None:
            warnings.warn(
                "RecurrentPPO does not save the memory of the episodes in progress, so they go on without it. "
                "Leave force_reset=True to start new ones.",
                stacklevel=2,
            )
        return model

    def set_parameters(
        self,
        load_path_or_dict: str | pathlib.Path | dict[str, Any],
        exact_match: bool = True,
        device: torch.device | str = "auto",
    ) -> None:
        """Load weights and the optimiser's state as SB3 does, from this class or ``sb3_contrib.RecurrentPPO``."""
        if isinstance(load_path_or_dict, dict):
            parameters = load_path_or_dict
        else:
            check_model_archive(load_path_or_dict, type(self).__name__, "gae_lambda")
            parameters = load_from_zip_file(load_path_or_dict, load_data=False, device=device)[1]
        parameters = dict(translate_parameters(parameters, self.policy))
        if "policy.optimizer" in parameters:
            parameters["policy.optimizer"] = with_local_execution(parameters["policy.optimizer"], self.policy.optimizer)
        super().set_parameters(parameters, exact_match, device)
