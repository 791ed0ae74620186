import gymnasium as gym
import numpy as np
import pytest
from mpe2 import simple_spread_v4

from benchmarks.envs import MaskedMineSweeper, minigrid_memory, popgym
from benchmarks.spread import Spread


@pytest.mark.slow
def test_remembered_minigrid_views_equal_those_drawn_afresh():
    pytest.importorskip("minigrid")
    ours, stock, rng = minigrid_memory(), gym.make("MiniGrid-MemoryS7-v0"), np.random.default_rng(0)
    wall, key, ball = 2, 5, 6
    for seed in range(30):
        steps = [(ours.reset(seed=seed), stock.reset(seed=seed))]
        while len(steps) == 1 or not (any(steps[-1][0][2:4]) or len(steps) > 60):
            action = rng.choice(7, p=[0.2, 0.2, 0.4, 0.05, 0.05, 0.05, 0.05])
            steps.append((ours.step(action), stock.step(action)))
        for (view, *outcome), (obs, *expected) in steps:
            assert outcome == expected
            np.testing.assert_equal(view.reshape(7, 7, 3), obs["image"][..., :1] == [wall, key, ball])


def test_masked_minesweeper_shows_only_what_was_tried():
    pytest.importorskip("popgym")
    ours, stock = MaskedMineSweeper(), popgym("MineSweeperEasy")
    for seed in range(10):
        assert ours.reset(seed=seed)[0].tolist() == [1] * 16 + [0] * 48
        stock.reset(seed=seed)
        cells = np.random.default_rng(seed).permutation(16)
        for n_tried, cell in enumerate(cells, 1):
            (obs, *outcome), (count, *expected) = ours.step(cell), stock.step([cell // 4, cell % 4])
            assert outcome == expected and set(np.flatnonzero(ours.action_masks())) == set(cells[n_tried:])
            assert set(np.flatnonzero(obs)) == {*cells[n_tried:], 16 + 3 * cell + count}
            if outcome[1]:
                break


def test_the_quick_spread_equals_the_stock_one():
    ours, stock, rng = Spread(), simple_spread_v4.parallel_env(), np.random.default_rng(0)
    n_collisions = 0
    for seed in range(10):
        steps = [(ours.reset(seed)[:1], stock.reset(seed)[:1])]
        while stock.agents:
            actions = dict(zip(stock.agents, rng.integers(5, size=3).tolist(), strict=True))
            steps.append((ours.step(actions)[:4], stock.step(actions)[:4]))
            n_collisions += len(set(steps[-1][1][1].values())) > 1
        for given, expected in steps:
            for part, expected_part in zip(given, expected, strict=True):
                np.testing.assert_allclose([*part.values()], [*expected_part.values()], atol=1e-4)
        assert not ours.agents
    assert n_collisions
