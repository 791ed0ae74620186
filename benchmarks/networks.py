"""Networks that settings name."""

import snntorch as snn
from torch import nn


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
