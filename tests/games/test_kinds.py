"""Gymnasium envs with a list of rewards, and VMAS, as they come."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, MAPPO, MATD3, EvalCallback, MultiAgentEnv, StatefulPPO, evaluate_agents
from sb3_stateful.envs.batched import as_vec_env
from tests.algorithms import tiny
from tests.training import collect

each_algorithm = pytest.mark.parametrize("algorithm", [MAPPO, MADDPG, MATD3])


class Pair(gym.Env):
    """Each agent sees the step, and is paid its action plus 10 times its index. The second ends after one step."""

    observation_space = spaces.Tuple([spaces.Box(0, 9, (1,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return (np.zeros(1, np.float32),) * 2, {"action_mask": [[0, 1], [0, 0, 1]]}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        observations = (np.full(1, self.t, np.float32),) * 2
        info = {"action_mask": [[0, 1], [0, 0, 1]]}
        return observations, [action[0], action[1] + 10], [self.t == 3, True], False, info


class OneAgent(Pair):
    def step(self, action):
        return super().step(action)[0], 1.0, self.t == 3, False, {}

    def reset(self, **options):
        return super().reset(**options)[0], {}


@each_algorithm
def test_a_list_of_rewards_makes_a_game_with_each_agents_own_mask_reward_and_ending(algorithm):
    model = tiny(algorithm, Pair()).learn(16, EvalCallback(Pair(), eval_freq=8, verbose=0))
    with pytest.warns(UserWarning, match="same game"):
        returns = evaluate_agents(model, Pair(), 2)
    assert {agent: each.tolist() for agent, each in returns.items()} == {"agent_0": [3, 3], "agent_1": [12, 12]}


def test_a_vec_env_that_hides_the_agents_is_refused():
    counted = type("Counted", (Pair,), {"n_agents": 2})
    with pytest.raises(ValueError, match="Wrap each env in MultiAgentEnv"):
        MAPPO("MlpPolicy", make_vec_env(counted, 2))


def test_tuples_with_one_reward_are_one_agents():
    assert MAPPO("MlpPolicy", OneAgent()).agents == ["agent"]
    with pytest.raises(ValueError, match="rewards for each of its 2 agents"):
        MAPPO("MlpPolicy", MultiAgentEnv(OneAgent()), n_steps=4).learn(4)


@pytest.mark.parametrize(
    ("package", "name", "limit"), [("lbforaging", "Foraging-8x8-2p-2f-v3", 50), ("rware", "rware-tiny-2ag-v2", 500)]
)
@pytest.mark.filterwarnings("ignore:.*The reward returned")
def test_the_fields_benchmarks_train_from_their_ids(package, name, limit):
    pytest.importorskip(package)
    model = MAPPO.recommended("MlpPolicy", name, 2, n_steps=8).learn(16)
    assert model.agents == ["agent_0", "agent_1"] and len(model.policy.groups) == 1 and model._n_updates
    assert model.gamma == pytest.approx(1 - 5 / limit)
    model.save(file := io.BytesIO())
    assert MAPPO.load(file, name).n_envs == 2
    with pytest.raises(ValueError, match="Use MAPPO"):
        StatefulPPO("MlpPolicy", name)


def vmas_env(scenario="navigation", **options):
    return pytest.importorskip("vmas").make_env(scenario, **{"num_envs": 3, "max_steps": 4, "n_agents": 2} | options)


@pytest.mark.parametrize(
    "options", [{}, {"continuous_actions": False, "dict_spaces": True, "terminated_truncated": True}]
)
def test_vmas_gives_what_its_own_step_does(options):
    ours = as_vec_env(vmas_env(**options))
    ours.seed(5)
    rows = ours.reset()
    theirs = vmas_env(**options | {"dict_spaces": False})
    np.testing.assert_array_equal(rows[:, :-2] if not options else rows[:, :36], torch.cat(theirs.reset(seed=5), 1))
    for step in range(4):
        actions = theirs.get_random_actions()
        rows, means, dones, infos = ours.step(np.column_stack(actions))
        observations, rewards, *_ = theirs.step(actions)
        np.testing.assert_array_equal([info["rewards"] for info in infos], torch.stack(rewards, 1))
        seen = np.array([info.get("terminal_observation", row) for info, row in zip(infos, rows, strict=True)])
        np.testing.assert_array_equal(seen[:, :36], torch.cat(observations, 1))
        assert dones.tolist() == [step == 3] * 3 and means == pytest.approx(sum(rewards) / 2)
    assert all(info["TimeLimit.truncated"] and info["truncations"].all() for info in infos)
    assert not np.array_equal(rows[:, :36], seen[:, :36])


def test_a_world_of_vmas_that_terminates_is_reset_alone_and_does_not_bootstrap():
    worlds = vmas_env(max_steps=100)
    worlds.scenario.done = lambda: worlds.steps >= torch.tensor([2, 99, 3])
    model = MAPPO("MlpPolicy", worlds, n_steps=5, gamma=1, gae_lambda=1, policy_kwargs={"normalize_values": False})
    buffer = collect(model).buffers[0]
    assert worlds.steps.tolist() == [1, 5, 2]
    assert buffer.episode_starts[:5].T.tolist() == [[1, 0, 1, 0, 1], [1, 0, 0, 0, 0], [1, 0, 0, 1, 0]]
    assert buffer.returns[0, 0] == pytest.approx(buffer.rewards[:2, 0].sum(), abs=1e-6)


@each_algorithm
def test_vmas_trains_with_one_call_for_all_worlds_and_with_a_fixed_agent(algorithm):
    worlds = vmas_env()
    calls = []
    worlds.step = lambda actions, step=worlds.step: calls.append(actions) or step(actions)
    fixed = {"agent_1": lambda observation, _: observation[:2].clip(-1, 1) / 2}
    model = tiny(algorithm, worlds, fixed_agents=fixed).learn(24)
    assert len(calls) == 8 and model._n_updates and len(model.ep_info_buffer) == 6
    assert evaluate_agents(model, vmas_env(), 3).n_distinct == 3
