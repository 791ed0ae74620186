"""How images reach a CNN: in the layout that it wants, and once."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_stateful import StatefulPPO, StatefulSAC, StatefulTD3
from tests.algorithms import noise_for, tiny


class Small(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3 * 7 * 6)
        self.convolution = nn.Conv2d(space.shape[0], 3, 2)

    def forward(self, images):
        return self.convolution(images).flatten(1)


class Viewing(Small):
    def forward(self, images):
        return self.convolution(images).view(len(images), -1)


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulSAC])
@pytest.mark.parametrize("shape", [(1, 8, 7), (3, 8, 7), (8, 7, 3)])
@pytest.mark.parametrize("extractor", [Small, Viewing])
def test_a_cnn_gets_channels_last_unless_it_needs_the_usual_layout_and_gives_the_same(algorithm, shape, extractor):
    env = noise_for(algorithm, spaces.Box(0, 255, shape, np.uint8))
    options = {"features_extractor_class": extractor, "normalize_observations": False}
    policy = tiny(algorithm, env, policy_kwargs=options).learn(16).policy
    seen = []
    policy.features_extractor.convolution.register_forward_hook(lambda _, __, output: seen.append(output))
    images = torch.randint(256, (4, *policy.observation_space.shape), dtype=torch.uint8)
    features = policy.actor_features(images)
    assert seen[-1].is_contiguous() == (extractor is Viewing)
    first = images.movedim(3, 1).contiguous() if images.shape[-1] == 3 else images
    torch.testing.assert_close(features, policy.features_extractor(first / 255))


@pytest.mark.parametrize(("algorithm", "n_passes"), [(StatefulSAC, 3), (StatefulTD3, 2)])
def test_a_shared_cnn_sees_a_batch_once_in_each_loss(algorithm, n_passes):
    """The actor's loss and the critics' each read the present, and SAC's actor reads what follows too."""
    env = noise_for(algorithm, spaces.Box(0, 255, (3, 8, 7), np.uint8))
    options = {"features_extractor_class": Small, "share_features_extractor": True}
    model = tiny(algorithm, env, "mlp", options, **{"policy_delay": 1} if algorithm is StatefulTD3 else {}).learn(16)
    passes = []
    for index, policy in enumerate((model.policy, model.policy.target.policy)):
        policy.features_extractor.register_forward_hook(lambda *_, index=index: passes.append(index))
    model.train(1)
    assert (passes.count(0), passes.count(1)) == (n_passes, 1)


def test_large_batches_that_a_hook_keeps_stay_as_they_were():
    env = noise_for(StatefulPPO, spaces.Box(0, 255, (3, 8, 7), np.uint8))
    policy = tiny(StatefulPPO, env, policy_kwargs={"features_extractor_class": Small}).policy
    batches = np.random.randint(256, size=(5, 2000, 3, 8, 7), dtype=np.uint8)
    kept = []
    policy.features_extractor.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0].numpy()))
    for index, batch in enumerate(batches):
        policy.predict(batch, None, np.ones(len(batch)))
        kept[index] = None if index in (0, 2) else kept[index]
    np.testing.assert_allclose([kept[1], kept[3], kept[4]], batches[[1, 3, 4]] / 255, atol=1e-7)


def test_a_view_that_is_first_reached_late_in_training_gets_the_usual_layout():
    class Late(Small):
        n_calls = 0

        def forward(self, images):
            self.n_calls += 1
            return Viewing.forward(self, images) if self.n_calls > 12 else super().forward(images)

    env = noise_for(StatefulPPO, spaces.Box(0, 255, (3, 8, 7), np.uint8))
    model = tiny(StatefulPPO, env, policy_kwargs={"features_extractor_class": Late}).learn(48)
    assert model.policy.features_extractor.n_calls > 30 and model.logger.name_to_value["train/replay_error"] < 1e-5
