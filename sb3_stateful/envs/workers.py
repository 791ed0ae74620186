"""Envs in worker processes, several to each, whose arrays pass through shared memory."""

import contextlib
import multiprocessing
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_stateful.envs.local import patched
from sb3_stateful.envs.worker import Board, Failure, serve

_PATIENCE = 5.0  # A worker gets this many seconds to close its envs.


class WorkerError(RuntimeError):
    """A worker has died, or an env in it has raised. The cause holds that env's traceback."""


class WorkerVecEnv(VecEnv):
    """Gives what a ``DummyVecEnv`` of the same envs would. If a worker dies, or an env's step raises, they all end.

    Gymnasium's and SB3's own have a process for each env, which costs a switch between processes for each env's step.
    """

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], n_workers: int) -> None:
        self.keeps_final_masks = False
        """Whether to ask ``action_masks()`` about an env that a time limit has ended, before it is reset."""
        self._shares = [share.tolist() for share in np.array_split(np.arange(len(env_fns)), n_workers)]
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        self._awaited: list[Any] = []
        self._stop = weakref.finalize(self, _stop, self._pipes, self._processes)
        self._reads_masks = False
        self._masks: list[Any] = [None]
        """What each worker said of its masks at the last step."""
        recipes = [cloudpickle.dumps([env_fns[env] for env in share]) for share in self._shares]
        with self._all_or_nothing():
            for _ in self._shares:
                self._start_worker()
            registry = _pickled_registry()
            spaces, *others = self._ask("make", [[recipe, registry] for recipe in recipes])
            if any(other != spaces for other in others):
                raise ValueError(f"The envs must all have the same spaces, but they have {[spaces, *others]}.")
            self._share_memory(len(env_fns), spaces)
            super().__init__(len(env_fns), *spaces)

    def _start_worker(self) -> None:
        """It does not run the main script again, so that needs no guard. The script's classes reach it by value."""
        context = multiprocessing.get_context("spawn")  # A fork would copy locks that other threads hold.
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs,), daemon=True)
        main = sys.modules["__main__"]
        with theirs, patched(main, "__spec__", None), patched(main, "__file__", None):
            process.start()
        self._pipes.append(ours)
        self._processes.append(process)

    def _share_memory(self, n_envs: int, spaces: tuple[Any, Any]) -> None:
        memory = SharedMemory(create=True, size=Board.n_bytes(n_envs, *spaces))
        try:
            self._ask("attach", [[memory.name, n_envs, share[0]] for share in self._shares])
        finally:
            memory.unlink()  # It then lasts only as long as the processes do, however they end.
        self._board = Board(memory, n_envs, *spaces)

    # Talking to the workers

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stop()
            raise

    def _send(self, command: str, arguments: Sequence[Sequence[Any]]) -> None:
        if not self._stop.alive:
            raise WorkerError("The workers have ended, by close(), an error or Ctrl-C. Give the model new envs.")
        self._receive()  # Ctrl-C may have left some answers unread.
        self._masks = [None]
        with self._all_or_nothing():
            self._awaited = list(self._pipes)
            for pipe, each in zip(self._pipes, arguments, strict=True):
                with contextlib.suppress(OSError):  # The wait for its answer finds out why.
                    pipe.send((command, each))

    def _receive(self) -> list[Any]:
        """Each worker's answer. One that dies is noticed at once, even while another hangs."""
        answers: list[Any] = [None] * len(self._pipes)
        while self._awaited:
            for pipe in wait(self._awaited):
                worker = self._pipes.index(pipe)
                with self._all_or_nothing():
                    answers[worker] = self._answer(worker)
                    self._awaited.remove(pipe)
        return answers

    def _answer(self, worker: int) -> Any:
        share = self._shares[worker]
        subject = f"The worker of envs {share[0]} to {share[-1]}"
        try:
            answer = self._pipes[worker].recv()
        except (EOFError, OSError):
            self._processes[worker].join(_PATIENCE)
            raise WorkerError(f"{subject} died with exit code {self._processes[worker].exitcode}.") from None
        if isinstance(answer, Failure) and answer.is_fatal:
            raise WorkerError(f"{subject} raised {answer.summary}") from RuntimeError(answer.traceback)
        return answer

    def _ask(self, command: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        self._send(command, arguments)
        return self._receive()

    def _call(self, method: str, indices: VecEnvIndices, *args: Any, **kwargs: Any) -> list[Any]:
        """A method of each worker's ``DummyVecEnv``. An error in it is the caller's to handle, so the workers go on."""
        envs = [range(self.num_envs)[env] for env in self._get_indices(indices)]
        chosen = [[env for env in envs if env in share] for share in self._shares]
        pickled = cloudpickle.dumps((args, kwargs))
        answers = self._ask("call", [[method, each, pickled] for each in chosen])
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.error() from RuntimeError(answer.traceback)
        results = map(iter, answers)
        by_env = {env: own for share, own in zip(self._shares, results, strict=True) for env in share}
        return [next(by_env[env], None) for env in envs]

    # SB3's methods

    def reset(self) -> Any:
        by_env = self._seeds, self._options
        answers = self._ask("reset", [[each[share[0] : share[-1] + 1] for each in by_env] for share in self._shares])
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [info for infos in answers for info in infos]
        return self._board.copy_of(self._board.observations)

    def step_async(self, actions: np.ndarray) -> None:
        options = self._reads_masks, self.keeps_final_masks
        self._send("step", [[actions[share[0] : share[-1] + 1], *options] for share in self._shares])

    def step_wait(self) -> Any:
        board = self._board
        answers = self._receive()
        infos = [info for own, *_ in answers for info in own]
        self._masks = [masks for *_, masks in answers]
        for _, resets, _ in answers:
            for env, info in resets.items():
                self.reset_infos[env] = info
                infos[env]["terminal_observation"] = board.copy_of(board.final_observations, env)
        return board.copy_of(board.observations), board.rewards.copy(), board.dones.copy(), infos

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Once masks have been asked for, each step brings them along. They serve until the next command."""
        if method_name == "action_masks" and indices is None and not (args or kwargs):
            self._reads_masks = True
            if all(masks is not None for masks in self._masks):
                pairs = zip(self._masks, self._shares, strict=True)
                return [mask for own, share in pairs for mask in own or self._board.masks[share]]
        return self._call("env_method", indices, method_name, *args, **kwargs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call("get_attr", indices, attr_name)

    def has_attr(self, attr_name: str) -> bool:
        return all(self.env_method("has_wrapper_attr", attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call("set_attr", indices, attr_name, value)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call("env_is_wrapped", indices, wrapper_class)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render")

    def close(self) -> None:
        self._stop()


def _pickled_registry() -> dict[str, bytes]:
    """Gymnasium's, since a worker has not run the code that filled it."""
    pickled = {}
    for name, spec in gym.registry.items():
        with contextlib.suppress(Exception):  # An env that is not wanted must not get in the way.
            pickled[name] = cloudpickle.dumps(spec)
    return pickled


def _stop(pipes: list[Any], processes: list[Any]) -> None:
    """A worker closes its envs and ends when its pipe closes, which also happens if this process is killed."""
    for pipe in pipes:
        pipe.close()
    deadline = time.monotonic() + _PATIENCE
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
