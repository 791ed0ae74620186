import numpy as np
import pytest
from gymnasium import spaces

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
