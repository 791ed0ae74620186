import gymnasium as gym
import numpy as np
import pytest

from benchmarks.envs import MaskedMineSweeper, minigrid_memory, popgym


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
