"""Observation statistics follow the model, are applied once, and lose no bit."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_stateful import MAPPO, EvalCallback, StatefulDQN, StatefulPPO, StatefulSAC, evaluate_policy
from sb3_stateful.networks.normalizer import ObservationNormalizer, ValueScale
from tests.algorithms import each_algorithm, noise_for
from tests.cases.tasks import TEAMS, Bit, crowd, small
from tests.envs import Noise

FAR = spaces.Box(50, 60, (3,))


def saved(model):
    model.save(file := io.BytesIO())
    file.seek(0)
    return file


def seen_in_evaluation(model, env):
    seen = []
    env.seed(1)
    evaluate_policy(model, env, 2, callback=lambda step, _: seen.append(step["observations"][0].copy()))
    return np.array(seen)


def assert_follow(algorithm, make):
    model = small(algorithm, VecNormalize(make_vec_env(make, 2))).learn(32)
    trained = copy.deepcopy(model.get_vec_normalize_env().obs_rms)
    reference = VecNormalize(make_vec_env(make, 2), training=False)
    reference.obs_rms = trained
    expected = seen_in_evaluation(model, reference)
    for wrap in (lambda env: env), VecNormalize:
        np.testing.assert_allclose(
            seen_in_evaluation(algorithm.load(saved(model)), wrap(make_vec_env(make, 2))), expected
        )
        again = algorithm.load(saved(model), wrap(make_vec_env(make, 2)))
        np.testing.assert_equal(vars(again.get_vec_normalize_env().obs_rms), vars(trained))
        assert again.learn(16).get_vec_normalize_env().obs_rms.count == pytest.approx(trained.count + 18)


@each_algorithm
def test_saved_statistics_are_used_on_a_bare_env_and_in_a_new_vec_normalize(algorithm):
    assert_follow(algorithm, noise_for(algorithm, FAR))


@pytest.mark.parametrize("algorithm", TEAMS)
def test_a_team_has_its_statistics_too(algorithm):
    assert_follow(algorithm, crowd(observations=spaces.Box(50, 60, (3,))))


def test_a_vec_normalize_with_statistics_of_its_own_keeps_them():
    model = small(StatefulPPO, VecNormalize(make_vec_env(lambda: Noise(FAR), 2))).learn(16)
    (own := VecNormalize(make_vec_env(lambda: Noise(FAR), 2))).reset()
    assert StatefulPPO.load(saved(model), own).get_vec_normalize_env().obs_rms.count == pytest.approx(2, abs=1e-3)


def test_statistics_from_beneath_a_frame_stack_need_a_vec_normalize_in_that_place():
    def stacked(wrap):
        return VecFrameStack(wrap(make_vec_env(lambda: Noise(FAR), 2)), 2)

    model = small(StatefulPPO, stacked(VecNormalize)).learn(16)
    with pytest.raises(ValueError, match="beneath a VecFrameStack"):
        evaluate_policy(model, stacked(lambda env: env))
    assert np.abs(seen_in_evaluation(model, stacked(VecNormalize))).max() < 10


@each_algorithm
def test_evaluation_changes_no_statistics(algorithm):
    make = noise_for(algorithm, FAR)
    model = small(algorithm, env := VecNormalize(make_vec_env(make, 2)), policy_kwargs={"normalize_observations": True})
    model.learn(32, EvalCallback(unused := VecNormalize(make_vec_env(make)), eval_freq=8, verbose=0))
    before = copy.deepcopy([vars(env.obs_rms), vars(env.ret_rms), env.training, env.norm_reward])
    weights = copy.deepcopy(model.policy.state_dict())
    evaluate_policy(model, model.get_env(), 2)
    np.testing.assert_equal([vars(env.obs_rms), vars(env.ret_rms), env.training, env.norm_reward], before)
    torch.testing.assert_close(model.policy.state_dict(), weights, rtol=0, atol=0)
    assert unused.obs_rms.count < 1


@each_algorithm
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_set_parameters_brings_the_statistics_with_the_weights(algorithm, wrap):
    make = noise_for(algorithm, FAR)
    source = small(algorithm, VecNormalize(make_vec_env(make, 2))).learn(16)
    model = small(algorithm, wrap(make_vec_env(make, 2))).learn(16)
    model.set_parameters(saved(source))
    np.testing.assert_equal(vars(model.get_vec_normalize_env().obs_rms), vars(source.get_vec_normalize_env().obs_rms))


def normalizer_after(*batches):
    normalizer = ObservationNormalizer({None: np.ones(1, bool)})
    for batch in batches:
        normalizer.update(batch)
    return normalizer


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("value", [1e-3, 1, 7, 1e12])
def test_a_feature_that_is_constant_but_for_its_last_bit_stays_near_zero(value, dtype):
    rows = torch.tensor(np.array([[value]] * 99 + [[np.nextafter(dtype(value), dtype(np.inf))]], dtype))
    assert normalizer_after(rows)(rows).abs().max() < 1e-6


def test_running_statistics_still_move_after_a_billion_samples():
    normalizer, scale = normalizer_after(torch.ones(2, 1)), ValueScale()
    scale.update(np.ones(2), lambda sums: sums)
    for count in normalizer.parts[0].count, scale.count:
        count.fill_(1e9)
    for _ in range(100):
        normalizer.update(torch.full((10, 1), 2.0))
        scale.update(np.full(10, 2.0), lambda sums: sums)
    assert float(normalizer.parts[0].mean) - 1 == pytest.approx(1e3 / (1e9 + 1e3))
    assert float(scale.size) ** 2 - 1 == pytest.approx(3e3 / (1e9 + 1e3))


QUICK = {
    StatefulPPO: ({"n_steps": 32, "batch_size": 64, "n_epochs": 8}, 768),
    MAPPO: ({"n_steps": 32, "batch_size": 64, "n_epochs": 8}, 768),
    StatefulDQN: ({"train_freq": 1, "learning_starts": 32, "batch_size": 32}, 200),
    StatefulSAC: ({"train_freq": 1, "learning_starts": 64, "batch_size": 32, "ent_coef": 0.01}, 400),
}


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e-9), (0, 1e12)])
@pytest.mark.parametrize("algorithm", QUICK)
def test_a_bit_is_learned_at_any_offset_and_size(algorithm, offset, unit):
    actions = spaces.Box(-1, 1, (1,)) if algorithm is StatefulSAC else None
    settings, n_steps = QUICK[algorithm]
    options = {"normalize_observations": True, "net_arch": [32], "activation_fn": "relu"}
    model = small(algorithm, lambda: Bit(offset, unit, actions), "MlpPolicy", options, learning_rate=1e-2, **settings)
    chosen, _ = model.learn(n_steps).predict(np.array([[offset], [offset + unit]], np.float64), deterministic=True)
    assert (chosen.ravel() > 0).tolist() == [False, True]


@pytest.mark.parametrize("algorithm", TEAMS)
def test_a_game_keeps_every_bit_of_a_float64_observation(algorithm):
    make = crowd(observations=spaces.Box(1e9, 1e9 + 1, (1,), np.float64))
    policy = small(algorithm, make, policy_kwargs={"normalize_observations": True}).learn(64).policy
    normalizer = policy.normalizer or policy.groups[0].normalizer
    assert 0.15 < normalizer.parts[0].variance[0].sqrt() < 0.45  # That of a uniform number is 0.29.


@pytest.mark.parametrize(("side", "largest"), [(7, 10), (36, 10 / 255)])
def test_a_normalising_policy_divides_an_image_by_255_but_not_a_small_grid_of_symbols(side, largest):
    grid = spaces.Box(0, 255, (side, side, 3), np.uint8)
    policy = StatefulPPO("RecurrentPolicy", Noise(grid), policy_kwargs={"normalize_observations": True}).policy
    with policy.pi_features_extractor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].max())):
        seen = []
        policy.predict(np.full(grid.shape, 10, np.uint8))
    assert float(seen[0]) == pytest.approx(largest)
    assert (policy.normalizer is not None) == (side == 7)


def test_a_list_names_the_keys_to_normalise():
    observations = gym.spaces.Dict(near=spaces.Box(-1, 1, (2,)), far=FAR)
    model = small(StatefulPPO, lambda: Noise(observations), policy_kwargs={"normalize_observations": ["far"]})
    assert model.learn(16).policy.normalizer.keys == ["far"]
    with pytest.raises(ValueError, match="normalize_observations names"):
        small(StatefulPPO, lambda: Noise(observations), policy_kwargs={"normalize_observations": ["fra"]})
