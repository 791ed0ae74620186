"""What an update measures. It stays on the device until the update has ended."""

import torch
from stable_baselines3.common.logger import Logger
from torch import Tensor

from sb3_stateful.policies.firing import log_firing_rates
from sb3_stateful.ppo.loss import TERMS, mean_firing_rate
from sb3_stateful.ppo.ranks import Ranks


class UpdateRecord:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._terms: list[Tensor] = []
        self._rates: dict[str, Tensor] = {}
        self._epoch_start = 0

    def start_epoch(self) -> None:
        self._epoch_start = len(self._terms)

    def add(self, terms: Tensor, spikes: dict[str, Tensor], weights: Tensor) -> None:
        if not self._terms:  # the first minibatch replays the weights that acted
            self._rates = {name: mean_firing_rate([layer.detach()], weights) for name, layer in spikes.items()}
        self._terms.append(terms)

    def log(self, logger: Logger, warned_layers: set[str]) -> None:
        """As in SB3, ``loss`` is the last minibatch's, ``approx_kl`` the last epoch's, and the rest are means."""
        history = self._ranks.total(torch.stack(self._terms)).numpy(force=True)
        spans = {"loss": slice(-1, None), "approx_kl": slice(self._epoch_start, None), "replay_error": slice(1)}
        for name, values in zip(TERMS, history.T, strict=True):
            logger.record(f"train/{name}", float(values[spans.get(name, slice(None))].mean()))
        rates = {name: float(self._ranks.total(rate)) for name, rate in self._rates.items()}
        log_firing_rates(logger, rates, warned_layers)
