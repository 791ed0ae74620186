"""What an update measures. It stays on the device until the update has ended."""

import torch
from stable_baselines3.common.logger import Logger
from torch import Tensor

from sb3_stateful.algorithms.ppo_loss import TERMS, mean_firing_rate
from sb3_stateful.training.firing import FiringRates
from sb3_stateful.training.ranks import Ranks


class UpdateLog:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._terms: list[Tensor] = []
        self._rates: dict[str, Tensor] = {}
        self._epochs: list[int] = []

    def add(self, epoch: int, terms: Tensor, spikes: dict[str, Tensor], weights: Tensor) -> None:
        if not self._terms:  # The first minibatch replays the weights that acted.
            self._rates = {name: mean_firing_rate([layer.detach()], weights) for name, layer in spikes.items()}
        self._terms.append(terms.clone())  # A plan overwrites them.
        self._epochs.append(epoch)

    def log(self, logger: Logger, firing_rates: FiringRates) -> None:
        """As in SB3, ``loss`` is the last minibatch's, ``approx_kl`` the last epoch's, and the rest are means."""
        history = self._ranks.total(torch.stack(self._terms)).numpy(force=True)
        last_epoch = slice(self._epochs.index(self._epochs[-1]), None)
        spans = {"loss": slice(-1, None), "approx_kl": last_epoch, "replay_error": slice(1)}
        for name, values in zip((*TERMS, "extra_loss"), history.T, strict=False):
            logger.record(f"train/{name}", float(values[spans.get(name, slice(None))].mean()))
        rates = {name: float(self._ranks.total(rate)) for name, rate in self._rates.items()}
        firing_rates.log(logger, rates)
