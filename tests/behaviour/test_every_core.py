"""What every algorithm does with every core."""

import copy
import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_stateful import evaluate_policy
from tests.algorithms import TAKE_MASKS, each_algorithm, noise_for, some_pairs, tiny
from tests.envs import MASK_SOURCES, Noise, Recall
from tests.episodes import predicted, random_episode
from tests.fixtures.models import snntorch_net
from tests.grids import covering
from tests.training import weights

pytestmark = pytest.mark.filterwarnings("ignore:The spiking layer", "ignore:Feature")

KNOWN = {"custom_objects": {"snntorch_net": snntorch_net}}


@each_algorithm
@pytest.mark.slow
def test_a_seed_fixes_the_weights_and_another_gives_others(algorithm):
    untrained = weights(tiny(algorithm))
    first, again, other = (weights(tiny(algorithm, seed=seed).learn(16)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other) and not torch.equal(first, untrained)


@some_pairs
def test_a_loaded_model_acts_the_same_and_trains_on_as_if_it_had_not_been_saved(algorithm, core):
    model = tiny(algorithm, noise_for(algorithm, prefers_box=True), core).learn(16)
    model.save(file := io.BytesIO(), include=["replay_buffer"])
    loaded = algorithm.load(file, copy.deepcopy(model.get_env()), device="cpu", force_reset=False, **KNOWN)
    episode = random_episode(model.observation_space, n_steps=6)
    np.testing.assert_array_equal(predicted(loaded, *episode), predicted(model, *episode))
    before = weights(model)
    for each in (model, loaded):
        each.learn(16, reset_num_timesteps=False)
    assert torch.equal(weights(loaded), weights(model)) and not torch.equal(weights(model), before)


@some_pairs
def test_two_calls_of_learn_equal_one(algorithm, core):
    whole = weights(tiny(algorithm, core=core).learn(32))
    assert torch.equal(weights(tiny(algorithm, core=core).learn(16).learn(16, reset_num_timesteps=False)), whole)


@some_pairs
def test_two_state_dicts_can_be_averaged_in_place(algorithm, core):
    first, second = (tiny(algorithm, core=core, seed=seed) for seed in (0, 1))
    mean = (weights(first) + weights(second)) / 2
    theirs = second.policy.state_dict()
    for name, tensor in (averaged := copy.deepcopy(first.policy.state_dict())).items():
        tensor += theirs[name]
        tensor /= 2
    assert len({tensor.data_ptr() for tensor in averaged.values()}) == len(averaged)
    first.policy.load_state_dict(averaged)
    assert torch.equal(weights(first), mean)


@some_pairs
def test_a_policy_saved_alone_acts_the_same(algorithm, core, tmp_path):
    policy = tiny(algorithm, noise_for(algorithm, prefers_box=True), core).learn(16).policy
    policy.save(tmp_path / "policy")
    episode = random_episode(policy.observation_space, n_steps=6)
    loaded = type(policy).load(tmp_path / "policy", "cpu", **KNOWN)
    np.testing.assert_array_equal(predicted(loaded, *episode), predicted(policy, *episode))


@pytest.mark.parametrize(("algorithm", "core", "masks"), covering(TAKE_MASKS, ["gru", "spiking"], MASK_SOURCES))
def test_no_illegal_action_is_played_in_training_or_evaluation(algorithm, core, masks):
    model = tiny(algorithm, lambda: Recall(masks), core).learn(32)
    assert evaluate_policy(model, Recall(masks), 5, False, return_episode_rewards=True, warn=False)[1] == [4] * 5


@each_algorithm
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(4, start=-1), spaces.Discrete(3, start=5)),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2], start=[1, -1])),
        (spaces.MultiBinary(3), spaces.Box(-3, -1, (2,))),
        (spaces.Dict(cell=spaces.Discrete(2), near=spaces.Box(-1, 1, (2, 2))), spaces.Box(0, 1, (1,))),
        (spaces.Box(0, 255, (5, 5, 3), np.uint8), spaces.Discrete(2)),
    ],
    ids=str,
)
def test_it_trains_and_predicts_in_any_spaces(algorithm, observations, actions):
    model = tiny(algorithm, lambda: Noise(observations, actions))
    before = weights(model)
    action, _ = model.learn(16).predict(observations.sample())
    assert actions.contains(action) and not torch.equal(weights(model), before)


@each_algorithm
def test_a_callback_gets_sb3s_events_and_locals_and_can_stop(algorithm):
    events = []

    class Watch(BaseCallback):
        def _on_rollout_start(self):
            events.append("start")

        def _on_rollout_end(self):
            events.append("end")

        def _on_step(self):
            played = [env.unwrapped.actions[-1] for env in self.training_env.envs]
            np.testing.assert_array_equal(self.locals["actions"], played)
            assert {"new_obs", "rewards", "dones", "infos"} <= self.locals.keys()
            return self.num_timesteps < 18

    model = tiny(algorithm).learn(100, Watch())
    assert model.num_timesteps == 18 and events == ["start", "end"] * (len(events) // 2) + ["start"] != ["start"]


@some_pairs
def test_predict_takes_its_own_state_back_under_autocast(algorithm, core):
    model = tiny(algorithm, noise_for(algorithm, prefers_box=True), core)
    obs = model.get_env().reset()
    _, expected = model.predict(obs, deterministic=True)
    with torch.autocast("cpu"):
        _, state = model.predict(obs, deterministic=True)
        actions, _ = model.predict(obs, state, deterministic=True)
    assert all(model.action_space.contains(action) for action in actions)
    assert [(part.shape, part.dtype) for part in state or ()] == [(part.shape, part.dtype) for part in expected or ()]
