"""Finding the masks of a vectorised env, on any of its layers."""

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, unwrap_vec_normalize

from sb3_stateful.envs.batched import envs_have, inner_envs, innermost, layers
from sb3_stateful.envs.gymnasium_vector import GymnasiumVecEnv
from sb3_stateful.envs.local import asking_for_final_masks, patched
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.envs.workers import WorkerVecEnv
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key, is_mask_key
from sb3_stateful.masking.parts import sizes_of

_METHOD = "action_masks"
_NEAR_MISSES = ("action_mask", "action_masks", "get_action_mask", "get_action_masks", "valid_action_mask")

Infos = Sequence[dict[str, Any]]


class MaskReader:
    """Reads masks from the first of these that the env has: the observation, ``action_masks()``, the info.

    :param env: An env that has been reset, since only then does it show whether its info holds a mask.
    :param layout: The policy's, which knows the parts that depend on others.
    """

    def __init__(self, env: VecEnv, layout: MaskLayout | None = None) -> None:
        self._env = env
        self._method = _find_method(env)
        self._is_maskable = bool(sizes_of(env.action_space))
        self.is_joint: bool | None = None
        """Whether the rows hold a joint table, once the first mask has shown that."""
        self.source = self._find_source()
        if self.source is None:
            self._refuse_near_miss()
        elif self._is_maskable:
            self._layout = layout or MaskLayout(env.action_space)
            if self.source == "observation":
                self._refuse_stacked_parts()
        else:
            raise ValueError(
                f"The env gives an action mask in its {self.source}, but Box actions cannot be masked. To go on "
                "without it, pass use_masking=False."
            )

    def read(self, observations: Any, info_masks: np.ndarray | None) -> np.ndarray | None:
        """The masks for the action that is chosen now, bool ``[n_envs, width]``, or ``None`` if the env has none.

        :param info_masks: What :meth:`from_infos` gave for the step or reset that gave ``observations``.
        """
        if self.source == "observation":
            masks = observations.get(MASK_KEY)
            if masks is not None and masks.ndim == 2 and not self._stacks_frames:
                return self._checked(masks)
            return self._checked(self._layout.observed(observations), may_be_rows=True)
        if self.source == "method" and self._method is not None:
            return self._checked(self._method())
        return info_masks if self.source == "info" else None

    def from_infos(self, dones: np.ndarray | None = None, infos: Infos | None = None) -> np.ndarray | None:
        """The masks in the infos of the last step, or with no arguments in those of a reset. They do not last."""
        if self.source is None and self._is_maskable and infos is not None and MASK_KEY in infos[0]:
            raise _only_some_of_the_time(0, "reset")
        if self.source != "info":
            return None
        masks = []
        for env in range(self._env.num_envs):
            # After an automatic reset, the step's info still belongs to the episode that ended.
            if infos is None or dones is None or dones[env]:
                call = "reset"
                info = self._reset_info(env)
            else:
                call = "step"
                info = infos[env]
            if MASK_KEY not in info:
                raise _only_some_of_the_time(env, call)
            masks.append(info[MASK_KEY])
        return self._checked(masks)

    def _checked(self, masks: Any, may_be_rows: bool = False) -> np.ndarray:
        rows = self._layout.validate(masks, self._env.num_envs, joint=self.is_joint, may_be_rows=may_be_rows)
        self.is_joint = rows.shape[1] > self._layout.width
        return rows

    def final(self, info: dict[str, Any]) -> np.ndarray | None:
        """The mask of an episode's final observation, ``[1, width]``, if that is known."""
        if self.source == "observation":
            final = info["terminal_observation"].items()
            mask = self._layout.observed({key: np.asarray(part)[None] for key, part in final if is_mask_key(key)})[0]
        else:
            mask = info.get(MASK_KEY)
        if mask is None:
            return None
        masks = self._layout.validate([mask], 1, "an env", may_be_empty=True, may_be_rows=self.source == "observation")
        return masks | (not self._layout.allows_an_action(masks))  # An env need not say what an ended episode allows.

    def keeping_final_masks(self) -> contextlib.AbstractContextManager[None]:
        """Inside ``with``, an env that a time limit ends is asked for its mask before its VecEnv resets it.

        That is only possible if the masks are the envs' own, and the VecEnv is one of ours or a ``DummyVecEnv``.
        """
        if _layer_with(self._env, _METHOD) is not None:
            return contextlib.nullcontext()
        if isinstance(bare := innermost(self._env), GymnasiumVecEnv | WorkerVecEnv):
            return patched(bare, "keeps_final_masks", True)
        return asking_for_final_masks(inner_envs(self._env))

    def _find_source(self) -> str | None:
        if has_mask_key(self._env.observation_space):
            _refuse_normalized_mask(self._env)
            self._stacks_frames = any(isinstance(layer, VecFrameStack) for layer in layers(self._env))
            return "observation"
        if self._method is not None:
            return "method"
        return "info" if any(MASK_KEY in self._reset_info(env) for env in range(self._env.num_envs)) else None

    def _refuse_stacked_parts(self) -> None:
        """The frames of a part's mask could not be told from the rows of a table."""
        masks = {key: part for key, part in parts_of(self._env.observation_space).items() if is_mask_key(key)}
        is_flat = MASK_KEY in masks and math.prod(masks[MASK_KEY].shape or ()) % self._layout.n_choices == 0
        if is_flat and self._layout.is_plain:
            return
        if self._stacks_frames or any(self._env.env_is_wrapped(FrameStackObservation)):
            raise ValueError(
                f"Frames are stacked, and so is obs[{MASK_KEY!r}], which must then be one flat mask of width "
                f"{self._layout.n_choices}. Give parts and tables through {_METHOD}() or info[{MASK_KEY!r}]."
            )

    def _reset_info(self, env: int) -> dict[str, Any]:
        """Every layer has ``reset_infos``. SB3's wrappers leave theirs empty, but a user's may put a mask there."""
        by_layer = [infos[env] for layer in layers(self._env) if (infos := vars(layer).get("reset_infos"))] or [{}]
        return next((info for info in by_layer if MASK_KEY in info), by_layer[-1])

    def _refuse_near_miss(self) -> None:
        if not self._is_maskable:
            return
        env = self._env
        found = []
        for name in _NEAR_MISSES:
            if name != _METHOD and (_layer_with(env, name) is not None or envs_have(env, name)):
                found.append(f"{name}()")
            if any(
                name == str(key).partition("/")[0] for layer in layers(env) for key in parts_of(layer.observation_space)
            ):
                found.append(f"obs[{name!r}]" + " inside a wrapper that drops it" * (name == MASK_KEY))
            if name in self._reset_info(0):
                found.append(f"info[{name!r}]")
        if found:
            raise ValueError(
                f"The env has {found[0]}, which is not read, so its actions would not be masked. Give the mask as "
                f"{_METHOD}(), obs[{MASK_KEY!r}] or info[{MASK_KEY!r}], or pass use_masking=False."
            )


def _find_method(env: VecEnv) -> Callable[[], Any] | None:
    """The outermost ``action_masks()``, since a wrapper may change what the envs inside allow."""
    if (layer := _layer_with(env, _METHOD)) is not None:
        return getattr(layer, _METHOD)
    if envs_have(env, _METHOD):
        return partial(env.env_method, _METHOD)
    if any(has_it := [part.has_wrapper_attr(_METHOD) for part in inner_envs(env)]):
        raise ValueError(
            f"env {has_it.index(True)} has {_METHOD}(), but env {has_it.index(False)} does not. Give every env one, "
            "or pass use_masking=False."
        )
    return None


def _layer_with(env: VecEnv, name: str) -> VecEnv | None:
    """A wrapper hands unknown names on to the env inside, so only what each layer itself defines is looked at."""
    return next((layer for layer in layers(env) if inspect.getattr_static(layer, name, None) is not None), None)


def _refuse_normalized_mask(env: VecEnv) -> None:
    normalize = unwrap_vec_normalize(env)
    if normalize is not None and normalize.norm_obs and any(map(is_mask_key, keys := normalize.norm_obs_keys or ())):
        raise ValueError(
            f"VecNormalize is normalising obs[{MASK_KEY!r}], which corrupts the mask. "
            f"Leave it out: VecNormalize(env, norm_obs_keys={[key for key in keys if not is_mask_key(key)]})."
        )


def _only_some_of_the_time(env: int, call: str) -> ValueError:
    return ValueError(
        f"env {env} gives info[{MASK_KEY!r}] only some of the time: it was missing after {call}(). "
        "Give it after every reset and step, or pass use_masking=False."
    )
