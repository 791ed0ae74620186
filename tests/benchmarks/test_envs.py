import numpy as np
import pytest
from mpe2 import simple_spread_v4
from pettingzoo.classic import connect_four_v3

from benchmarks.board_games import searches, takes_and_blocks
from benchmarks.envs import mujoco_no_vel
from benchmarks.spread import Spread


def after(columns):
    game = connect_four_v3.raw_env()
    game.reset()
    for column in columns:
        game.step(int(column))
    return game.observe(game.agent_selection), {}


@pytest.mark.parametrize(
    ("player", "moves", "best"),
    [
        (takes_and_blocks, "010101", {0}),  # Winning comes before blocking.
        (takes_and_blocks, "06162", {3}),
        (searches, "2233", {1, 4}),  # Three in a row with both ends open
        (searches, "223", {1, 4}),
    ],
)
def test_the_scripted_opponents_find_the_forced_move(player, moves, best):
    assert {player(*after(moves)) for _ in range(8)} <= best


@pytest.mark.parametrize(("name", "n_positions"), [("Hopper-v5", 5), ("Walker2d-v5", 8)])
def test_an_env_without_velocities_shows_the_positions_alone(name, n_positions):
    pytest.importorskip("mujoco")
    env = mujoco_no_vel(name)
    obs, _ = env.reset(seed=0)
    np.testing.assert_equal(obs[:n_positions], env.unwrapped.data.qpos[1:])
    assert env.unwrapped.data.qvel.all() and not obs[n_positions:].any()


@pytest.mark.parametrize("is_continuous", [False, True])
def test_the_quick_spread_equals_the_stock_one(is_continuous):
    ours = Spread(is_continuous)
    stock = simple_spread_v4.parallel_env(continuous_actions=is_continuous)
    rng = np.random.default_rng(0)
    n_collisions = 0
    for seed in range(10):
        steps = [(ours.reset(seed)[:1], stock.reset(seed)[:1])]
        while stock.agents:
            chosen = rng.random((3, 5), np.float32) if is_continuous else rng.integers(5, size=3).tolist()
            actions = dict(zip(stock.agents, chosen, strict=True))
            steps.append((ours.step(actions)[:4], stock.step(actions)[:4]))
            n_collisions += len(set(steps[-1][1][1].values())) > 1
        for given, expected in steps:
            for part, expected_part in zip(given, expected, strict=True):
                np.testing.assert_allclose([*part.values()], [*expected_part.values()], atol=1e-4)
        assert not ours.agents
    assert n_collisions
