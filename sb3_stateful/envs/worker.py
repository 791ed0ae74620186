"""What runs in a worker process, and the memory that it shares with the training process."""

import contextlib
import math
import pickle
import signal
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_stateful.envs.local import asking_for_final_masks, quickened
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.masking.parts import is_composite, sizes_of

_ALIGNMENT = 64


class Board:
    """The arrays of one step, with a row for each env. Observations are by key, which is ``None`` outside a Dict."""

    def __init__(self, memory: SharedMemory, n_envs: int, *both_spaces: spaces.Space) -> None:
        self._memory = memory  # The arrays would not keep it open.
        arrays = []
        offset = 0
        for shape, dtype, n_bytes in self._layout(n_envs, *both_spaces):
            arrays.append(np.ndarray(shape, dtype, memory.buf, offset))
            offset += n_bytes
        self.rewards, self.dones, self.masks, *parts = arrays
        keys = list(parts_of(both_spaces[0]))
        self.observations = dict(zip(keys, parts[::2], strict=True))
        self.final_observations = dict(zip(keys, parts[1::2], strict=True))

    @staticmethod
    def _layout(n_envs: int, observations: spaces.Space, actions: spaces.Space) -> list[tuple[Any, Any, int]]:
        n_choices = sum(sizes_of(actions))
        rows: list[Any] = [((), np.float32), ((), bool), ((n_choices,), bool)]
        rows += [(part.shape, part.dtype) for part in parts_of(observations).values() for _ in range(2)]
        sizes = (n_envs * math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in rows)
        return [((n_envs, *row[0]), row[1], size + -size % _ALIGNMENT) for row, size in zip(rows, sizes, strict=True)]

    @classmethod
    def n_bytes(cls, n_envs: int, *both_spaces: spaces.Space) -> int:
        return sum(n_bytes for *_, n_bytes in cls._layout(n_envs, *both_spaces))

    @staticmethod
    def copy_of(observations: dict[Any, np.ndarray], rows: Any = slice(None)) -> Any:
        copies = {key: part[rows].copy() for key, part in observations.items()}
        return copies.get(None, copies)

    @staticmethod
    def write(observations: dict[Any, np.ndarray], rows: Any, given: Any) -> None:
        for key, part in observations.items():
            part[rows] = given if key is None else given[key]


class Failure(NamedTuple):
    summary: str
    traceback: str
    pickled: bytes | None
    is_fatal: bool

    @classmethod
    def of(cls, error: BaseException, is_fatal: bool) -> "Failure":
        pickled = None
        with contextlib.suppress(Exception):  # An exception need not survive a pickle.
            pickle.loads(attempt := cloudpickle.dumps(error))
            pickled = attempt
        summary = f"{type(error).__name__}: {error}"
        return cls(summary, "in the worker:\n" + "".join(traceback.format_exception(error)), pickled, is_fatal)

    def error(self) -> BaseException:
        return RuntimeError(self.summary) if self.pickled is None else pickle.loads(self.pickled)


class _Worker:
    """Each public method is a command."""

    def __init__(self, closing: contextlib.ExitStack) -> None:
        self._closing = closing

    def make(self, recipe: bytes, registry: dict[str, bytes]) -> tuple[Any, Any]:
        """Making an env imports its module, which may register ids again. The program's own meaning of each holds."""
        warnings.filterwarnings("ignore", ".*Overriding environment")
        specs = {}
        for name, pickled in registry.items():
            with contextlib.suppress(Exception):
                specs[name] = pickle.loads(pickled)

        def made_by(env_fn: Callable[[], gym.Env]) -> gym.Env:
            gym.registry.update(specs)
            return env_fn()

        env_fns: list[Any] = [partial(made_by, env_fn) for env_fn in pickle.loads(recipe)]
        self._envs = envs = self._closing.enter_context(contextlib.closing(DummyVecEnv(env_fns)))
        self._closing.enter_context(quickened(envs))
        return envs.observation_space, envs.action_space

    def attach(self, name: str, n_envs: int, first: int) -> None:
        envs = self._envs
        self._board = Board(SharedMemory(name), n_envs, envs.observation_space, envs.action_space)
        self._rows = slice(first, first + envs.num_envs)

    def reset(self, seeds: list[int | None], options: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if seeds[0] is not None:  # Many envs draw from the global generators, which no one else here would seed.
            set_random_seed(seeds[0])
        self._envs._seeds = seeds
        self._envs.set_options(options)
        self._board.write(self._board.observations, self._rows, self._envs.reset())
        return self._envs.reset_infos

    def step(self, actions: np.ndarray, with_masks: bool, with_final_masks: bool) -> tuple[Any, ...]:
        """Return the infos, those of the envs that were reset by their numbers, and :meth:`_masks`."""
        board = self._board
        rows = self._rows
        with asking_for_final_masks(self._envs.envs if with_final_masks else ()):
            observations, board.rewards[rows], board.dones[rows], infos = self._envs.step(actions)
        board.write(board.observations, rows, observations)
        resets = {}
        for own in np.flatnonzero(board.dones[rows]).tolist():
            board.write(board.final_observations, rows.start + own, infos[own].pop("terminal_observation"))
            resets[rows.start + own] = self._envs.reset_infos[own]
        return infos, resets, self._masks() if with_masks else None

    def _masks(self) -> list[Any] | None:
        """They are written to the board, and the list is empty, if they fit it. The training process checks any others.

        If an env raises, it is left for that process to ask again.
        """
        masks = None
        with contextlib.suppress(ValueError):
            masks = self._envs.env_method("action_masks")
            if not is_composite(space := self._envs.action_space):
                self._board.masks[self._rows] = MaskLayout(space).validate(masks, len(masks), joint=False)
                return []
        return masks

    def call(self, method: str, envs: list[int], pickled: bytes) -> list[Any]:
        args, kwargs = pickle.loads(pickled)
        first = self._rows.start
        return getattr(self._envs, method)(*args, indices=[env - first for env in envs], **kwargs) or []


def serve(pipe: Any) -> None:
    """Answer commands until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and is for the training one.
    torch.set_num_threads(1)
    with contextlib.ExitStack() as closing, contextlib.suppress(EOFError, OSError):
        worker = _Worker(closing)
        while True:
            command, arguments = pipe.recv()
            try:
                answer = cloudpickle.dumps(getattr(worker, command)(*arguments))
            except Exception as error:
                answer = pickle.dumps(Failure.of(error, is_fatal=command != "call"))
            pipe.send_bytes(answer)
