"""Networks that settings name."""

import snntorch as snn
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_stateful.cores import Core, State


def convolutional(_: int) -> nn.Module:
    """For 12 x 12 images with one channel."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        snn.Leaky(beta=0.3, threshold=0.2),
        nn.Conv2d(8, 8, 4, stride=2, padding=1),
        snn.Leaky(beta=0.3, threshold=0.2),
        nn.Flatten(),
        nn.Linear(8 * 6 * 6, 64),
        snn.Leaky(beta=0.3, threshold=0.2),
    )


class SmallExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Box, features_dim: int = 32) -> None:
        super().__init__(observation_space, features_dim)
        self.net = nn.Sequential(nn.Linear(observation_space.shape[0], features_dim), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)


class CountingExtractor(SmallExtractor):
    """It counts its calls, so its Python has to run each time."""

    n_calls = 0

    def forward(self, observations: Tensor) -> Tensor:
        self.n_calls += 1
        return self.net(observations)


class OwnGRU(Core):
    """A GRU as a user would write it from the paper."""

    def __init__(self, input_size: int, hidden_size: int = 64) -> None:
        super().__init__(input_size)
        self.output_size = hidden_size
        self.from_input = nn.Linear(input_size, 3 * hidden_size)
        self.from_state = nn.Linear(hidden_size, 3 * hidden_size)

    def initial_state(self, batch_size: int) -> State:
        return (torch.zeros(batch_size, self.output_size),)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        (h,) = state
        x_reset, x_update, x_new = self.from_input(x).chunk(3, -1)
        h_reset, h_update, h_new = self.from_state(h).chunk(3, -1)
        reset = torch.sigmoid(x_reset + h_reset)
        update = torch.sigmoid(x_update + h_update)
        h = (1 - update) * torch.tanh(x_new + reset * h_new) + update * h
        return h, (h,)
