import gymnasium as gym
import pytest
from minigrid.wrappers import DictObservationSpaceWrapper

from sb3_stateful import PreviousActionReward, StatefulDQN, StatefulPPO, evaluate_policy
from sb3_stateful.envs.spaces import unnested

DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"
SMALL = {"n_envs": 2, "n_steps": 8, "n_epochs": 1, "env_kwargs": {"max_steps": 5}}


def door_key():
    return gym.make(DOOR_KEY, max_steps=5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: StatefulPPO.recommended("RecurrentPolicy", DOOR_KEY, **SMALL),
        lambda: StatefulPPO("RecurrentPolicy", door_key(), n_steps=8, batch_size=8, n_epochs=1),
        lambda: StatefulPPO("MlpPolicy", gym.make_vec(DOOR_KEY, 2, max_steps=5), n_steps=8, batch_size=8, n_epochs=1),
        lambda: StatefulDQN("MlpPolicy", door_key(), buffer_size=100, learning_starts=8),
    ],
)
def test_a_fixed_mission_is_left_out_and_raw_observations_still_serve(make, tmp_path):
    model = make().learn(16)
    assert set(model.observation_space) == {"image", "direction"}
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", door_key())
    raw, _ = door_key().reset(seed=0)
    plain = {"image": raw["image"], "direction": raw["direction"]}
    assert loaded.predict(raw, deterministic=True)[0] == model.predict(plain, deterministic=True)[0]
    assert evaluate_policy(loaded, door_key(), 2, return_episode_rewards=True, warn=False)[1] == [5, 5]


def test_our_wrappers_leave_it_out_too():
    model = StatefulPPO.recommended("RecurrentPolicy", DOOR_KEY, wrapper_class=PreviousActionReward, **SMALL).learn(16)
    assert {"image", "direction"} < set(model.observation_space)
    assert "mission" not in model.observation_space.spaces


@pytest.mark.parametrize("env_id", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToObjS4-v0"])
def test_a_mission_that_varies_is_refused_with_the_name_of_a_wrapper_that_keeps_it(env_id):
    with pytest.raises(ValueError, match=r"'mission'.*DictObservationSpaceWrapper"):
        StatefulPPO.recommended("RecurrentPolicy", env_id, **SMALL)
    model = StatefulPPO.recommended("RecurrentPolicy", env_id, wrapper_class=DictObservationSpaceWrapper, **SMALL)
    assert "mission" in model.learn(16).observation_space.spaces


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_no_mission_that_is_left_out_varies():
    envs = [gym.make(name) for name in gym.registry if name.startswith("MiniGrid-") and "WFC" not in name]
    without = [env for env in envs if "mission" not in unnested(env.observation_space).spaces]
    assert len(without) > 30
    for env in without:
        assert len({env.reset(seed=seed)[0]["mission"] for seed in range(4)}) == 1, env.spec.id
