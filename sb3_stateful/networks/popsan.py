"""SB3's off-policy actors and Q-network, each with a spiking actor in place of its MLP."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.networks.picklable import Picklable
from sb3_stateful.networks.range_watch import RangeWatch
from sb3_stateful.networks.spiking import POPSAN


def run_from_rest(core: SpikingActor, features: Tensor, watch: RangeWatch) -> tuple[Tensor, Tensor]:
    """One env step on ``[N, F]``. Return the output and the last layer's spikes, ``[N, ticks, H]``."""
    if not core.training:
        watch.observe(core.encoder, features)
    starts = torch.ones(1, features.shape[0], dtype=torch.bool)
    unrolled, activity = core.unroll_with_activity(features.unsqueeze(0), (), starts)
    return unrolled.output.squeeze(0), activity.squeeze(0)


class _SpikingNetwork(Picklable):
    """Goes before one of SB3's networks among the bases, and takes that network's arguments.

    :param spiking: The policy's spiking options.
    :param net_arch: The widths of the spiking layers.
    """

    def __init__(self, spiking: dict[str, Any], net_arch: Sequence[int], features_dim: int, **options: Any) -> None:
        actions = options["action_space"]
        n_outputs = getattr(actions, "n", None) or get_action_dim(actions)
        core = POPSAN.with_options(spiking).build(features_dim, n_outputs, options["observation_space"], net_arch)
        # What SB3 builds on top of no hidden layers then fits the last spiking layer.
        super().__init__(net_arch=[], features_dim=core.core.output_size, **options)
        delattr(self, "q_net" if isinstance(self, dqn.QNetwork) else "mu")  # The decoder gives the outputs.
        self.core = core
        self.range_watch = RangeWatch()
        self.net_arch = list(net_arch)
        self.features_dim = features_dim
        self._spiking = spiking

    def _run(self, obs: PyTorchObs) -> tuple[Tensor, Tensor]:
        return run_from_rest(self.core, self.extract_features(obs, self.features_extractor), self.range_watch)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"spiking": self._spiking}


class TD3Actor(_SpikingNetwork, td3.Actor):
    def forward(self, obs: PyTorchObs) -> Tensor:
        return self._run(obs)[0].tanh()


class SACActor(_SpikingNetwork, sac.Actor):
    """The decoder gives the mean. The spread, which only exploration needs, reads the last layer's rates."""

    def get_action_dist_params(self, obs: PyTorchObs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        mean, spikes = self._run(obs)
        rates = spikes.mean(1)
        if self.use_sde:
            mean = mean.clamp(-self.clip_mean, self.clip_mean) if self.clip_mean > 0 else mean
            return mean, self.log_std, {"latent_sde": rates}
        return mean, self.log_std(rates).clamp(sac.LOG_STD_MIN, sac.LOG_STD_MAX), {}  # type: ignore[operator]

    def __getstate__(self) -> dict[str, Any]:
        # SB3's distribution holds on to its last graph, and a graph cannot be copied.
        distribution = copy.copy(self.action_dist)
        detached = tree_map_only(Tensor, Tensor.detach, vars(distribution))
        vars(distribution).update(detached, distribution=None, weights_dist=None)
        return super().__getstate__() | {"action_dist": distribution}


class QNetwork(_SpikingNetwork, dqn.QNetwork):
    def forward(self, obs: PyTorchObs) -> Tensor:
        return self._run(obs)[0]
