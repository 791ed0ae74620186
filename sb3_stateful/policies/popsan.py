"""Spiking policies for SB3's own algorithms. Those carry no state, so membranes are cleared at every env step.

Each has ``actor_features(obs)`` and ``actor_core``, as :class:`SpikingPolicy` does.
"""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor, nn

from sb3_stateful._options import option_names, reject_unknown
from sb3_stateful._saving import stamp_format_version
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.policies.distributions import (
    DiscreteDistribution,
    check_action_space,
    make_distribution,
    n_parameters,
    with_parameters,
)
from sb3_stateful.policies.features import extractor_options
from sb3_stateful.policies.named_cores import activation_class
from sb3_stateful.policies.picklable import CloudPickled
from sb3_stateful.policies.popsan_networks import QNetwork, SACActor, TD3Actor, run_from_rest
from sb3_stateful.policies.range_watch import RangeWatch
from sb3_stateful.policies.set_up import init_orthogonally, make_optimizer
from sb3_stateful.policies.spiking_recipe import POPSAN, SPIKING_OPTIONS


class _StatelessSpikingPolicy(CloudPickled, BasePolicy):
    """Goes before one of SB3's policies among the bases, and adds the spiking options to that policy's."""

    _stock: ClassVar[type[BasePolicy]]
    _defaults: ClassVar[dict[str, Any]]

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **options: Any
    ) -> None:
        name = type(self).__name__
        if "carry_state" in options:
            raise ValueError(
                f"{name} has no option 'carry_state', because SB3's own algorithms carry no state. For membranes "
                "that last through the episode, use SpikingPolicy with StatefulPPO."
            )
        parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
        for space in (action_space, *parts):
            if np.any(getattr(space, "start", 0)):
                raise ValueError(
                    f"SB3's own algorithms count a discrete space from 0, so {name} cannot use {space}. Shift it with "
                    "gymnasium.wrappers.TransformAction or TransformObservation, or use SpikingPolicy with StatefulPPO."
                )
        reject_unknown(name, options, [*SPIKING_OPTIONS, *option_names(self._stock)[3:]])
        options = self._defaults | {key: value for key, value in options.items() if value is not None}
        self._saved_options, self._range_watch = options, RangeWatch()
        self._spiking = {key: options[key] for key in SPIKING_OPTIONS if key in options}
        stock = extractor_options(observation_space, {k: v for k, v in options.items() if k not in SPIKING_OPTIONS})
        if "activation_fn" in stock:
            stock["activation_fn"] = activation_class(stock["activation_fn"])
        super().__init__(observation_space, action_space, lr_schedule, **stock)
        stamp_format_version(self)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        base = BaseModel._get_constructor_parameters(self)
        return base | {"lr_schedule": self._dummy_schedule} | self._saved_options


class PopSANPolicy(_StatelessSpikingPolicy, ActorCriticPolicy):
    """PopSAN (Tang et al., arXiv 2010.09635) and an ordinary critic, for SB3's ``PPO`` and ``A2C``.

    The spiking actor is the submodule ``actor_core``. It gives the logits, or the mean of a Gaussian.

    :param options: ``core``, ``core_kwargs``, ``encoder``, ``encoder_kwargs``, ``decoder``, ``decoder_kwargs``
        and ``ticks``, as in :class:`SpikingPolicy` but with the paper's defaults, and those of SB3's
        ``ActorCriticPolicy``. The actor's part of ``net_arch`` gives the widths of the spiking layers.
        The features extractor follows from the observation space, unless one is given.
    """

    _stock, _defaults = ActorCriticPolicy, {"net_arch": {"vf": [64, 64]}}
    actor_core: SpikingActor

    def actor_features(self, obs: PyTorchObs) -> Tensor:
        """What ``actor_core`` is fed, ``[N, F]``."""
        return BaseModel.extract_features(self, obs, self.pi_features_extractor)

    def _build(self, lr_schedule: Schedule) -> None:
        check_action_space(self.action_space)
        self.action_dist = distribution = make_distribution(self.action_space, self.dist_kwargs)
        arch = self.net_arch if isinstance(self.net_arch, dict) else dict.fromkeys(["pi", "vf"], self.net_arch)
        recipe, n_outputs = POPSAN.with_options(self._spiking), n_parameters(distribution)
        self.actor_core = recipe.build(self.features_dim, n_outputs, self.observation_space, arch.get("pi", ()))
        if not isinstance(distribution, DiscreteDistribution):
            head = distribution.proba_distribution_net(self.actor_core.core.output_size, log_std_init=self.log_std_init)
            self.log_std = head[1]  # type: ignore[index]

        # With no actor layers here, SB3's "latent" for the actor is the features themselves.
        self.mlp_extractor = MlpExtractor(self.features_dim, {"vf": arch.get("vf", [])}, self.activation_fn, "cpu")
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        if self.ortho_init:
            init_orthogonally(self, None)
        self.optimizer = make_optimizer(self.optimizer_class, self.parameters(), lr_schedule(1), self.optimizer_kwargs)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Distribution:
        if not self.training:
            self._range_watch.observe(self.actor_core.encoder, latent_pi)
        output, spikes = run_from_rest(self.actor_core, latent_pi)
        return with_parameters(self, output, spikes.mean(1) if self.use_sde else output, None)


class _OffPolicy(_StatelessSpikingPolicy):
    """A policy whose spiking actor is the ``core`` of one of its networks."""

    _acting_network: ClassVar[str] = "actor"

    @property
    def actor_core(self) -> SpikingActor:
        """The spiking actor that acts, as opposed to its target."""
        return getattr(self, self._acting_network).core

    def actor_features(self, obs: PyTorchObs) -> Tensor:
        """What ``actor_core`` is fed, ``[N, F]``."""
        return self.extract_features(obs, getattr(self, self._acting_network).features_extractor)

    def _make(self, network_class: Any, options: dict[str, Any], extractor: BaseFeaturesExtractor | None) -> Any:
        network = network_class(spiking=self._spiking, **self._update_features_extractor(options, extractor))
        network.range_watch = self._range_watch  # so that a target network does not repeat the warning
        return network.to(self.device)


class PopSANTD3Policy(_OffPolicy, TD3Policy):
    """PopSAN and ordinary critics, for SB3's ``TD3`` and ``DDPG``.

    The spiking actor is the submodule ``actor.core``. The action is the tanh of its output.

    :param options: The spiking options of :class:`PopSANPolicy`, and those of SB3's ``TD3Policy``.
    """

    _stock, _defaults = TD3Policy, {"net_arch": {"pi": [], "qf": [256, 256]}}

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> TD3Actor:
        return self._make(TD3Actor, self.actor_kwargs, features_extractor)


class PopSANSACPolicy(_OffPolicy, SACPolicy):
    """PopSAN and ordinary critics, for SB3's ``SAC``.

    The spiking actor is the submodule ``actor.core``. The deterministic action is the tanh of its output,
    which gSDE first clips to ``clip_mean``.

    :param options: The spiking options of :class:`PopSANPolicy`, and those of SB3's ``SACPolicy``.
    """

    _stock, _defaults = SACPolicy, {"net_arch": {"pi": [], "qf": [256, 256]}}

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> SACActor:
        return self._make(SACActor, self.actor_kwargs, features_extractor)


class SpikingDQNPolicy(_OffPolicy, DQNPolicy):
    """A spiking Q-network with PopSAN's encoder and layers, for SB3's ``DQN``.

    The spiking actor is the submodule ``q_net.core``, and its output is the Q-values. They have no fixed
    range, so the decoder defaults to ``"membrane"``.

    :param options: The spiking options of :class:`PopSANPolicy`, and those of SB3's ``DQNPolicy``.
        ``net_arch`` gives the widths of the spiking layers.
    """

    _stock, _defaults, _acting_network = DQNPolicy, {"net_arch": [], "decoder": "membrane"}, "q_net"

    def make_q_net(self) -> QNetwork:
        return self._make(QNetwork, self.net_args, None)
