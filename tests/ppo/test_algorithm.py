import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_stateful import StatefulPPO
from tests.envs import Noise, Recall
from tests.training import collect, logged, small_model, weights


@pytest.mark.parametrize("policy", ["RecurrentPolicy", "SpikingPolicy"])
@pytest.mark.slow
def test_a_seed_fixes_the_result(policy):
    first, again, other = (weights(small_model(Recall, policy=policy, seed=seed).learn(96)) for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)


def test_the_effective_bptt_steps_is_an_attribute_and_is_printed(capsys):
    assert small_model(n_steps=64, batch_size=24, verbose=1).learn(1).bptt_steps == 24
    assert "bptt_steps=24" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="cut to n_steps=16"):
        assert small_model(bptt_steps=100).bptt_steps == 16


def test_settings_changed_between_calls_take_effect():
    model = small_model()
    model.bptt_steps, model.gamma, model.gae_lambda = 4, 0.0, 0.5
    buffer = model.learn(32).rollout_buffer
    assert len(buffer.states) == 4
    np.testing.assert_allclose(buffer.returns, buffer.rewards, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bptt_steps": 0}, "bptt_steps"),
        ({"bptt_steps": 2.5}, "bptt_steps"),
        ({"bptt_step": 4}, "Did you mean 'bptt_steps'"),
        ({"batch_size": 0}, "batch_size"),
        ({"clip_range_vf": -1}, "clip_range_vf"),
        ({"policy": "LstmPolicy"}, "RecurrentPolicy"),
        ({"firing_rate_coef": 1}, "needs a spiking actor"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        small_model(**options).learn(1)


def test_target_kl_ends_an_update_early():
    free, held = (small_model(n_epochs=20, learning_rate=0.03, target_kl=kl).learn(32) for kl in (None, 1e-4))
    assert logged(free, "train/n_updates") == 20 and logged(held, "train/n_updates") < 3


def test_schedules_follow_progress():
    model = small_model(learning_rate=lambda p: 1e-3 * p, clip_range=lambda p: 0.1 + p, clip_range_vf=lambda p: 2 + p)
    before = weights(model)
    model.learn(32)  # The only rollout counts as half way.
    values = [logged(model, f"train/{key}") for key in ("learning_rate", "clip_range", "clip_range_vf")]
    assert values == [0.5e-3, 0.6, 2.5] and not weights(model).equal(before)


def test_tensorboard_and_the_progress_bar_get_the_run(tmp_path, capsys):
    small_model(tensorboard_log=str(tmp_path)).learn(96, progress_bar=True)
    tags = EventAccumulator(str(tmp_path / "StatefulPPO_1")).Reload().Tags()["scalars"]
    assert {"rollout/ep_rew_mean", "train/loss", "train/replay_error"} <= set(tags)
    assert "96/96" in capsys.readouterr().out


class AtStep(BaseCallback):
    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        return self.n_calls != self.step or self.action(self)


def test_a_callback_sees_sb3s_locals_and_may_change_the_reward():
    def reshape(callback):
        names = {"obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "dones", "infos"}
        assert names <= callback.locals.keys() and callback.locals["n_steps"] == 2
        callback.locals["rewards"][:] = 7
        return True

    assert small_model().learn(32, AtStep(3, reshape)).rollout_buffer.rewards[2].tolist() == [7, 7]


@pytest.mark.parametrize("source", ["method", "info"])
def test_a_model_stopped_and_saved_mid_episode_goes_on_with_its_state_and_masks(source, tmp_path):
    model = small_model(partial(Recall, source, delay=20), policy_kwargs={"n_lstm_layers": 2})
    model.learn(64, AtStep(19, lambda callback: callback.model.save(tmp_path / "model")))
    assert model.num_timesteps == 38
    loaded = StatefulPPO.load(tmp_path / "model", copy.deepcopy(model.env.unwrapped), "cpu", force_reset=False)
    if source == "method":  # a deep copy's lambda still points at the original env
        for env in loaded.env.envs:
            env.unwrapped.action_masks = lambda env=env.unwrapped: env.mask
    original, continued = collect(model), collect(loaded)
    assert not original.episode_starts[0].any() and original.states[0].actor[0].any()
    torch.testing.assert_close(continued.states[0], original.states[0])
    assert np.array_equal(continued.values, original.values)
    assert np.array_equal(continued.action_masks, original.action_masks)


def test_training_continues_on_another_env_and_another_number_of_them(tmp_path):
    model = small_model(Recall, bptt_steps=4).learn(32)
    model.set_env(make_vec_env(partial(Recall, "info"), 2))
    assert model.learn(32, reset_num_timesteps=False).rollout_buffer.episode_starts[0].all()
    model.save(tmp_path / "model")
    loaded = StatefulPPO.load(tmp_path / "model", make_vec_env(Recall, 3), "cpu")
    assert weights(loaded).equal(weights(model))
    loaded.learn(48, reset_num_timesteps=False)
    assert (loaded.num_timesteps, loaded.bptt_steps) == (112, 4)
    assert logged(loaded, "train/replay_error") < 1e-6


class Glitch(gym.Wrapper):
    """Gives `value` once, at `step`, in place of `what`."""

    def __init__(self, what, step, value):
        super().__init__(Noise(length=5, truncates=True))
        self.what, self.countdown, self.value = what, step, value

    def reset(self, **kwargs):
        obs, info = super().reset(**kwargs)
        return self._spoil("observation", obs), info

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return self._spoil("observation", obs), self._spoil("reward", reward), *rest

    def _spoil(self, what, good):
        self.countdown -= what == self.what
        return good + self.value if what == self.what and self.countdown == -1 else good


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "glitch",
    [("observation", 0, np.nan), ("observation", 3, np.inf), ("observation", 5, np.nan), ("reward", 3, np.nan)],
)
def test_nan_from_an_env_is_named_and_costs_nothing(glitch, normalize):
    env = DummyVecEnv([Noise, partial(Glitch, *glitch), Noise])
    model = small_model(VecNormalize(env) if normalize else env)
    before = weights(model)
    with pytest.raises(ValueError, match=f"env 1 gave NaN.*{glitch[0]}"):
        model.learn(48)
    assert weights(model).equal(before)
    assert weights(model.learn(96, reset_num_timesteps=False)).isfinite().all()


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_skipped_and_reported_when_the_update_ends(fault, optimizer):
    model = small_model(policy_kwargs={"optimizer_class": optimizer}).learn(32)
    before, calls = weights(model), iter(range(100))

    def spoil(_module, _inputs, values):
        if values.requires_grad and next(calls) == 1:
            values.register_hook(lambda grad: grad * torch.nan if fault == "gradient" else grad.zero_())
            return values + torch.inf if fault == "loss" else values

    model.policy.value_net.register_forward_hook(spoil)
    with pytest.raises(FloatingPointError, match="1 of 4 minibatches"):
        model.learn(32)
    assert weights(model).isfinite().all() and not weights(model).equal(before)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {4 + 3}
