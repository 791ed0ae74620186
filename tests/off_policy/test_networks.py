import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.utils import prune

from sb3_stateful import MADDPG, StatefulDQN
from tests.envs import Noise


@pytest.mark.parametrize("shape", [(36, 40, 3), (3, 36, 40)])
@pytest.mark.parametrize("key", [None, "image"])
def test_predict_takes_an_image_with_its_channels_first_or_last(shape, key):
    space = spaces.Box(0, 255, shape, np.uint8)
    model = StatefulDQN("RecurrentPolicy", Noise(spaces.Dict({key: space}) if key else space), buffer_size=10)
    image = space.sample()
    other = image.transpose((2, 0, 1) if shape[2] == 3 else (1, 2, 0))
    states = [model.predict({key: each} if key else each)[1] for each in (image, other, other[None])]
    np.testing.assert_equal(states[1:], [states[0]] * 2)


def test_attention_sees_as_far_as_replay_trains_it_or_warns():
    model = StatefulDQN("RecurrentPolicy", Noise(), burn_in=5, bptt_steps=4, policy_kwargs={"core": "attention"})
    assert model.agent_actor("agent").initial_state(1)[0].shape == (1, 8)
    with pytest.warns(UserWarning, match="never trained"):
        MADDPG("RecurrentPolicy", Noise(), policy_kwargs={"core": "attention"})


def test_a_target_follows_its_source_through_replacement_and_pruning():
    policy = StatefulDQN("MlpPolicy", Noise()).policy
    source = policy.action_net
    target = policy.target.policy.action_net
    changes = [
        lambda: source.weight.data.normal_(),
        lambda: setattr(source.weight, "data", torch.randn_like(source.weight)),
        lambda: setattr(source, "weight", torch.nn.Parameter(torch.randn(3, 64))),
        lambda: prune.l1_unstructured(source, "weight", 0.5),
    ]
    for change, tau in zip(changes, (1.0, 0.25, 0.75, 0.5), strict=True):
        change()
        expected = (1 - tau) * target.weight + tau * source.weight.detach()
        policy.target.move(tau)
        torch.testing.assert_close(target.weight, expected)
