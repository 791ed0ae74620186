"""Who plays against the learner, and how strong each player is."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

from sb3_stateful import MADDPG, MAPPO, evaluate_agents, rate_players
from tests.algorithms import tiny
from tests.maddpg.games import Game, Mixed, vectorised
from tests.mappo.games import Script, team
from tests.training import collect

ORDER = "ab" * 4


class Bids(Script):
    """The player who bids 1 more often wins."""

    def __init__(self):
        super().__init__(ORDER)

    def pay(self, action):
        return {agent: action * (1 if agent == self.agent_selection else -1) for agent in "ab"}


def games_in(model):
    """Each finished game's moves, as `[n_games, n_turns, 2]`."""
    by_env = ([action for _, action in env.unwrapped.parallel_env.moves] for env in model.get_env().envs)
    return np.concatenate([np.reshape(moves[: len(moves) // 8 * 8], (-1, 4, 2)) for moves in by_env])


def always(model, action):
    model.policy.groups[0].action_net.bias.detach()[:] = 50 * torch.eye(2)[action]


def with_two_snapshots(n_steps):
    """The first always bids 0 and the second always 1, as does the learner."""
    options = {"snapshot_share": 1, "snapshot_interval": 1, "share_parameters": True, "learning_rate": 0}
    model = team(Bids, 4, n_steps=n_steps, **options)
    for action in (0, 1):
        always(model, action)
        model.learn(1, reset_num_timesteps=False)
    model.snapshot_interval = 10**6
    return model


def test_a_snapshot_stays_for_a_whole_game_through_rollouts_and_a_save():
    model = with_two_snapshots(n_steps=3)
    for _ in range(3):
        model.learn(132, reset_num_timesteps=False).save(file := io.BytesIO())
        model = MAPPO.load(file, model.get_env(), force_reset=False)
    games = games_in(model).reshape(4, -1, 4, 2)[:, 1:].reshape(-1, 4, 2)  # The learner changed in the first.
    assert (games == games[:, :1]).all() and set(games.min((1, 2))) == {0, 1}


def test_a_snapshot_that_wins_more_is_drawn_more_and_the_rating_rises_against_a_weak_one():
    model = with_two_snapshots(n_steps=8)
    model.learn(32 * 150, reset_num_timesteps=False)
    weak, level = model._snapshots.kept
    assert weak.conceded > 0.8 and level.conceded == pytest.approx(0.5)
    assert (games_in(model).min((1, 2)) == 0).mean() < 0.3
    model.logger.dump = lambda *_, **__: None
    model.dump_logs()
    assert model.logger.name_to_value["self_play/rating"] > 10


def test_a_snapshot_starts_each_game_with_fresh_memory():
    model = team(Bids, 2, "RecurrentPolicy", n_steps=8, snapshot_share=1, share_parameters=True)
    collect(model)
    first = model.collector.record.state.groups[0].actor[0].clone()
    collect(model)
    assert first.abs().sum(1).all() and torch.allclose(first, model.collector.record.state.groups[0].actor[0])


def test_snapshots_are_players_with_the_weights_of_their_time():
    model = with_two_snapshots(n_steps=8)
    weak, level = model.snapshots
    assert (weak.num_timesteps, level.num_timesteps) == (0, 32)
    ratings = rate_players(Bids(), {"weak": weak, "level": level, "now": model}, 4)
    assert ratings.table["now"] == {"weak": (4, 0, 0), "level": (0, 4, 0)} and list(ratings)[-1] == "weak"
    assert team(Bids, fixed_agents={"b": model.snapshots}).learn(12)._n_updates


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG])
def test_one_of_a_list_of_players_is_drawn_for_each_game(algorithm):
    players = [lambda *_, action=action: action for action in range(3)]
    envs = vectorised(lambda: Game(dict.fromkeys("ab", spaces.Discrete(3)), length=4), 2)
    tiny(algorithm, envs, fixed_agents={"b": players}).learn(128)
    games = np.reshape([step["b"] for env in envs.envs for step in env.unwrapped.parallel_env.played], (-1, 4))
    assert (games == games[:, :1]).all() and set(games[:, 0]) == {0, 1, 2}


def test_agents_with_the_same_list_get_the_same_player_and_a_name_without_its_number_means_them_all():
    players = [lambda *_, action=action: action for action in range(3)]
    game = Game(dict.fromkeys(["a", "b_0", "b_1", "b_2"], spaces.Discrete(4)), length=2)
    model = tiny(MAPPO, vectorised(lambda: game, 1), fixed_agents={"b_2": lambda *_: 3, "b": players}).learn(48)
    assert {(step["b_0"], step["b_1"], step["b_2"]) for step in game.played} == {(each, each, 3) for each in range(3)}
    model.save(file := io.BytesIO())
    assert MAPPO.load(file, fixed_agents={"b": "random"}).players().keys() == {"b_0", "b_1", "b_2"}


def test_a_model_is_rated_by_its_own_actor_in_the_seat_of_its_training_opponent():
    model = team(Bids, share_parameters=True, fixed_agents={"b": lambda *_: 0})
    always(model, 1)
    assert rate_players(Bids(), {"model": model, "zero": lambda *_: 0}, 4).table["model"]["zero"] == (4, 0, 0)
    with pytest.raises(ValueError, match="play 'b' never learned"):
        rate_players(Bids(), {"model": team(Bids, fixed_agents={"b": "random"}), "random": "random"})


class Duel(Game):
    """Each names its rating, and wins with Elo's chance. The first seat has an edge, which must cancel."""

    def __init__(self):
        super().__init__(dict.fromkeys("ab", spaces.Box(0, 3000, (1,))), length=1)

    def rewards(self, actions):
        lead = actions["a"].item() - actions["b"].item() + 30
        result = 1.0 if self.rng.random() < 1 / (1 + 10 ** (-lead / 400)) else -1.0
        return {"a": result, "b": -result}


def test_rate_players_recovers_known_strengths():
    strengths = {"middling": 950, "strong": 1250, "weak": 800}
    players = {name: lambda *_, rating=rating: [rating] for name, rating in strengths.items()}
    ratings = rate_players(vectorised(Duel, 3), players, 700)
    assert ratings == pytest.approx(strengths, abs=25) and list(ratings) == ["strong", "middling", "weak"]
    assert all(sum(results) == 700 for row in ratings.table.values() for results in row.values())


def test_a_player_who_never_loses_has_the_rating_of_one_more_drawn_game():
    ratings = rate_players(Bids(), {"one": lambda *_: 1, "zero": lambda *_: 0}, 5)
    assert ratings["one"] - ratings["zero"] == pytest.approx(400 * np.log10(5.5 / 0.5))


@pytest.mark.parametrize(
    ("env", "players", "message"),
    [
        (Bids, {"a": "random"}, "at least two"),
        (Bids, {"a": "random", "b": "best.zip"}, "must be 'random'"),
        (Mixed, {"a": "random", "b": "random"}, "two sides"),
    ],
)
def test_a_mistake_in_a_round_robin_is_named(env, players, message):
    with pytest.raises(ValueError, match=message):
        rate_players(env(), players)


def test_deterministic_players_in_a_game_without_chance_are_said_to_play_one_game():
    model = MAPPO("MlpPolicy", tictactoe_v3.env(), seed=0)
    with pytest.warns(UserWarning, match="same game"):
        returns = evaluate_agents(model, tictactoe_v3.env(), 5)
    assert returns.n_distinct == 1 and "1 distinct game" in str(returns)
    assert evaluate_agents(model, tictactoe_v3.env(), 5, deterministic=False).n_distinct == 5
