"""Fixed agents, scores by agent, and snapshots."""

import io
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3
from stable_baselines3 import PPO

from sb3_stateful import MADDPG, MAPPO, MATD3, EvalCallback, StatefulPPO, evaluate_agents, evaluate_policy
from tests.algorithms import tiny
from tests.envs import Noise
from tests.maddpg.games import Game, Match, Mixed, box, play, vectorised
from tests.mappo.games import HiddenCue, Script, team
from tests.training import collect, logged

each_algorithm = pytest.mark.parametrize("algorithm", [MAPPO, MADDPG, MATD3])


def played(model, agent):
    return [actions[agent] for env in model.get_env().envs for actions in env.unwrapped.parallel_env.played]


def actor(model, agent):
    return torch.nn.utils.parameters_to_vector(model.policy.of(agent).actor_core.parameters())


def first_legal(_, info):
    return 2 + int(np.argmax(info["action_mask"]))


@each_algorithm
def test_fixed_agents_play_legally_and_do_not_learn(algorithm):
    fixed = {"chooser": first_legal, "dialler": "random", "mover_1": lambda observation, _: [4, 4]}
    model = tiny(algorithm, vectorised(Mixed, 2), fixed_agents=fixed)
    before = {agent: actor(model, agent) for agent in model.agents}
    model.learn(48)
    assert [agent for agent in before if not torch.equal(actor(model, agent), before[agent])] == ["mover_0"]
    assert set(played(model, "chooser")) == {2, 3} and (np.array(played(model, "mover_1")) == 4).all()
    assert len(np.unique(played(model, "dialler"), axis=0)) == 6
    play(model, game := Mixed(), 2)
    assert all(actions["mover_1"].tolist() == [4, 4] for actions in game.played)


def test_replay_holds_what_a_fixed_agent_played_and_critics_do_not_read_it():
    model = tiny(MADDPG, vectorised(Game, 1), fixed_agents={"b": lambda *_: [0.5]}).learn(16)
    assert (model.replay_buffer.actions[model.replay_buffer.acting[..., 1], 1] == 0.5).all()
    inputs, now = model.policy.critic_inputs, model._sample(8).now
    read = inputs.actions(now.encoded[None], now.present)
    assert read[..., 0].any() and not read[..., 1].any()


@each_algorithm
def test_a_file_keeps_who_was_fixed_but_not_their_players(algorithm):
    tiny(algorithm, Mixed(), fixed_agents={"chooser": first_legal, "dialler": "random"}).save(file := io.BytesIO())
    for given in ({}, {"fixed_agents": {"dialler": "random"}}):
        model = algorithm.load(file, Mixed(), **given)
        for use in (
            lambda m=model: m.learn(8),
            lambda m=model: evaluate_agents(m, Mixed()),
            lambda m=model: play(m, Mixed()),
        ):
            with pytest.raises(ValueError, match=r"\['chooser'.*were fixed.*fixed_agents="):
                use()
    model = algorithm.load(file, Mixed(), fixed_agents={"chooser": first_legal, "dialler": "random"}).learn(16)
    assert set(played(model, "chooser")) <= {2, 3}
    before = actor(model := algorithm.load(file, Mixed(), fixed_agents={}), "chooser")
    assert not torch.equal(actor(model.learn(32), "chooser"), before)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"nobody": "random"}, "no agent 'nobody'"),
        ({"a": "model.zip"}, "must be 'random', a model"),
        ({"a": lambda *_: 7}, "chose 7, which is no action"),
        ({"a": lambda *_: None}, "chose None"),
        ({"a": "random", "b": "random"}, "none is left to learn"),
        (["a"], "fixed_agents must be a valid dictionary"),
    ],
)
def test_a_mistake_in_fixed_agents_is_named(fixed, message):
    with pytest.raises(ValueError, match=message):
        team(Script, fixed_agents=fixed).learn(8)


@pytest.mark.parametrize("kind", ["SB3's", "ours", "a team"])
def test_a_model_plays_as_it_does_alone_with_a_memory_for_each_env(kind):
    env, options = Noise(box(2, -9, 9), spaces.Discrete(2)), {"policy_kwargs": {"ortho_init": False}, "seed": 3}
    if kind == "a team":
        player = team(HiddenCue, 1, "RecurrentPolicy", {"ortho_init": False}, seed=3)
    else:
        player = PPO("MlpPolicy", env, **options) if kind == "SB3's" else StatefulPPO("RecurrentPolicy", env, **options)
    calls, name = [], "_own_moves" if kind == "a team" else "predict"
    method = getattr(player, name)
    setattr(player, name, lambda *args, **kwargs: calls.append((args, method(*args, **kwargs))) or calls[-1][1])
    games = vectorised(HiddenCue, 2)
    evaluate_agents(team(HiddenCue), games, 4, fixed_agents={"b": player})
    for index, env in enumerate(games.envs):
        own = calls[index::2]
        moves = [action for agent, action in env.unwrapped.parallel_env.moves if agent == "b"]
        assert moves == [action["b"] if kind == "a team" else action for _, (action, _) in own] and len(moves) == 6
        given = [args[3 if kind == "a team" else 1] for args, _ in own]
        assert all(given[move] is own[move - 1][1][1] for move in (1, 2, 4, 5))
        assert given[3] is None or not np.any(given[3])


class ZeroSum(Match):
    def rewards(self, actions):
        return {"a": 1.0 + actions["b"], "b": -1.0 - actions["b"]}


@each_algorithm
def test_each_side_of_a_zero_sum_game_gets_its_score_and_one_decides_the_best(algorithm, tmp_path):
    model, always = tiny(algorithm, ZeroSum()), {"b": lambda *_: 1}
    returns = evaluate_agents(model, vectorised(ZeroSum, 2), 3, fixed_agents=always)
    assert {agent: each.tolist() for agent, each in returns.items()} == {"a": [2] * 3, "b": [-2] * 3}
    assert evaluate_policy(model, ZeroSum(), 2) == (0, 0)
    for best_for, score in (("b", -2), (["a", "b"], 0), (None, 2)):
        options = {"fixed_agents": always, "best_for": best_for, "best_model_save_path": tmp_path, "verbose": 0}
        callback, records = EvalCallback(ZeroSum(), eval_freq=4, **options), {}
        model.learn(1).set_logger(logger := model.logger)
        logger.dump = lambda *_, to=records, of=logger, **__: to.update(of.name_to_value)
        model.learn(8, callback)
        assert callback.best_mean_reward == score and (records["eval/return/a"], records["eval/return/b"]) == (2, -2)
    assert (tmp_path / "best_model.zip").exists()
    with pytest.raises(ValueError, match="no agent 'c'"):
        model.learn(8, EvalCallback(ZeroSum(), best_for="c"))


def test_a_snapshot_plays_one_side_in_its_share_of_episodes_and_is_saved():
    model = team(Script, 4, snapshot_share=0.5, snapshot_interval=10**6, n_steps=1250, share_parameters=[["a", "b"]])
    bias = model.policy.groups[0].action_net.bias.detach()
    bias[:] = torch.tensor([50.0, 0])
    collect(model)
    bias[:] = torch.tensor([0, 50.0])
    model.save(file := io.BytesIO())
    model = MAPPO.load(file, vectorised(Script, 4))
    (buffer,) = collect(model).buffers
    moves = np.array([action for env in model.get_env().envs for _, action in env.unwrapped.parallel_env.moves])
    episodes, counts = np.unique(moves.reshape(-1, 5), axis=0, return_counts=True)
    assert episodes.tolist() == [[0, 1, 1, 0, 1], [1, 0, 0, 1, 0], [1, 1, 1, 1, 1]]
    assert counts / 1000 == pytest.approx([0.25, 0.25, 0.5], abs=0.07)
    assert buffer.played.sum() == moves.sum() and buffer.actions[buffer.played].all()


def test_snapshots_are_taken_at_the_interval_up_to_their_number_and_need_two_sides():
    options = {"snapshot_share": 0.5, "snapshot_interval": 24}
    assert len(team(Script, **options).learn(120).snapshots) == 5
    assert len(team(Script, n_snapshots=3, **options).learn(120).snapshots) == 3
    with pytest.raises(ValueError, match="needs a game with two sides"):
        team(Mixed, **options)


def test_tic_tac_toe_trains_as_pettingzoo_gives_it():
    model = MAPPO("MlpPolicy", tictactoe_v3.env(), n_steps=64, share_parameters=True, seed=0).learn(64)
    returns = evaluate_agents(model, tictactoe_v3.env(), 20, False, {"player_2": "random"})
    assert (returns["player_1"] == -returns["player_2"]).all() and logged(model, "train/replay_error") < 1e-6


def test_a_score_that_is_always_0_gets_a_warning():
    model = MAPPO("MlpPolicy", tictactoe_v3.env(), n_steps=16, batch_size=16, n_epochs=1, seed=0)
    with pytest.warns(UserWarning, match="returns cancel"):
        model.learn(16, EvalCallback(tictactoe_v3.env(), eval_freq=16, deterministic=False, verbose=0))
    check = EvalCallback(tictactoe_v3.env(), eval_freq=16, best_for=np.array(["player_1"]), verbose=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*returns cancel")
        model.learn(16, check)


def test_mistakes_in_a_turn_based_game_are_named():
    game = tictactoe_v3.env()
    model = MAPPO("MlpPolicy", game)
    with pytest.raises(ValueError, match="whose turn it is"):
        model.predict_agents({agent: game.observe(agent) for agent in game.agents})
    with pytest.raises(ValueError, match="give what load returns"):
        evaluate_agents(model, game, 1, fixed_agents={"player_1": model.policy})
    with pytest.raises(ValueError, match="n_eval_episodes"):
        evaluate_agents(model, game, 0)


def test_a_turn_based_game_explores_more_by_default():
    assert [MAPPO("MlpPolicy", game).ent_coef for game in (tictactoe_v3.env(), Mixed())] == [0.15, 0.01]
