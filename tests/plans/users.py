"""Modules such as users write. Those that keep count in `CALLS`, or in another way, cannot be recorded."""

import collections
import dataclasses
import math

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_stateful import RecurrentPolicy
from sb3_stateful.cores import Core, GRUCore
from sb3_stateful.networks.distributions import Choices
from sb3_stateful.networks.heads import CategoricalHead

CALLS = collections.Counter()
SCALE = 1.0


@dataclasses.dataclass
class Settings:
    offset: float = 0.0
    FACTOR = 1.0


class Plain(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.net = nn.Sequential(nn.Linear(math.prod(space.shape), 6), nn.LayerNorm(6), nn.ReLU(inplace=True))
        self.other = nn.Linear(6, 6)
        self.sizes = [2, 4]
        self.gain = 1.0
        self.settings = Settings()

    def forward(self, observations):
        first, second = self.net(observations.flatten(1)).split(self.sizes, 1)
        features = _scaled(torch.cat([second, nn.functional.gelu(first)], 1))
        return features * self.gain * Settings.FACTOR + self.settings.offset


def _scaled(x):
    return x * SCALE / math.sqrt(2)


class Counting(Plain):
    def forward(self, observations):
        CALLS["extractor"] += 1
        return super().forward(observations) + CALLS["extractor"] / 100


class Noisy(Plain):
    def forward(self, observations):
        return super().forward(observations) + 0.1 * torch.randn(6)


class Branching(Plain):
    """Only some calls use `other`, which then has no gradient."""

    def forward(self, observations):
        features = super().forward(observations)
        return self.other(features) if observations.sum() > 0 else features


class Normalizing(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.total = nn.Buffer(torch.zeros(6))

    def forward(self, observations):
        features = super().forward(observations)
        self.total.lerp_(features.detach().mean(0), 0.1)
        return features - self.total


class Leaky(Core):
    """It has a learned initial state, parts that swap places, and a weight that is derived at each step."""

    def __init__(self, input_size, hidden_size=5):
        super().__init__(input_size)
        self.output_size = hidden_size
        self.cell = nn.GRUCell(input_size, hidden_size)
        self.rate = nn.Parameter(torch.randn(hidden_size))
        self.first = nn.Parameter(torch.randn(hidden_size))
        self.unused = nn.Parameter(torch.randn(2))

    def initial_state(self, batch_size):
        return self.first.expand(batch_size, -1), torch.zeros(batch_size, self.output_size)

    def step(self, x, state):
        newer, older = state
        h = torch.lerp(older, self.cell(x, newer), self.rate.sigmoid())
        return h.cos() + older, (h, newer)


class Spiking(Leaky):
    def __init__(self, input_size, hidden_size=5):
        super().__init__(input_size, hidden_size)
        self.spikes = nn.Identity()

    def spiking_layers(self):
        return [self.spikes]

    def step(self, x, state):
        output, state = super().step(x, state)
        soft = output.sigmoid()
        return self.spikes((output > 1).float() + (soft - soft.detach())), state


class Turning(Leaky):
    def step(self, x, state):
        output, state = super().step(x, state)
        return (torch.polar(output.exp(), output) * torch.complex(self.rate, self.first)).real, state


class CountingCore(Leaky):
    def step(self, x, state):
        CALLS["core"] += 1
        return super().step(x, state)


class EmptyGRU(GRUCore):
    pass


class Empty(RecurrentPolicy):
    def describe(self):
        print(self)


class Halved(RecurrentPolicy):
    def unroll(self, obs, state, starts, masks):
        return super().unroll(obs / 2, state, starts, masks)


class CountingPolicy(RecurrentPolicy):
    n_calls = 0

    def unroll(self, obs, state, starts, masks):
        CALLS["policy"] += 1
        self.n_calls += 1
        return super().unroll(obs + self.n_calls / 100, state, starts, masks)


class Bold(Choices):
    def entropy(self):
        CALLS["entropy"] += 1
        return 2 * super().entropy()


class BoldHead(CategoricalHead):
    def forward(self, outputs, masks, latent, log_std):
        CALLS["head"] += 1
        return Bold(outputs * (1 + CALLS["head"] / 100), masks, self._group_sizes, has_axes=False)


class WithHead(RecurrentPolicy):
    def make_head(self):
        return BoldHead(self.action_space, self.spec.options)
