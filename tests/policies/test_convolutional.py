"""The shapes of network that snntorch's tutorials teach."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import snntorch as snn
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.nn import functional

from sb3_stateful import MADDPG, PopSANPolicy, SpikingDQNPolicy, StatefulPPO, evaluate_policy
from sb3_stateful.cores import SnnTorchCore, check_core
from sb3_stateful.diagnostics import spike_report
from tests.algorithms import OFF_POLICY, ON_POLICY
from tests.envs import Noise

IMAGES = spaces.Box(0, 255, (12, 10, 3), np.uint8)


def sequential(_=None, channels=3, pool=nn.MaxPool2d, **neuron):
    neuron = {"beta": 0.5, "threshold": 0.1, "init_hidden": True} | neuron
    return nn.Sequential(
        *(nn.Conv2d(channels, 4, 3), pool(2), snn.Leaky(**neuron)),
        *(nn.Flatten(), nn.LazyLinear(16), snn.Leaky(**neuron, output=True)),
    )


class Functional(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.conv, self.lif = nn.Conv2d(3, 4, 3), snn.Leaky(0.5, threshold=0.1)

    def forward(self, x, mem):
        spk, mem = self.lif(functional.max_pool2d(self.conv(x), 2), mem)
        return spk, mem


def options(net, **more):
    return {"core": "snntorch", "core_kwargs": {"net": net}, "decoder": "membrane"} | more


def test_a_fused_convolutional_stack_has_snntorchs_spikes_and_gradients():
    core, x = SnnTorchCore(360, sequential(), input_shape=[3, 12, 10]), torch.rand(6, 2, 3, 12, 10)
    check_core(core)
    native = copy.deepcopy(core.net)
    ours = core.unroll(x.flatten(2), core.initial_state(2), torch.zeros(6, 2)).output
    theirs = torch.stack([native(tick) for tick in x])
    assert core.fused and torch.equal(ours, theirs) and 0.05 < ours.mean() < 0.95
    gradients = [
        torch.autograd.grad(out.sum(), list(net.parameters())) for out, net in ((ours, core), (theirs, native))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("net", [sequential, Functional])
@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (StatefulPPO, "SpikingPolicy", ON_POLICY),
        (MADDPG, "SpikingPolicy", OFF_POLICY),
        (PPO, PopSANPolicy, ON_POLICY),
        (DQN, SpikingDQNPolicy, OFF_POLICY),
    ],
)
def test_the_network_gets_the_image_with_its_channels_first(algorithm, policy, settings, net):
    model = algorithm(policy, Noise(IMAGES), policy_kwargs=options(net, ticks=1), seed=0, **settings).learn(16)
    model.save(file := io.BytesIO())
    model, image, seen = algorithm.load(file, policy_kwargs=model.policy_kwargs), IMAGES.sample(), []
    for layer in model.policy.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].cpu()))
    model.predict(image)
    torch.testing.assert_close(seen, [torch.tensor(image).permute(2, 0, 1)[None] / 255])


def test_event_frames_arrive_as_they_are():
    frames = spaces.Box(0, 5, (2, 8, 8))
    model = StatefulPPO("SpikingPolicy", Noise(frames), policy_kwargs=options(sequential(channels=2)), **ON_POLICY)
    assert model.learn(16).policy.actor_core.core.input_shape == (2, 8, 8)
    assert model.logger.name_to_value["train/replay_error"] < 1e-5


def test_a_large_image_keeps_its_cnn_for_the_critic_and_for_a_network_of_linear_layers():
    def policy(net):
        env = Noise(spaces.Box(0, 255, (3, 36, 36), np.uint8))
        return StatefulPPO("SpikingPolicy", env, policy_kwargs=options(net), **ON_POLICY).learn(8).policy

    convolutional, linear = policy(sequential), policy(lambda n: nn.Sequential(nn.Linear(n, 4), snn.Leaky(0.5)))
    assert type(convolutional.vf_features_extractor) is type(linear.pi_features_extractor) is NatureCNN
    assert convolutional.actor_core.input_size == 3 * 36 * 36


def test_an_encoder_before_a_convolution_is_refused():
    with pytest.raises(ValueError, match="must get the image itself"):
        StatefulPPO("SpikingPolicy", Noise(IMAGES), policy_kwargs=options(sequential, encoder="rate"))


def test_the_hypothetical_baseline_has_the_same_convolution():
    model = StatefulPPO("SpikingPolicy", Noise(IMAGES), policy_kwargs=options(sequential, ticks=3))
    report = spike_report(model, Noise(IMAGES, length=2), 2)
    assert report.mlp_operations == (0, 10 * 8 * 4 * 27 + 80 * 16 + 16 * 3)
    assert "the same convolutions and a dense 80-16-3 MLP" in str(report)
    linear = sum(sum(count) for name, count in report.operations.items() if name != "core.net.0")
    assert report.weights_read == pytest.approx(3 * 4 * 27 + linear)


class TimeLoop(nn.Module):
    def __init__(self, size, is_time_first=False):
        super().__init__()
        self.fc, self.lif, self.is_time_first = nn.Linear(size, 4), snn.Leaky(0.5), is_time_first

    def forward(self, x):
        mem, spikes = self.lif.init_leaky(), []
        for step in range(25):
            spk, mem = self.lif(self.fc(x[step] if self.is_time_first else x), mem)
            spikes.append(spk)
        return torch.stack(spikes), mem


@pytest.mark.parametrize("is_time_first", [False, True])
def test_a_forward_with_a_time_loop_is_shown_the_form_for_one_tick(is_time_first):
    with pytest.raises(ValueError, match=r"(?s)^net's forward has a loop.*def forward\(self, x, mem1, mem2\)"):
        SnnTorchCore(3, TimeLoop(3, is_time_first))


def test_batch_norm_through_time_is_refused_by_name():
    with pytest.raises(ValueError, match=r"^net\.1 is snntorch's BatchNormTT.*LayerNorm"):
        SnnTorchCore(3, nn.Sequential(nn.Linear(3, 4), snn.BatchNormTT1d(4, 5), snn.Leaky(0.5)))


class Quadrant(gym.Env):
    """Pays 1 for naming the quarter of the image that holds a dot. A blind policy earns 1/4."""

    observation_space, action_space = spaces.Box(0, 255, (1, 10, 10), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image, (row, column) = np.zeros((1, 10, 10), np.uint8), self.np_random.choice([1, 2, 3, 6, 7, 8], 2)
        self.image[0, row, column], self.answer = 255, 2 * (row // 5) + column // 5
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.answer), True, False, {}


@pytest.mark.slow
def test_a_convolutional_network_learns_from_images():
    settings = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-3, "seed": 0}
    env = make_vec_env(Quadrant, 16, 0)
    model = StatefulPPO("SpikingPolicy", env, policy_kwargs=options(lambda _: sequential(channels=1)), **settings)
    assert evaluate_policy(model.learn(8000), env, 200)[0] > 0.9


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (12, 12, 3)), spaces.Box(0, 1, (12, 12)), spaces.Dict(x=IMAGES)])
def test_an_observation_that_a_convolution_cannot_take_is_explained(space):
    with pytest.raises(ValueError, match="one Box, and not a Dict, with a channel axis that comes first"):
        StatefulPPO("SpikingPolicy", Noise(space), policy_kwargs=options(sequential))
