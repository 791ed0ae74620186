from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_stateful import MaskInObservation, evaluate_policy
from tests.envs import Noise, Recall
from tests.training import collect, logged, small_model, weights


def with_mask(mask, action_space=None):
    return lambda: ActionMasker(Noise(action_space=action_space), lambda _: mask)


def true_masks(seed, n_steps):
    """Recall's masks do not depend on the actions, so they can be had without a model."""
    env, masks = Recall(None), []
    env.reset(seed=seed)
    for _ in range(n_steps):
        masks.append(env.mask)
        if env.step(0)[2]:
            env.reset()
    return masks


@pytest.mark.parametrize("vectorise", ["dummy", "subprocess", "normalize"])
@pytest.mark.parametrize("source", ["method", "info", "observation"])
def test_every_source_gives_the_true_masks_and_they_are_replayed(source, vectorise):
    makers = [partial(Recall, source)] * 2
    env = SubprocVecEnv(makers, "fork") if vectorise == "subprocess" else DummyVecEnv(makers)
    if vectorise == "normalize":
        env = VecNormalize(env, norm_obs_keys=["cue"] if source == "observation" else None)
    model = small_model(env).learn(32)
    assert np.array_equal(model.rollout_buffer.action_masks, np.stack([true_masks(0, 16), true_masks(1, 16)], 1))
    assert logged(model, "train/replay_error") < 1e-6
    assert 0 <= evaluate_policy(model, env, 9, deterministic=False, warn=False)[0] <= 1  # an illegal action raises
    env.close()


def test_taxi_never_takes_a_masked_action():
    name = max(name for name in gym.registry if name.startswith("Taxi-"))
    buffer = collect(small_model(lambda: gym.make(name, max_episode_steps=5), n_steps=32))
    taxi = gym.make(name).unwrapped
    expected = np.array([taxi.action_mask(state) for state in buffer.observations.ravel()], bool)
    assert np.array_equal(buffer.action_masks.reshape(-1, 6), expected)
    assert np.take_along_axis(expected, buffer.actions.reshape(-1, 1), 1).all()


@pytest.mark.parametrize(
    ("space", "per_axis", "legal"),
    [
        (spaces.MultiDiscrete([2, 3]), [[0, 1], [1, 0, 1]], {(1, 0), (1, 2)}),
        (spaces.MultiDiscrete([2, 2], start=[5, -1]), [[0, 1], [1, 1]], {(6, -1), (6, 0)}),
        (spaces.MultiBinary(3), [[1, 0], [0, 1], [1, 1]], {(0, 1, 0), (0, 1, 1)}),
    ],
)
@pytest.mark.slow
def test_any_form_of_a_mask_allows_just_the_legal_actions(space, per_axis, legal):
    flat, results = np.concatenate(per_axis), []
    for mask in (per_axis, tuple(map(np.int8, per_axis)), flat.tolist(), flat.astype(bool), flat.astype(float)):
        model = small_model(with_mask(mask, space), 1, ent_coef=0.1).learn(32)
        assert {tuple(action) for action in model.env.get_attr("actions")[0]} == legal
        assert tuple(model.predict(np.zeros(3), action_masks=mask)[0]) in legal
        results.append(weights(model))
    assert all(result.equal(results[0]) for result in results)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 0, 0], "env 1 has no legal action"),
        ([0, 0, -np.inf], "env 1.*additive"),
        ([1, 0, np.nan], "env 1.*only 0 and 1"),
        ([1, 1], r"env 1.*width 3.*\(2,\)"),
        (None, "env 1.*None"),
    ],
)
def test_a_bad_mask_names_its_env_and_changes_no_weight(mask, message):
    model = small_model(DummyVecEnv([with_mask([1, 1, 1]), with_mask(mask)]))
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        model.learn(32)
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros((2, 3)), action_masks=[[1, 1, 1], mask])
    assert weights(model).equal(before)


def test_masks_of_the_wrong_layout_are_refused():
    with pytest.raises(ValueError, match="transposed"):
        small_model().predict(np.zeros((2, 3)), action_masks=np.ones((3, 2)))
    with pytest.raises(ValueError, match="env 0 has no legal action on axis 1"):
        small_model(with_mask([1, 1, 0, 0], spaces.MultiDiscrete([2, 2]))).learn(1)


def test_masks_cannot_serve_box_actions():
    model = small_model(with_mask([1], spaces.Box(-1, 1, (1,))))
    with pytest.raises(ValueError, match=r"Box actions cannot be masked.*use_masking=False"):
        model.learn(1)
    assert model.learn(1, use_masking=False).num_timesteps == 32
    with pytest.raises(ValueError, match="Action masks need Discrete"):
        model.predict(np.zeros(3), action_masks=[1])


def test_a_normalised_mask_is_refused():
    model = small_model(VecNormalize(make_vec_env(partial(Recall, "observation"), 2)))
    with pytest.raises(ValueError, match=r"norm_obs_keys=\['cue'\]"):
        model.learn(32)
    with pytest.raises(ValueError, match="norm_obs_keys"):
        model.predict(model.env.reset())


@pytest.mark.parametrize("call", ["reset", "step"])
def test_a_mask_in_only_some_infos_is_refused(call):
    class Forgetful(gym.Wrapper):
        pass

    setattr(Forgetful, call, lambda self, *args, **kwargs: (*getattr(self.env, call)(*args, **kwargs)[:-1], {}))
    with pytest.raises(ValueError, match=f"missing after {call}"):
        small_model(lambda: Forgetful(Recall("info", strict=False))).learn(32)


def test_a_file_remembers_that_its_model_needs_masks(tmp_path):
    model = small_model(Recall).learn(32)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained with action masks"):
        type(model).load(tmp_path / "model").predict(np.zeros(5))


@pytest.mark.parametrize("source", ["method", "info", "observation"])
def test_masking_can_be_switched_off(source):
    with pytest.raises(AssertionError, match="illegal action"):
        small_model(partial(Recall, source)).learn(32, use_masking=False)
    with pytest.raises(AssertionError, match="illegal action"):
        evaluate_policy(small_model(partial(Recall, source)), Recall(source), warn=False, use_masking=False)


def test_a_model_trained_without_masking_ignores_the_mask_in_its_observation():
    model = small_model(partial(Recall, "observation", strict=False)).learn(32, use_masking=False)
    obs = {"cue": np.zeros((100, 5)), "action_mask": np.eye(6)[[0] * 100]}
    assert len(set(model.predict(obs)[0])) > 1


@pytest.mark.parametrize("source", ["method", "info"])
def test_the_wrapper_moves_the_mask_into_the_observation(source):
    check_env(MaskInObservation(Recall(source, strict=False)), skip_render_check=True)
    buffer = collect(small_model(lambda: MaskInObservation(Recall(source)), 1))
    assert np.array_equal(buffer.observations["action_mask"][:, 0], true_masks(0, 16))
    assert buffer.observations["observation"].shape == (16, 1, 5)


def test_the_wrapper_needs_a_mask():
    with pytest.raises(ValueError, match="found no mask"):
        MaskInObservation(Noise()).reset()
