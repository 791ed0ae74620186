"""Playing the envs for any algorithm, without ever acting on something stale."""

import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_stateful._finite import check_finite
from sb3_stateful.envs.batched import innermost, overlap
from sb3_stateful.envs.episodes import only_reset
from sb3_stateful.envs.masks import MaskReader
from sb3_stateful.envs.normalization import KeptFinite
from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.training.timing import Timing


class Record(NamedTuple):
    """Where the envs stand, and so all that the next action depends on."""

    observations: Any
    raw_observations: Any
    """The same before ``VecNormalize``, or ``None`` if there is none."""
    starts: np.ndarray
    """bool ``[n_envs]``, set where the observation is an episode's first."""
    info_masks: np.ndarray | None
    """The masks that came in the infos. Those of any other source are read when the action is chosen."""
    state: Any
    """The policy's, before ``starts`` resets it."""

    @property
    def unnormalized(self) -> Any:
        return self.observations if self.raw_observations is None else self.raw_observations


class Step(NamedTuple):
    """One step of every env. Where an episode ended, ``after`` is the next one's start."""

    before: Record
    after: Record
    rewards: np.ndarray
    raw_rewards: np.ndarray
    """The same before ``VecNormalize``."""
    dones: np.ndarray
    infos: Any
    played: np.ndarray
    """bool ``[n_envs]``, set unless the env ignored its action and only reset."""

    def truncated(self, following: Record) -> tuple[list[int], Any]:
        """The envs whose episodes stop here without having terminated, and a batch of their final observations.

        :param following: The record that the next step starts from. It is not ``after`` if the envs were reset between.
        """
        finals = {}
        for env in np.flatnonzero(self.dones | following.starts).tolist():
            if not self.dones[env]:
                finals[env] = map_parts(operator.itemgetter(env), self.after.observations)
            elif self.infos[env].get("TimeLimit.truncated") and self.infos[env].get("terminal_observation") is not None:
                finals[env] = self.infos[env]["terminal_observation"]
        if not finals:
            return [], None
        batch = map_parts(lambda *rows: np.stack(rows), *finals.values())
        check_finite("final observation", batch, list(finals))
        return list(finals), batch


class Collector:
    """Holds the one :class:`Record` of a model's envs. It is either in step with them or ``None``.

    The record is dropped before the envs move, and set again only once all that they gave has been checked. So
    whatever interrupts that, the envs are reset before the next action.
    """

    def __init__(self) -> None:
        self.record: Record | None = None
        self.env: VecEnv | None = None
        self.timing = Timing()
        self._use_masking = True
        self._layout: MaskLayout | None = None
        self._reader: MaskReader | None = None
        self._reset_infos: Sequence[Any] = ()

    def attach(self, env: VecEnv | None, initial_state: Callable[[int], Any]) -> None:
        """Play ``env`` from now on. The record is kept, so drop it unless that env is in step with it."""
        is_other = env is not None and self.env is not None and not overlap(env, self.env)
        if is_other and self.record is not None and self.record.info_masks is not None:
            self.drop()  # The masks that this env last gave in its infos cannot be read again.
        self.env = env
        self._initial_state = initial_state
        self._reader = None
        if env is not None:
            self._normalize = unwrap_vec_normalize(env)
            self._innermost = innermost(env)
            self.all_played = np.ones(env.num_envs, bool)
            """The ``played`` of every step in which no episode ended."""
            self._note_resets()
        with _LOCK:
            _COLLECTORS.add(self)

    def begin(self, use_masking: bool, layout: MaskLayout | None) -> None:
        """Take the envs over for a run of training. Their masks are looked for afresh."""
        assert self.env is not None
        self._use_masking = use_masking
        self._layout = layout
        self._reader = None
        borrow(self.env, self)

    def drop(self) -> None:
        self.record = None

    def current(self) -> Record:
        """The record to act on. If there is none, or someone else has reset the envs, they are reset first."""
        if self.record is None or self.were_reset() or self._lacks_masks(self.record):
            assert self.env is not None
            self.record = None
            with KeptFinite(self._normalize):
                self.adopt(self.env.reset())
        assert self.record is not None
        return self.record

    def adopt(self, observations: Any) -> None:
        """Act on ``observations`` next. They are those of a reset, unless the envs are where the record has them."""
        if self.record is not None and not self.were_reset():
            self.record = self.record._replace(observations=observations)
            return
        assert self.env is not None
        self.record = None
        n_envs = self.env.num_envs
        observations, raw = self._checked(observations)
        masks = reader.from_infos() if (reader := self.mask_reader()) else None
        self._note_resets()
        self.record = Record(observations, raw, np.ones(n_envs, bool), masks, self._initial_state(n_envs))

    def masks(self, record: Record) -> np.ndarray | None:
        """The masks as they are now, bool ``[n_envs, width]``, or ``None`` if there are none."""
        return reader.read(record.observations, record.info_masks) if (reader := self.mask_reader()) else None

    def keeping_final_masks(self) -> Any:
        """See :meth:`MaskReader.keeping_final_masks`."""
        self.current()
        return (
            reader.keeping_final_masks()
            if self.mask_source() == "method" and (reader := self._reader)
            else nullcontext()
        )

    def mask_source(self) -> str | None:
        return reader.source if (reader := self.mask_reader()) else None

    def step(self, actions: np.ndarray, state: Any) -> Step:
        """Play ``actions``, which the policy chose for :meth:`current` while it moved on to ``state``."""
        before = self.record
        self.record = None
        assert before is not None and self.env is not None
        with KeptFinite(self._normalize):
            began = perf_counter()
            observations, rewards, dones, infos = self.env.step(actions)
            self.timing.env += perf_counter() - began
            self.timing.n_steps += len(dones)
            observations, raw = self._checked(observations)
            raw_rewards = rewards if self._normalize is None else self._normalize.old_reward
            check_finite("reward", raw_rewards)
        masks = self._reader.from_infos(dones, infos) if self._reader else None
        self._note_resets()
        dones = np.asarray(dones, bool)
        played = ~only_reset(dones, infos) if True in dones.tolist() else self.all_played
        self.record = Record(observations, raw, dones.copy(), masks, state)
        return Step(before, self.record, rewards, raw_rewards, dones, infos, played)

    def _checked(self, observations: Any) -> tuple[Any, Any]:
        """Copies, since an env may write its next observations into the same arrays. Then the raw ones, if any."""
        raw = None if self._normalize is None else map_parts(np.array, self._normalize.old_obs)
        observations = observations.copy() if type(observations) is np.ndarray else map_parts(np.array, observations)
        # VecNormalize spreads one env's NaN to all of them, so it is the raw values that name the env.
        check_finite("observation", observations if raw is None else raw)
        return observations, raw

    def mask_reader(self) -> MaskReader | None:
        if self._reader is None and self._use_masking and self.env is not None:
            self._reader = MaskReader(self.env, self._layout)
        return self._reader

    def _lacks_masks(self, record: Record) -> bool:
        """Whether the masks came in infos that were not read, as when masking was off."""
        return record.info_masks is None and (reader := self.mask_reader()) is not None and reader.source == "info"

    def _note_resets(self) -> None:
        self._reset_infos = list(vars(self._innermost).get("reset_infos", ()))

    def were_reset(self) -> bool:
        """SB3's VecEnvs replace an env's entry in ``reset_infos`` whenever they reset it."""
        now = () if self.env is None else vars(self._innermost).get("reset_infos", ())
        return not all(map(operator.is_, now, self._reset_infos))


_COLLECTORS: weakref.WeakSet[Collector] = weakref.WeakSet()
_LOCK = threading.Lock()


def borrow(env: VecEnv, borrower: Collector | None = None) -> None:
    """Announce that ``env`` is about to be played. Every other model that learns from it will then reset it first."""
    with _LOCK:
        others = [collector for collector in _COLLECTORS if collector is not borrower]
    for collector in others:
        if collector.env is not None and overlap(collector.env, env):
            collector.drop()


def map_parts(function: Callable[..., Any], *batches: Any) -> Any:
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)
