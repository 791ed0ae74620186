"""Finding the masks of a vectorised env."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key


class MaskReader:
    """Reads masks from the first of these that the env has: the observation, ``action_masks()``, the info.

    :param env: An env that has been reset, since only then does it show whether its info holds a mask.
    """

    def __init__(self, env: VecEnv) -> None:
        self._env = env
        self._innermost = env.unwrapped  # wrappers have reset_infos too, but never fill them
        self.source = self._find_source()
        self._maskable = not isinstance(env.action_space, spaces.Box)
        if self.source is not None and not self._maskable:
            warnings.warn(
                f"The env gives an action mask in its {self.source}, but Box actions cannot be masked, so it "
                "is not applied. Pass use_masking=False to accept that.",
                stacklevel=2,
            )
            self.source = None
        if self.source is not None:
            self._layout = MaskLayout(env.action_space)

    def _find_source(self) -> str | None:
        if has_mask_key(self._env.observation_space):
            normalize = unwrap_vec_normalize(self._env)
            if normalize is not None and normalize.norm_obs and MASK_KEY in (normalize.norm_obs_keys or ()):
                others = [key for key in normalize.norm_obs_keys or () if key != MASK_KEY]
                raise ValueError(
                    f"VecNormalize is normalising obs[{MASK_KEY!r}], which corrupts the mask. "
                    f"Leave it out: VecNormalize(env, norm_obs_keys={others})."
                )
            return "observation"
        if self._env.has_attr("action_masks"):
            return "method"
        return "info" if any(MASK_KEY in info for info in self._innermost.reset_infos) else None

    def read(
        self, obs: Any, dones: np.ndarray | None = None, infos: Sequence[dict[str, Any]] | None = None
    ) -> np.ndarray | None:
        """The masks for acting on ``obs``, bool ``[n_envs, width]``, or ``None`` if the env has none.

        :param dones: From the step that gave ``obs``. Leave it and ``infos`` out after a reset.
        """
        if self.source == "observation":
            masks = obs[MASK_KEY]
        elif self.source == "method":
            masks = self._env.env_method("action_masks")
        elif self.source == "info" or (infos is not None and self._maskable and MASK_KEY in infos[0]):
            masks = [self._from_info(env, dones, infos) for env in range(self._env.num_envs)]
        else:
            return None
        return self._layout.validate(masks, self._env.num_envs)

    def _from_info(self, env: int, dones: np.ndarray | None, infos: Sequence[dict[str, Any]] | None) -> Any:
        # After an automatic reset, the step's info still belongs to the episode that ended.
        if infos is None or dones is None or dones[env] or self.source is None:
            call, info = "reset", self._innermost.reset_infos[env]
        else:
            call, info = "step", infos[env]
        if MASK_KEY not in info or self.source is None:
            raise ValueError(
                f"env {env} gives info[{MASK_KEY!r}] only some of the time: it was missing after {call}(). "
                "Give it after every reset and step, or pass use_masking=False."
            )
        return info[MASK_KEY]
