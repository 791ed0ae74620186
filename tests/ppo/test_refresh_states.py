import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import StatefulPPO
from sb3_stateful.data.chunks import Chunks
from tests.envs import Noise


def trained(core="lstm", **settings):
    env = make_vec_env(lambda: Noise(length=11), 3, seed=0)
    settings = {"n_steps": 14, "bptt_steps": 4, "n_epochs": 3, "learning_rate": 0.02, "seed": 0} | settings
    options = {"core": core, "lstm_hidden_size": 8}
    return StatefulPPO("RecurrentPolicy", env, policy_kwargs=options, **settings).learn(2 * 14 * 3)


@pytest.mark.parametrize("core", ["lstm", "lru"])
@torch.no_grad()
def test_refreshed_states_are_those_of_stepping_through_with_the_new_weights(core):
    with torch.enable_grad():
        model = trained(core)
    buffer, chunks = model.rollout_buffer, Chunks(model.rollout_buffer)
    stepped = [buffer.states[0]]
    observations = torch.tensor(buffer.observations, device=model.device)
    for obs, starts in zip(observations, torch.tensor(buffer.episode_starts), strict=True):
        stepped.append(model.policy.unroll(obs, stepped[-1], starts[None].bool(), None).state)

    assert not torch.allclose(buffer.states[1].actor[0], stepped[4].actor[0], atol=1e-3)
    chunks.refresh_states(lambda block, state: model.policy.unroll(block.observations, state, block.starts, None).state)
    torch.testing.assert_close([block.state for block in chunks.in_time_order()], stepped[::4])


@pytest.mark.parametrize(
    ("settings", "matters"),
    [({}, True), ({"n_epochs": 1}, False), ({"bptt_steps": 14}, False), ({"core": "mlp"}, False)],
)
def test_refreshing_changes_training_only_where_a_state_can_go_stale(settings, matters):
    on, off = (trained(refresh_states=flag, **settings).policy.parameters_to_vector() for flag in (True, False))
    assert (on != off).any() == matters
