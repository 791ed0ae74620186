"""Isaac Lab's and ManiSkill's envs, as they come."""

import csv
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import configure

from sb3_stateful import MADDPG, MAPPO, StatefulDQN, StatefulPPO, StatefulSAC, StatefulTD3, evaluate_policy
from sb3_stateful.training.rollouts import values_of
from tests.algorithms import tiny
from tests.simulator_stand_ins import CPUGymWrapper, IsaacLab, ManiSkill, ManiSkillVectorEnv
from tests.training import collect

BOUNDED = spaces.Box(-1, 1, (1,))
MANISKILL = {
    "bare": lambda env: gym.wrappers.OrderEnforcing(env),
    "wrapped": ManiSkillVectorEnv,
    "wrapped, without resets": lambda env: ManiSkillVectorEnv(env, auto_reset=False),
}


def last_row_of_the_log(model, folder):
    model.set_logger(configure(str(folder), ["csv", "log"]))
    model.learn(96)
    model.dump_logs()
    with (folder / "progress.csv").open() as file:
        return {key: float(value) for key, value in list(csv.DictReader(file))[-1].items() if value}


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [(StatefulPPO, {}), (StatefulSAC, {"actions": BOUNDED}), (StatefulDQN, {"actions": spaces.Discrete(2)})],
)
def test_isaac_labs_actor_never_sees_the_critics_group_and_its_log_is_kept(algorithm, actions, device, tmp_path):
    model = tiny(algorithm, gym.wrappers.OrderEnforcing(IsaacLab(3, device, **actions)), device=device)
    log = last_row_of_the_log(model, tmp_path)
    assert log["Episode_Reward/staying_alive_for_a_rather_long_time_2"] == 2 and log["Episode_Termination/fell"] == 4
    assert {episode["l"] for episode in model.ep_info_buffer} == {2, 3, 4}
    model.save(file := io.BytesIO())
    loaded = algorithm.load(file, device="cpu")
    seen = {"policy": np.ones(2)}
    with_secret, _ = model.predict(seen | {"critic": np.full(3, 9.0)}, deterministic=True)
    np.testing.assert_allclose(loaded.predict(seen, deterministic=True)[0], with_secret, atol=1e-5)


def test_unbounded_actions_reach_the_simulator_as_they_were_drawn():
    model = StatefulPPO.recommended("MlpPolicy", env := IsaacLab(), n_steps=16, policy_kwargs={"log_std_init": 3})
    drawn = collect(model).actions
    assert torch.equal(torch.stack(env.taken), drawn) and drawn.abs().max() > 10
    assert model.gamma == 1 - 5 / env.max_episode_length


@pytest.mark.parametrize("algorithm", [StatefulSAC, MADDPG])
def test_an_actor_that_squashes_refuses_unbounded_actions(algorithm):
    with pytest.raises(ValueError, match=r"unbounded action space.*finite bounds"):
        algorithm("MlpPolicy", IsaacLab())


def test_a_teachers_group_is_kept_from_the_actor_too():
    env = IsaacLab()
    env.single_observation_space["undeclared"] = env.single_observation_space["policy"]
    assert set(tiny(StatefulPPO, env).policy.actor_space) == {"policy"}


def test_predict_takes_the_simulators_own_tensors(device):
    model = tiny(StatefulPPO, env := IsaacLab(3, device, spaces.Discrete(3)), device=device)
    masks = torch.eye(3, device=device).bool()
    actions, _ = model.predict(env.reset()[0], None, env.reset_terminated, action_masks=masks)
    assert actions.tolist() == [0, 1, 2]


def test_the_user_may_show_the_actor_every_group():
    model = tiny(StatefulPPO, IsaacLab(), policy_kwargs={"critic_only_keys": []})
    assert set(model.policy.actor_space) == {"policy", "critic"}


@pytest.mark.parametrize("wrapping", MANISKILL)
@pytest.mark.parametrize("algorithm", [MAPPO, StatefulTD3])
def test_maniskills_episodes_end_where_they_should_and_its_metrics_are_logged(algorithm, wrapping, device, tmp_path):
    model = tiny(algorithm, env := MANISKILL[wrapping](ManiSkill(3, device)), device=device)
    log = last_row_of_the_log(model, tmp_path)
    # In 32 steps, worlds 0 and 2 succeed 16 and 8 times, and world 1 runs out of time 10 times.
    assert sorted(episode["l"] for episode in model.ep_info_buffer) == [2] * 16 + [3] * 10 + [4] * 8
    if wrapping != "bare":
        assert log["episode/success_once"] == pytest.approx(24 / 34)
        assert log["episode/episode_len"] == log["rollout/ep_len_mean"]
    assert sorted(evaluate_policy(model, env, 3, return_episode_rewards=True)[1]) == [2, 3, 4]


@pytest.mark.parametrize("wrapping", MANISKILL)
def test_a_time_limit_in_maniskill_bootstraps_from_the_final_observation(wrapping):
    model = tiny(StatefulPPO, MANISKILL[wrapping](ManiSkill()), "mlp", gamma=0.5)
    rollout = collect(model)
    final_value = values_of(model.policy, np.float32([[3, 1]]), model.policy.initial_state(1)).item()
    torch.testing.assert_close(rollout.rewards[2, 1], rollout.actions[2, 1, 0].clamp(-1, 1) + 0.5 * final_value)


def test_one_world_is_a_batch_unless_a_wrapper_shows_it_as_an_env():
    for env in (ManiSkill(1), CPUGymWrapper(ManiSkill(1))):
        model = tiny(StatefulPPO, env).learn(8)
        assert model.observation_space.shape == (2,) and [each["l"] for each in model.ep_info_buffer] == [2] * 4


def test_copies_of_a_batch_are_refused():
    with pytest.raises(TypeError, match="Give that batch itself"):
        StatefulPPO.recommended("MlpPolicy", IsaacLab)
