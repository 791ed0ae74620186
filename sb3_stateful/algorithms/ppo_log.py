"""What an update measures. It stays on the device until the update has ended."""

import numpy as np
import torch
from torch import Tensor

from sb3_stateful.algorithms.ppo_loss import TERMS
from sb3_stateful.cores.spikes import firing_rate
from sb3_stateful.training.ranks import Ranks


class UpdateLog:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._terms: list[Tensor] = []
        self._rates: dict[str, Tensor] = {}
        self._sizes: list[int] = []
        self._epochs: list[int] = []

    def __len__(self) -> int:
        return len(self._terms)

    def add(self, epoch: int, terms: Tensor, spikes: dict[str, Tensor], weights: Tensor) -> None:
        if not self._terms:  # The first minibatch replays the weights that acted.
            self._rates = {name: firing_rate([layer.detach()], weights) for name, layer in spikes.items()}
            self._sizes = [layer[0, 0].numel() for layer in spikes.values()]
        self._terms.append(terms.clone())  # A plan overwrites them.
        self._epochs.append(epoch)

    def terms(self) -> dict[str, float]:
        """As in SB3, ``loss`` is the last minibatch's, ``approx_kl`` the last epoch's, and the rest are means."""
        history = self._ranks.total(torch.stack(self._terms)).numpy(force=True)
        last_epoch = slice(self._epochs.index(self._epochs[-1]), None)
        spans = {"loss": slice(-1, None), "approx_kl": last_epoch, "replay_error": slice(1)}
        columns = zip((*TERMS, "extra_loss"), history.T, strict=False)
        return {name: float(values[spans.get(name, slice(None))].mean()) for name, values in columns}

    def layer_rates(self) -> dict[str, float]:
        return {name: float(self._ranks.total(rate.clone())) for name, rate in self._rates.items()}

    def mean_firing_rate(self) -> float:
        """It is 0 for an actor that does not spike, as one in a team may not."""
        return float(np.average(list(self.layer_rates().values()), weights=self._sizes)) if self._sizes else 0.0
