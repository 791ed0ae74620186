"""Recall needs both memory and masks: an illegal action raises, and without the cue the best return is 1/4."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import EvalCallback, StatefulPPO, evaluate_policy
from tests.devices import DEVICES
from tests.envs import Recall

pytestmark = pytest.mark.slow


def train(policy, options, callback=None, device="cpu"):
    # Without the entropy bonus, a run now and then settles on three of the four cues.
    settings = {"n_steps": 16, "batch_size": 256, "n_epochs": 6, "learning_rate": 2e-3, "ent_coef": 0.05}
    model = StatefulPPO(policy, make_vec_env(Recall, 32), policy_kwargs=options, seed=0, device=device, **settings)
    return model.learn(31 * 512, callback)


@pytest.mark.filterwarnings("error:The fused .* scan")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("core", ["lstm", "spiking", pytest.param("gru", marks=pytest.mark.gpu)])
def test_memory_solves_recall_within_16k_steps_and_survives_saving(core, device, tmp_path):
    options = {"lstm_hidden_size": 64} | ({} if core == "spiking" else {"core": core})
    callback = EvalCallback(
        make_vec_env(Recall, 4, env_kwargs={"masks": "info"}),
        n_eval_episodes=100,
        eval_freq=31 * 8,
        best_model_save_path=tmp_path,
        log_path=tmp_path,
        verbose=0,
    )
    model = train("SpikingPolicy" if core == "spiking" else "RecurrentPolicy", options, callback, device)
    assert callback.last_mean_reward >= 0.95
    assert np.load(tmp_path / "evaluations.npz")["results"].shape == (2, 100)
    model.save(tmp_path / "last")
    for saved in ("last", "best_model"):
        assert evaluate_policy(StatefulPPO.load(tmp_path / saved), make_vec_env(Recall, 8, seed=99), 200)[0] >= 0.95


def test_a_memoryless_policy_stays_at_chance():
    model = train("RecurrentPolicy", {"core": "mlp", "lstm_hidden_size": 64})
    assert evaluate_policy(model, make_vec_env(Recall, 50, seed=99), 1000)[0] == pytest.approx(0.25, abs=0.07)
