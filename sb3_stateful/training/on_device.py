"""Playing a vector env that gives tensors, without a look at any value."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple, cast

import torch
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sb3_stateful._finite import check_finite
from sb3_stateful._transfer import to_device, to_host
from sb3_stateful.envs.batched import innermost, layers
from sb3_stateful.envs.gymnasium_vector import FINAL_KEYS, GymnasiumVecEnv
from sb3_stateful.envs.nested import VecUnnested
from sb3_stateful.envs.spaces import by_path
from sb3_stateful.masking.layout import MASK_KEY
from sb3_stateful.masking.parts import is_composite
from sb3_stateful.training.collector import Collector, Record, Step, map_parts


class Shown(Tensor):
    """A tensor for callbacks. SB3's own give it to NumPy's functions, which then read it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return function(*tree_map_only(Tensor, lambda each: each.numpy(force=True), args), **kwargs)


class _Unread(NamedTuple):
    """What the host has yet to learn of a step."""

    floats: list[dict[Any, Tensor]]
    """The parts of its observations that could hold NaN, by key."""
    masks: Tensor | None
    outcome: Tensor
    """``[3, n_envs]``: the rewards, and whether it terminated and was truncated."""
    statistics: dict[str, Any]
    """The env's own, of the episodes that it ended."""


class OnDevice:
    """Stands in for the collector, whose record is ``None`` from a step until :meth:`hand_over`.

    It gives what the collector would through :class:`GymnasiumVecEnv`, with a ``where`` in the place of each ``if``.

    :param on_episodes: Is given the infos of the episodes that have ended, at each hand-over.
    """

    led_to: Any
    """The observations after the last step. Where it ended an episode, they are the final ones."""
    timed_out: Tensor
    """bool ``[n_envs]``, set where it ended one that had not terminated."""

    @staticmethod
    def serves(collector: Collector, policy: Any) -> bool:
        """The host takes part in each step if it resets the envs, or reads masks env by env or with a structure."""
        assert collector.env is not None
        *wrappers, env = layers(collector.env)
        if not isinstance(env, GymnasiumVecEnv) or {*map(type, wrappers)} - {VecUnnested, VecTransposeImage}:
            return False
        record = collector.current()  # Only a reset shows whether the env gives tensors.
        asks_each = env.layer_with("action_masks") is None and env.has_attr("action_masks")
        if env.device != policy.device or env.mode is AutoresetMode.DISABLED or asks_each:
            return False
        if (masks := collector.masks(record)) is None:
            return True
        return not is_composite(policy.action_space) and masks.shape[1] == policy.actions.layout.n_choices

    def __init__(self, collector: Collector, policy: Any, on_episodes: Callable[[list[dict[str, Any]]], None]) -> None:
        self.env = cast(VecEnv, collector.env)
        self._adapter = cast(GymnasiumVecEnv, innermost(self.env))
        self._collector = collector
        self._layout = policy.actions.layout
        self._device = policy.device
        self._on_episodes = on_episodes
        self._unread: list[_Unread] = []
        self._agreed: Record | None = None
        """The collector's record, when the two last stood at the same place."""

    @property
    def n_unread(self) -> int:
        return len(self._unread)

    def current(self) -> Record:
        if not self._unread and (record := self._collector.current()) is not self._agreed:
            self._agreed = record
            self._source = self._collector.mask_source()
            arrays = record.observations, record.starts, record.info_masks, self._adapter.resets_next.copy()
            observations, starts, masks, self._idle = to_device(arrays, self._device)
            self._record = Record(observations, None, starts, masks, record.state)
        return self._record

    def masks(self, record: Record) -> Tensor | None:
        self._given_masks: Any = record.info_masks
        if self._source == "observation":
            self._given_masks = record.observations[MASK_KEY].flatten(1)
        elif self._source == "method":
            self._given_masks = self._asked_masks().masked_fill(self._idle[:, None], 1)
        return None if self._given_masks is None else self._given_masks.bool()

    def _asked_masks(self) -> Tensor:
        layer: Any = self._adapter.layer_with("action_masks")
        return torch.as_tensor(layer.action_masks()).to(self._device, non_blocking=True)

    def step(self, actions: Any, state: Any) -> Step:
        before = self._record
        played = ~self._idle
        self._collector.drop()
        timing = self._collector.timing
        began = perf_counter()
        self._raw, rewards, terminated, truncated, self._info = self._adapter.vector_env.step(actions)
        timing.env += perf_counter() - began
        timing.n_steps += len(played)
        self.timed_out = truncated.logical_and(terminated.logical_not())
        self._move_on(terminated.logical_or(truncated), state)

        floats = [_floats_in(each) for each in (self._record.observations, self.led_to)]
        outcome = torch.stack([rewards.float(), terminated.float(), truncated.float()])
        statistics = tree_map_only(Tensor, Tensor.clone, dict(self._final_info.get("episode", {})))
        self._unread.append(_Unread(floats, self._given_masks, outcome, statistics))
        self._adapter.before_use = self.hand_over
        shown: Any = outcome[0].clone().as_subclass(Shown)
        return Step(before, self._record, shown, shown, self._record.starts, self._info, played)  # type: ignore[arg-type]

    @property
    def _final_info(self) -> Mapping[str, Any]:
        return final if isinstance(final := self._info.get("final_info"), Mapping) else self._info

    def _move_on(self, ended: Tensor, state: Any) -> None:
        """Every tensor that is kept is a copy, since an env may write its next results into the same ones."""
        last = self._record
        new = self._as_wrappers_show(self._raw)
        waits = ended if self._adapter.mode is AutoresetMode.NEXT_STEP else torch.zeros_like(ended)
        final = new
        if self._adapter.mode is AutoresetMode.SAME_STEP:
            given = [self._as_wrappers_show(self._info[key]) for key in FINAL_KEYS if key in self._info]
            final = given[0] if given else last.observations
        self.led_to = where(ended, final, new)
        masks = where(waits, last.info_masks, self._info[MASK_KEY]) if self._source == "info" else None
        self._record = Record(where(waits, last.observations, new), None, ended | self._idle, masks, state)
        self._idle = waits

    def _as_wrappers_show(self, observations: Any) -> Any:
        for wrapper in reversed(list(layers(self.env))):
            if isinstance(wrapper, VecUnnested):
                observations = by_path(observations, wrapper.observation_space)
            elif isinstance(wrapper, VecTransposeImage) and not wrapper.skip:
                observations = _channels_first(observations, wrapper)
        return observations

    def masks_led_to(self) -> tuple[Tensor, Tensor] | None:
        """Those of :attr:`led_to`, and whether the final ones are known. One that allows nothing allows everything."""
        if self._source is None:
            return None
        is_known = self._adapter.mode is AutoresetMode.NEXT_STEP or self._source == "observation"
        if self._source == "observation":
            masks = self.led_to[MASK_KEY].flatten(1)
        else:
            masks = self._asked_masks() if self._source == "method" else self._info[MASK_KEY]
        if not is_known and self._final_info is not self._info and MASK_KEY in self._final_info:
            is_known = True
            masks = where(self.timed_out, self._final_info[MASK_KEY], masks)
        return masks.bool() | ~self.allow_an_action(masks.bool())[:, None], ~self.timed_out | is_known

    def allow_an_action(self, masks: Tensor) -> Tensor:
        return torch.stack([axis.any(-1) for axis in masks.split(self._layout.sizes, -1)]).all(0)

    def hand_over(self) -> None:
        """Check the steps since the last hand-over, and give the collector its record, with one wait for the device."""
        steps = self._unread
        self.abandon()
        if not steps:
            return
        record = self._record
        outcomes = torch.stack([step.outcome for step in steps])
        masks = None if record.info_masks is None else record.info_masks.bool()  # type: ignore[attr-defined]
        wanted = self._are_sound(steps, outcomes), outcomes, [step.statistics for step in steps], self._raw
        are_sound, *ended, observations, starts, masks = to_host((*wanted, record.observations, record.starts, masks))
        if not are_sound:
            self._name_the_fault(steps)
        episodes = self._adapter.catch_up(*ended, masks)  # type: ignore[call-arg]
        self._collector.record = self._agreed = Record(observations, None, starts, masks, record.state)
        self._on_episodes(episodes)

    def abandon(self) -> None:
        """Forget the unread steps. The collector then has no record, and so resets the envs."""
        self._unread = []
        self._adapter.before_use = None

    def _are_sound(self, steps: list[_Unread], outcomes: Tensor) -> Tensor:
        by_part = zip(*(tree_leaves(step.floats) for step in steps), strict=True)
        checks = [outcomes.isfinite().all(), *(torch.stack(part).isfinite().all() for part in by_part)]
        if self._source is not None:
            masks = torch.stack([step.masks for step in steps])  # type: ignore[misc]
            checks += [(masks.bool() == masks).all(), self.allow_an_action(masks.bool()).all()]
        return torch.stack(checks).all()

    def _name_the_fault(self, steps: list[_Unread]) -> None:
        for floats, masks, outcome, _ in to_host(steps):
            if masks is not None:
                self._layout.validate(masks, len(masks))
            for what, parts in zip(("observation", "final observation"), floats, strict=True):
                check_finite(what, parts.get("", parts))
            check_finite("reward", outcome[0])


def where(flags: Tensor, chosen: Any, other: Any) -> Any:
    """Each env's row of ``chosen`` if its flag is set, or else of ``other``. Both may be dicts."""
    return map_parts(lambda b, a: torch.where(flags.view(-1, *[1] * (b.ndim - 1)), a, b), other, chosen)


def _floats_in(observations: Any) -> dict[Any, Tensor]:
    parts = observations if isinstance(observations, dict) else {"": observations}
    return {key: parts[key] for key in sorted(parts) if parts[key].is_floating_point()}


def _channels_first(observations: Any, wrapper: VecTransposeImage) -> Any:
    is_dict = isinstance(observations, dict)
    images = {key: observations[key] for key in wrapper.image_space_keys} if is_dict else observations
    turned = tree_map(lambda image: image.movedim(3, 1).contiguous(), images)
    return observations | turned if is_dict else turned
