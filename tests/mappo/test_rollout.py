"""What MAPPO learns from, against the formulas and against StatefulPPO."""

import copy
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, MAPPO, MultiAgentEnv, StatefulPPO, evaluate_agents
from sb3_stateful.diagnostics import speed_report, spike_report
from sb3_stateful.export import export_torch
from sb3_stateful.training.rollouts import values_of
from tests.envs import Noise, Recall
from tests.grids import in_turns
from tests.maddpg.games import Mixed, WithState, box
from tests.mappo.games import HiddenCue, Script, play, team
from tests.off_policy.test_learning import SMALL_CNN, Screens
from tests.training import assert_close, collect, logged, weights

pytestmark = pytest.mark.filterwarnings("ignore:The spiking layer", "ignore:Feature")


def advantages(rewards, values, last_value, gamma=0.5, lam=0.75):
    errors = np.array(rewards) + gamma * np.array([*values[1:], last_value]) - values
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]


def value(model, player, t):
    policy = model.policy.groups[player]
    return values_of(policy, np.float32([[t, player]]), policy.initial_state(1)).item()


@pytest.mark.parametrize("truncates", [False, True])
def test_returns_and_advantages_of_a_scripted_game_are_the_formulas(truncates):
    settings = {"n_steps": 5, "gamma": 0.5, "gae_lambda": 0.75, "centralized_critic": False}
    model = team(partial(Script, "abbab", truncates), **settings)
    # a moves at steps 0 and 3, and b at 1, 2 and 4. What b gets before its first move belongs to no move.
    expected = ([0, 3], [1 + 2 + 4, 8 + 16]), ([1, 2, 4], [-3, -9 - 27, -81])
    for player, (buffer, (steps, rewards)) in enumerate(zip(collect(model).buffers, expected, strict=True)):
        values = [value(model, player, t) for t in steps]
        worked_out = advantages(rewards, values, value(model, player, 5) * truncates)
        assert buffer.observations[buffer.played].tolist() == [[t, player] for t in steps]
        np.testing.assert_allclose(buffer.advantages[buffer.played], worked_out, rtol=1e-5)
        np.testing.assert_allclose(buffer.returns[buffer.played], np.add(worked_out, values), rtol=1e-5)


@pytest.mark.parametrize("n_steps", [1, 2, 3, 7])
def test_every_move_is_learned_from_once_with_all_its_reward_wherever_rollouts_end(n_steps):
    model, rewards = team(partial(Script, "abbab"), n_steps=n_steps), [[], []]
    for _ in range(210 // n_steps):
        for seen, buffer in zip(rewards, collect(model).buffers, strict=True):
            seen += buffer.rewards[buffer.played].tolist()
    assert rewards == [[7, 24] * 42, [-3, -36, -81] * 42]


def test_a_player_that_leaves_early_is_paid_until_then_and_the_other_plays_on():
    game = partial(Script, "abaa", leaves={"b": 2})
    model = team(game, n_steps=4)
    assert [each.rewards[each.played].tolist() for each in collect(model).buffers] == [[3, 4, 8], [-3]]
    assert (
        play(model, game()) == {"a": 15, "b": -4} == {a: r.item() for a, r in evaluate_agents(model, game(), 1).items()}
    )


@pytest.mark.parametrize("policy", ["RecurrentPolicy", "SpikingPolicy"])
@pytest.mark.parametrize("game", [HiddenCue, partial(WithState, lives={"mover_1": (1, 3)}, truncated=["mover_1"])])
def test_the_update_replays_each_agents_own_moves_from_its_own_memory(game, policy):
    shared = [["a", "b"]] if game is HiddenCue else True
    options = {"share_parameters": shared, "learning_rate": 0, "bptt_steps": 2, "batch_size": None, "n_steps": 7}
    model = team(game, 3, policy, {"ortho_init": False}, **options)
    for _ in range(4):
        assert logged(model.learn(1, reset_num_timesteps=False), "train/replay_error") < 1e-6
    assert speed_report(model).compiled == {"acting": True, "update": True}


def test_memory_advances_only_on_an_agents_own_turns_and_no_actor_sees_another():
    model = team(Script, 1, "RecurrentPolicy", share_parameters=[["a", "b"]])
    _, first = model.predict_agents({"a": np.float32([1, 0])})
    _, second = model.predict_agents({"b": np.float32([2, 1])}, state=first)
    _, alone = model.predict_agents({"b": np.float32([2, 1])})
    assert first[0].any() and not first[1].any()
    np.testing.assert_array_equal(second, (first[0], alone[1]))
    env, states = MultiAgentEnv(Script()), []
    for others in (0, 5):
        row = env.reset()[0]
        row[2:4] = others
        states.append(model.predict(row, second, episode_start=[True])[1])
    np.testing.assert_array_equal(*states)
    assert not states[0][1].any()  # b forgets the last episode although it has not moved yet.


def test_an_absent_agents_rows_count_in_no_mean():
    model = team(partial(Mixed, lives={"chooser": (1, 3)}), 2, n_steps=10, batch_size=None, normalize_advantage=False)
    buffer = collect(model).buffers[2]
    model.train()
    assert buffer.played.sum() == 8
    assert logged(model, "train/policy_gradient_loss/chooser") == pytest.approx(
        -buffer.advantages[buffer.played].mean(), 1e-4
    )


@pytest.mark.parametrize(
    ("policy", "env"),
    in_turns(["MlpPolicy", "RecurrentPolicy", "SpikingPolicy"], [Recall, partial(Noise, None, box(2), truncates=True)]),
)
def test_with_one_agent_the_updates_are_stateful_ppos(policy, env):
    networks = {"net_arch": [8], "activation_fn": "tanh", "normalize_values": False, "normalize_observations": True}
    networks |= {} if policy == "MlpPolicy" else {"lstm_hidden_size": 8, "skip_connection": False}
    networks |= {"core": "gru"} if policy == "RecurrentPolicy" else {}
    settings = {"n_steps": 8, "batch_size": 8, "bptt_steps": 4, "n_epochs": 2, "learning_rate": 1e-3, "ent_coef": 0.01}
    settings |= {"gamma": 0.9, "gae_lambda": 0.8, "seed": 0, "device": "cpu"}
    ours, theirs = (
        each(policy, make_vec_env(env, 3), policy_kwargs=copy.deepcopy(networks), **settings).learn(72)
        for each in (MAPPO, StatefulPPO)
    )
    assert_close(weights(ours), weights(theirs), 1e-5)
    assert logged(ours, "train/loss") == pytest.approx(logged(theirs, "train/loss"), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "least", "most"), [("RecurrentPolicy", 1, 1), ("MlpPolicy", 0, 0.65)])
def test_a_hidden_cue_needs_memory(policy, least, most):
    settings = {"n_steps": 24, "batch_size": 96, "n_epochs": 4, "learning_rate": 1e-2, "share_parameters": [["a", "b"]]}
    settings["ent_coef"] = 0.02  # With the default, which is for self-play, some seeds stay at guessing.
    model = team(HiddenCue, 16, policy, {"normalize_values": True}, **settings).learn(6000)
    returns = [list(play(model, HiddenCue(), seed).values()) for seed in range(100)]
    assert least <= np.mean(returns) <= most


@pytest.mark.parametrize("centralized", [True, False])
def test_only_a_centralised_critic_reads_the_others(centralized):
    model = team(Mixed, centralized_critic=centralized)
    (row, _), values = MultiAgentEnv(Mixed()).reset(), []
    for others in (0, 1):
        row[3:6] = others
        values.append(model.rollout_buffer._values(model.game.observe(row[None]), model.policy.initial_state(1)))
    assert (values[0][0, 0] != values[1][0, 0]) == centralized


@pytest.mark.slow
def test_actors_and_critics_put_images_through_a_cnn():
    model = team(Screens, policy_kwargs=SMALL_CNN, n_steps=4).learn(4)
    assert sum(getattr(each, "in_channels", 0) == 3 for each in model.policy.groups[0].modules()) == 1 + 3


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["mover_1", "dialler"])
def test_an_agent_exports_and_is_measured(agent, tmp_path):
    options = {"ortho_init": False, "normalize_observations": True}
    model = team(Mixed, 2, "RecurrentPolicy", options, share_parameters=True).learn(48)
    export_torch(model, tmp_path / "actor.pt2", agent=agent)  # It checks itself against predict.
    assert spike_report(team(Mixed, 1, "SpikingPolicy"), Mixed(), 2, agent=agent).n_actions == 10


def test_maddpg_names_mappo_for_a_turn_based_game():
    with pytest.raises(ValueError, match=r"turn-based.*Use MAPPO"):
        MADDPG("MlpPolicy", Script())


def test_actions_of_every_kind_reach_the_game():
    actions = {
        "bits": spaces.MultiBinary(3),
        "grid": spaces.Box(2, 3, (2, 2)),
        "dials": spaces.MultiDiscrete([2, 3], start=[4, -1]),
    }
    model = team(partial(Mixed, actions=actions, masks=None), use_sde=True).learn(24)
    assert len(evaluate_agents(model, Mixed(actions=actions, masks=None), 2)["grid"]) == 2
