"""Checkpoints of sb3-contrib's RecurrentPPO."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_stateful import StatefulPPO
from sb3_stateful.kernels.cuda.cudnn import full_float32
from tests.envs import Noise, Recall
from tests.episodes import predicted, random_episode

IMAGE, VECTOR, ACTIONS = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Box(-1, 1, (3,)), spaces.Box(-9, 9, (2,))
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}
CASES = {
    "critic_lstm": ("MlpLstmPolicy", VECTOR, {}),
    "shared_lstm": ("MlpLstmPolicy", VECTOR, {"shared_lstm": True, "enable_critic_lstm": False}),
    "no_critic_lstm": ("MlpLstmPolicy", VECTOR, {"enable_critic_lstm": False}),
    "three_layers_no_bias": ("MlpLstmPolicy", VECTOR, {"n_lstm_layers": 3, "lstm_kwargs": {"bias": False}}),
    "flattened_image": ("MlpLstmPolicy", IMAGE, {}),
    "cnn": ("CnnLstmPolicy", IMAGE, SMALL_CNN | {"net_arch": None}),
    "two_cnns": ("CnnLstmPolicy", IMAGE, SMALL_CNN | {"share_features_extractor": False, "n_lstm_layers": 2}),
    "dict": (
        "MultiInputLstmPolicy",
        spaces.Dict(cell=spaces.Discrete(3), image=IMAGE, vector=VECTOR),
        {"features_extractor_kwargs": {"cnn_output_dim": 8}},
    ),
    "rmsprop": ("MlpLstmPolicy", VECTOR, {"optimizer_class": torch.optim.RMSprop}),
}


@pytest.fixture(autouse=True)
def _without_tf32():
    """On a GPU, sb3-contrib's LSTM would round to it, and ours does not."""
    with full_float32():
        yield


def trained(policy, env, options, **kwargs):
    options = {"lstm_hidden_size": 8, "net_arch": [8], "ortho_init": False} | options
    return RecurrentPPO(policy, env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs=options, **kwargs).learn(8)


def assert_acts_alike(ours, theirs):
    obs, starts = random_episode(theirs.observation_space)
    expected = predicted(theirs, obs, starts)
    np.testing.assert_allclose(predicted(ours, obs, starts), expected, atol=1e-5)
    assert len(np.unique(expected)) > 1


def step_on_a_common_loss(policy):
    """Each weight's step then depends on that weight's own moments, whatever it is called."""
    policy.optimizer.zero_grad()
    sum(each.sin().sum() for each in policy.parameters()).mul(0.01).backward()
    policy.optimizer.step()


def all_weights(policy):
    return torch.cat([each.detach().flatten() for each in policy.parameters()]).sort().values


@pytest.mark.parametrize(("policy", "space", "options"), CASES.values(), ids=CASES)
@pytest.mark.slow
def test_a_checkpoint_acts_the_same_and_trains_on(policy, space, options, tmp_path):
    theirs = trained(policy, Noise(space, ACTIONS), options, learning_rate=1e-2)
    theirs.save(tmp_path / "theirs")
    ours = StatefulPPO.load(tmp_path / "theirs", DummyVecEnv([lambda: Noise(space, ACTIONS)] * 2))
    assert_acts_alike(ours, theirs)

    obs = theirs.policy.obs_to_tensor(theirs.observation_space.sample())[0]
    state, start = (
        tuple(torch.randn(2, *theirs.policy.lstm_hidden_state_shape).to(ours.device)),
        torch.zeros(1).to(ours.device),
    )
    torch.testing.assert_close(*(model.policy.predict_values(obs, state, start) for model in (ours, theirs)))

    for model in (ours, theirs):
        step_on_a_common_loss(model.policy)
    torch.testing.assert_close(all_weights(ours.policy), all_weights(theirs.policy))

    before = all_weights(ours.policy)
    ours.learn(16, reset_num_timesteps=False)
    assert ours.num_timesteps == 24 and ours.logger.name_to_value["train/replay_error"] < 1e-5
    assert all_weights(ours.policy).isfinite().all() and not torch.equal(all_weights(ours.policy), before)
    ours.save(tmp_path / "ours")
    assert_acts_alike(StatefulPPO.load(tmp_path / "ours"), ours)


def test_a_gsde_checkpoint_acts_the_same(tmp_path):
    theirs = trained("MlpLstmPolicy", Noise(VECTOR, ACTIONS), {}, use_sde=True)
    theirs.save(tmp_path / "theirs")
    assert_acts_alike(StatefulPPO.load(tmp_path / "theirs"), theirs)


def test_a_mask_in_the_observation_is_ignored_until_training_uses_it(tmp_path):
    env = Recall("observation", strict=False)  # sb3-contrib takes illegal actions
    theirs = trained("MultiInputLstmPolicy", env, {})
    theirs.save(tmp_path / "theirs")
    ours = StatefulPPO.load(tmp_path / "theirs", Recall("observation"))
    obs, starts = random_episode(theirs.observation_space)
    legal = np.random.randint(6, size=starts.shape)
    obs["action_mask"] = np.eye(6, dtype=np.float32)[legal]
    assert (predicted(ours, obs, starts) == predicted(theirs, obs, starts)).all()
    assert (predicted(ours.learn(8), obs, starts) == legal).all()


def test_a_checkpoint_of_maskable_ppo_insists_on_masks(tmp_path):
    MaskablePPO("MlpPolicy", Recall()).save(tmp_path / "theirs")
    with pytest.raises(ValueError, match="trained with action masks"):
        StatefulPPO.load(tmp_path / "theirs").predict(Recall().reset()[0])


@pytest.mark.parametrize("source", ["file", "dict"])
def test_set_parameters_takes_them_and_keeps_the_fused_optimiser(source, tmp_path):
    theirs = trained("MlpLstmPolicy", Noise(VECTOR, ACTIONS), {})
    theirs.save(tmp_path / "theirs")
    ours = StatefulPPO("MlpLstmPolicy", Noise(VECTOR, ACTIONS), policy_kwargs=theirs.policy_kwargs)
    ours.set_parameters(tmp_path / "theirs" if source == "file" else theirs.get_parameters())
    assert_acts_alike(ours, theirs)
    assert ours.policy.optimizer.param_groups[0]["fused"]


def test_parameters_of_another_network_are_refused_before_anything_changes():
    theirs = trained("MlpLstmPolicy", Noise(), {})
    ours = StatefulPPO("MlpLstmPolicy", Noise(), policy_kwargs=theirs.policy_kwargs | {"n_lstm_layers": 2})
    before = all_weights(ours.policy)
    with pytest.raises(ValueError, match="policy_kwargs that it was saved with"):
        ours.set_parameters(theirs.get_parameters())
    assert torch.equal(all_weights(ours.policy), before)


def test_resuming_its_episodes_warns_that_their_memory_was_not_saved(tmp_path):
    theirs = trained("MlpLstmPolicy", Noise(), {})
    theirs.save(tmp_path / "theirs")
    with pytest.warns(UserWarning, match="memory of the episodes"):
        ours = StatefulPPO.load(tmp_path / "theirs", theirs.get_env(), force_reset=False)
    assert ours.learn(8, reset_num_timesteps=False).num_timesteps == 16
