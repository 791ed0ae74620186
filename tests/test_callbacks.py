"""A callback's `locals` are computed when they are read, and are a dict all the same."""

import copy
import json
import pickle

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_stateful.algorithms import on_policy
from sb3_stateful.algorithms.shown import Locals
from sb3_stateful.envs.local import quickened
from tests.envs import Noise
from tests.training import small_model

READERS = [dict, copy.copy, Locals.copy, lambda x: {**x}, lambda x: {} | x, lambda x: x | {}, lambda x: dict(x.items())]
READERS += [lambda x: pickle.loads(pickle.dumps(x)), lambda x: json.loads(json.dumps(x)), lambda x: eval(repr(x))]
READERS += [lambda x: {key: x.get(key) for key in x}, lambda x: dict(zip(x.keys(), x.values(), strict=True))]


def test_every_way_of_reading_gives_the_newest_entries():
    for read in READERS:
        shown = Locals(kept=1, step=0)
        shown.show({"step": lambda n: n, "twice": lambda n: 2 * n, "set": lambda n: n}, 4)
        shown["set"] = 5
        assert "twice" in shown and read(shown) == {"kept": 1, "step": 4, "twice": 8, "set": 5}


@pytest.mark.parametrize(("names", "n_tensors"), [(["dones"], 0), (["values", "values"], 16)])
def test_a_step_makes_only_the_tensors_that_are_read(names, n_tensors, monkeypatch):
    class Reading(BaseCallback):
        def _on_step(self):
            return all(self.locals[name] is not None for name in names)

    made = []
    monkeypatch.setattr(on_policy, "to_device", lambda *args, real=on_policy.to_device: made.append(1) or real(*args))
    small_model().learn(32, CallbackList([Reading(), Reading()]))
    assert len(made) == n_tensors


class Reusing(Noise):
    """It gives the same info and the same list at every step."""

    def step(self, action):
        self.info = getattr(self, "info", {"history": []})
        self.info["history"].append(self.t)
        return *super().step(action)[:4], self.info if self.t % 2 else {"t": self.t}


def test_a_quickened_dummy_vec_env_gives_what_sb3s_does_and_is_left_as_it_was():
    def played(env):
        env.seed(0)
        return [env.reset(), *(env.step(np.array([0, 2])) for _ in range(30)), env.reset_infos]

    ours, theirs = (DummyVecEnv([Reusing, lambda: Reusing(truncates=True)]) for _ in range(2))
    with quickened(ours):
        assert "step_wait" in vars(ours)
        np.testing.assert_equal(played(ours), played(theirs))
    assert "step_wait" not in vars(ours)
