"""What is stored grows no faster than what the envs give."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_stateful import MAPPO, StatefulDQN, StatefulPPO
from sb3_stateful.diagnostics import speed_report
from tests.cases.tasks import crowd, small
from tests.envs import Noise


def bytes_in(*holders):
    values = [value for holder in holders for value in vars(holder).values()]
    values += [part for value in values if isinstance(value, dict) for part in value.values()]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


@pytest.mark.parametrize("shares", [True, False])
def test_ten_times_the_agents_take_ten_times_the_rollout(shares):
    def size(n_agents):
        make = crowd([0] * n_agents, spaces.Box(-1, 1, (32,)))
        model = small(MAPPO, make, share_parameters=shares, n_steps=16, n_epochs=1, batch_size=None)
        rollout = model.learn(32).rollout_buffer
        return bytes_in(rollout._views, *rollout.buffers)

    assert 9 < size(20) / size(2) < 11


def test_replay_keeps_an_integer_for_a_discrete_observation():
    replay = StatefulDQN("MlpPolicy", "Taxi-v4", buffer_size=1000).replay_buffer
    assert replay.row_bytes == bytes_in(replay) // 1000 <= 36


@pytest.fixture
def _small_machine(monkeypatch):
    monkeypatch.setattr("sb3_stateful._memory.memory_limit", lambda: 10**7)


@pytest.mark.usefixtures("_small_machine")
def test_a_rollout_that_its_masks_make_too_large_is_refused_at_its_first_step():
    class Wide(Noise):
        def action_masks(self):
            return np.ones(10_000, bool)

    model = small(StatefulPPO, lambda: Wide(action_space=spaces.Discrete(10_000)), n_steps=1000)
    with pytest.raises(ValueError, match=r"a rollout would need .* Lower n_steps"):
        model.learn(1)
    assert model.num_timesteps == 2


@pytest.mark.usefixtures("_small_machine")
def test_a_rollout_that_its_agents_make_too_large_is_refused():
    small(MAPPO, crowd([0] * 2), n_steps=10_000)
    with pytest.raises(ValueError, match=r"a rollout would need .* Lower n_steps"):
        small(MAPPO, crowd([0] * 20), n_steps=10_000)


def test_ten_thousand_masked_actions_stay_compiled_in_the_memory_of_a_few_results():
    class Shelves(Noise):
        def action_masks(self):
            return np.arange(10_000) % 3 == self.t % 3

    env = Shelves(action_space=spaces.Discrete(10_000))
    model = StatefulPPO("MlpPolicy", env, n_steps=512, batch_size=512, n_epochs=2, ent_coef=0.01).learn(512)
    assert speed_report(model).compiled == {"acting": True, "update": True}
    assert model.logger.name_to_value["train/replay_error"] < 1e-5
    sizes = [job._current.plan.memory.n_bytes for job in model.policy.planner._jobs.values()]
    assert max(sizes) < 9 * 4 * 512 * 10_000
