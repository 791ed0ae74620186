"""What `EvalCallback` has written outlasts a stop and a new run."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor

from sb3_stateful import EvalCallback, StatefulPPO
from tests.algorithms import tiny
from tests.envs import Noise


def run(model, folder, total, reward, has_log=True, n_episodes=2):
    """Every evaluation scores `reward`."""
    env = Monitor(gym.wrappers.TransformReward(Noise(length=1), lambda _: reward))
    paths = {"log_path": folder if has_log else None, "best_model_save_path": folder}
    callback = EvalCallback(env, n_eval_episodes=n_episodes, eval_freq=12, verbose=0, **paths)
    return model.learn(total - model.num_timesteps, callback, reset_num_timesteps=False)


def log(folder, name="evaluations"):
    with np.load(folder / f"{name}.npz") as arrays:
        return list(zip(arrays["timesteps"].tolist(), arrays["results"].mean(1).tolist(), strict=True))


def best_at(folder, name="best_model"):
    return StatefulPPO.load(folder / f"{name}.zip").num_timesteps


@pytest.mark.parametrize("has_log", [True, False])
@pytest.mark.parametrize("is_stock", [False, True])
def test_a_run_that_goes_on_keeps_its_best_model_until_it_is_beaten(tmp_path, has_log, is_stock):
    model = tiny(StatefulPPO)
    model = PPO("MlpPolicy", model.env, n_steps=8, batch_size=16) if is_stock else model
    run(model, tmp_path, 32, 5, has_log)
    run(model, tmp_path, 64, 1, has_log)
    assert best_at(tmp_path) == 24
    run(model, tmp_path, 80, 6, has_log)
    assert best_at(tmp_path) == 72
    assert not has_log or log(tmp_path) == [(24, 5), (48, 1), (72, 6)]


def test_evaluations_after_the_checkpoint_are_kept_apart(tmp_path):
    model = run(tiny(StatefulPPO), tmp_path, 32, 1)
    model.save(tmp_path / "checkpoint")
    run(model, tmp_path, 64, 5)
    run(StatefulPPO.load(tmp_path / "checkpoint", model.env), tmp_path, 80, 2)
    assert log(tmp_path) == [(24, 1), (48, 2), (72, 2)] and log(tmp_path, "evaluations.1") == [(24, 1), (48, 5)]
    assert best_at(tmp_path) == 48


def test_another_number_of_episodes_starts_a_new_log(tmp_path):
    run(run(tiny(StatefulPPO), tmp_path, 32, 5), tmp_path, 64, 1, n_episodes=3)
    assert (log(tmp_path), log(tmp_path, "evaluations.1"), best_at(tmp_path)) == ([(48, 1)], [(24, 5)], 24)


def test_a_new_run_renames_an_older_ones_files(tmp_path):
    run(tiny(StatefulPPO), tmp_path, 32, 5)
    for number, reward in enumerate([1, 2], 1):
        older = (tmp_path / "best_model.zip").read_bytes()
        with pytest.warns(UserWarning, match=f"It is kept as .*{number}"):
            run(tiny(StatefulPPO), tmp_path, 32, reward)
        assert (tmp_path / f"best_model.{number}.zip").read_bytes() == older
    assert [log(tmp_path, f"evaluations{suffix}") for suffix in (".1", ".2", "")] == [[(24, x)] for x in (5, 1, 2)]


def test_a_best_model_that_holds_no_score_is_judged_by_the_log_or_else_renamed(tmp_path):
    model = run(tiny(StatefulPPO), tmp_path, 32, 5)
    model.save(tmp_path / "best_model")
    run(model, tmp_path, 64, 1)
    assert best_at(tmp_path) == 32
    with pytest.warns(UserWarning, match="its score is not known"):
        run(model, tmp_path, 96, 1, has_log=False)
    assert (best_at(tmp_path), best_at(tmp_path, "best_model.1")) == (88, 32)
