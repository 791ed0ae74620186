"""Saves over a file in child processes that are killed part-way, or that run out of room.

For each kind of file, `kill_saves` leaves `KIND-old` and `KIND-new`, which are whole, and
`KIND-0` to `KIND-19` and `KIND-full`, each a copy of the old one that a child tried to replace with the new one.
"""

import io
import itertools
import os
import resource
import shutil
import signal
import sys

from sb3_stateful import MATD3, StatefulPPO
from tests.envs import Noise

N_KILLS = 20


def ppo():
    options = {"core_kwargs": {"hidden_size": 8}, "net_arch": []}
    return StatefulPPO("RecurrentPolicy", Noise(), n_steps=8, batch_size=8, n_epochs=1, policy_kwargs=options)


def matd3():
    return MATD3("MlpPolicy", Noise(), buffer_size=100, learning_starts=4, batch_size=4, policy_kwargs={"net_arch": []})


def run_counting_file_calls(save, path, kill_at=None):
    """Count the moments just before and just after each call on the disk, and die at number `kill_at`."""
    counter = itertools.count()

    def on_event(_frame, event, function):
        if event in ("c_call", "c_return"):
            owner = getattr(function, "__self__", None)
            is_on_disk = isinstance(owner, io.BufferedWriter | io.BufferedRandom) and function.__name__ != "tell"
            if (is_on_disk or function in (io.open, os.fsync, os.replace)) and next(counter) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(on_event)
    save(path)
    sys.setprofile(None)
    return next(counter)


def run_out_of_room(save, path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2,) * 2)
    try:
        save(path)
    except OSError:
        os._exit(28)


def exit_code_in_child(function, *args):
    if (child := os.fork()) == 0:
        try:
            function(*args)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_saves(folder):
    for kind, make, method in (("ppo", ppo, "save"), ("matd3", matd3, "save"), ("replay", matd3, "save_replay_buffer")):
        model = make().learn(8)
        save, old = getattr(model, method), folder / f"{kind}-old.file"
        save(old)
        model.learn(8, reset_num_timesteps=False)
        n_moments = run_counting_file_calls(save, shutil.copy(old, folder / f"{kind}-new.file"))
        assert n_moments >= N_KILLS
        for kill in range(N_KILLS):
            path, moment = shutil.copy(old, folder / f"{kind}-{kill}.file"), kill * (n_moments - 1) // (N_KILLS - 1)
            assert exit_code_in_child(run_counting_file_calls, save, path, moment) == -signal.SIGKILL
        assert exit_code_in_child(run_out_of_room, save, shutil.copy(old, folder / f"{kind}-full.file")) == 28
