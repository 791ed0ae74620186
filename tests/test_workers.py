"""Envs in worker processes give what they give in this one, and no failure leaves a process behind."""

import dataclasses
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_stateful import StatefulDQN, StatefulPPO
from sb3_stateful.envs.copies import copies_of
from sb3_stateful.envs.workers import WorkerError, WorkerVecEnv
from tests.cases.tasks import LastStepPays
from tests.envs import Noise, Recall
from tests.training import weights

pytestmark = pytest.mark.slow  # Each worker imports torch.

SMALL = {"n_envs": 5, "n_steps": 8, "batch_size": 20, "n_epochs": 1, "seed": 0}


class Fragile(Recall):
    """It is also cut short by a time limit, and has a nested observation."""

    trouble = None

    def __init__(self):
        super().__init__("method")
        self.observation_space = spaces.Tuple([self.observation_space, spaces.Discrete(9)])

    def _observe(self):
        observation, _ = super()._observe()
        return (observation, self.t), {"cue": [int(self.cue)]}

    def step(self, action):
        if self.trouble == "raise":
            raise KeyError("a wheel came off")
        if self.trouble == "hang":
            time.sleep(0.5)
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done and self.cue < 2, done and self.cue >= 2, info

    def allow_only(self, action):
        self.mask[:] = np.arange(6) == action

    def cause(self, trouble):
        self.trouble = trouble


def workers_of(model):
    return model.get_env()._processes


def test_training_equals_that_in_one_process_and_an_env_that_raises_ends_every_worker():
    def trained(n_workers):
        def callback(local, _):
            seen.append([local["infos"], local["new_obs"], local["action_masks"]])
            if local["n_steps"] == 1:  # The masks that came with the step are then stale.
                local["env"].env_method("allow_only", 3, indices=[4, 1])
            return True

        seen = []
        model = StatefulPPO.recommended("RecurrentPolicy", Fragile, n_workers=n_workers, **SMALL).learn(80, callback)
        for infos, *_ in seen:
            for info in infos:
                info.get("episode", {}).pop("t", None)
        return model, seen

    (theirs, expected), (ours, seen) = trained(0), trained(2)
    np.testing.assert_equal(seen, expected)
    assert torch.equal(weights(ours), weights(theirs))

    env = ours.get_env()
    assert env.get_attr("cue", [4, 0, 3]) == theirs.get_env().get_attr("cue", [4, 0, 3])
    with pytest.raises(AttributeError, match="nothing"):
        env.get_attr("nothing")
    env.env_method("cause", "hang", indices=0)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        ours.learn(10**6)
    env.env_method("cause", None)
    ours.learn(40)

    env.env_method("cause", "raise", indices=3)
    with pytest.raises(WorkerError, match="envs 3 to 4 raised KeyError: 'a wheel came off'") as caught:
        ours.learn(40)
    assert "in step" in str(caught.value.__cause__) and not any(each.is_alive() for each in workers_of(ours))
    with pytest.raises(WorkerError, match="have ended"):
        ours.learn(40)


class Limit(Noise):
    def __init__(self, other):
        super().__init__()
        self.steps = other.spec.max_episode_steps


def test_an_id_means_in_a_worker_what_it_does_here_and_is_registered_quietly(monkeypatch, capfd):
    name = "MiniGrid-DoorKey-5x5-v0"
    importlib.import_module("minigrid")
    for each in (name, "CartPole-v1"):
        monkeypatch.setitem(gym.registry, each, dataclasses.replace(gym.spec(each), max_episode_steps=3))
    env = WorkerVecEnv([lambda each=each: Limit(gym.make(each)) for each in (name, name, "CartPole-v1")], 1)
    assert env.get_attr("steps") == [3, 3, 3]
    env.close()
    assert "Overriding" not in capfd.readouterr().err


def test_a_time_limit_brings_its_final_mask_and_a_worker_that_is_killed_is_named():
    def replay(env):
        model = StatefulDQN("MlpPolicy", env, learning_starts=100, seed=0).learn(40)
        return [column[:, :40] for column in model.replay_buffer.columns()]

    gym.register("LastStepPaysInAWorker-v0", LastStepPays)
    env = copies_of("LastStepPaysInAWorker-v0", 2, 0, n_workers=1)
    np.testing.assert_equal(replay(env), replay(copies_of(LastStepPays, 2, 0)))
    env._processes[0].kill()
    with pytest.raises(WorkerError, match="envs 0 to 1 died with exit code -9"):
        env.step(np.zeros(2, int))
    assert not set(env._processes) & set(multiprocessing.active_children())


SCRIPT = """
import os, gymnasium as gym
from sb3_stateful import StatefulPPO

class Mine(gym.Wrapper):
    def close(self):
        print("closed", flush=True)

print("started", flush=True)
model = StatefulPPO.recommended("MlpPolicy", lambda: Mine(gym.make("CartPole-v1")), 2, 1, n_steps=8)
model.learn(16, lambda *_: os._exit(0))
"""


def test_a_script_needs_no_main_guard_and_its_workers_end_if_it_is_killed(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    # The workers share its output, so this returns only once they have ended.
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout.split() == ["started", "closed", "closed"] and "leak" not in result.stderr


@pytest.mark.parametrize(
    ("env", "n_workers", "message"),
    [(Noise, 6, "only 5 envs"), (Noise, -1, "n_workers"), (Noise, 1.5, "n_workers"), (Noise(), 1, "already made")],
)
def test_workers_that_cannot_be_had_are_refused(env, n_workers, message):
    with pytest.raises(ValueError, match=message):
        StatefulPPO.recommended("MlpPolicy", env, 5, n_workers)


def test_an_env_that_cannot_be_made_says_why():
    with pytest.raises(WorkerError, match="NameNotFound"):
        StatefulPPO.recommended("MlpPolicy", partial(gym.make, "NoSuchEnv-v0"), 2, 1)
    assert not [each for each in multiprocessing.active_children() if each.name.startswith("SpawnProcess")]
