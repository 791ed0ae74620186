"""Spiking policies for SB3's own algorithms. Those carry no state, so membranes are cleared at every env step."""

from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor, nn

from sb3_stateful._memory import WeightBudget
from sb3_stateful._options import as_declared, option_names
from sb3_stateful.compat.versions import stamp_format_version
from sb3_stateful.envs.spaces import check_observation_space, parts_of
from sb3_stateful.networks.named_heads import make_head
from sb3_stateful.networks.network import Network, init_orthogonally
from sb3_stateful.networks.options import Role
from sb3_stateful.networks.picklable import Picklable
from sb3_stateful.networks.popsan import QNetwork, SACActor, TD3Actor, run_from_rest
from sb3_stateful.networks.range_watch import RangeWatch
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.spiking import POPSAN, SPIKING_OPTIONS


class _AnyRole(Role):
    def refused(self) -> dict[str, str]:
        """SB3's policy says which options it takes."""
        return {}


class _StatelessSpikingPolicy(Picklable):
    """Goes before one of SB3's policies among the bases, and adds the spiking options to that policy's."""

    _stock: ClassVar[type[BasePolicy]]
    _defaults: ClassVar[dict[str, Any]]
    _acting: Any
    """The network that acts, as opposed to its target."""
    actor_core: Any

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **options: Any
    ) -> None:
        name = type(self).__name__
        if "carry_state" in options:
            raise ValueError(
                f"{name} has no option 'carry_state', because SB3's own algorithms carry no state. For membranes "
                "that last through the episode, use SpikingPolicy with StatefulPPO."
            )
        for space in (action_space, *parts_of(observation_space).values()):
            if np.any(getattr(space, "start", 0)):
                raise ValueError(
                    f"SB3's own algorithms count a discrete space from 0, so {name} cannot use {space}. Shift it with "
                    "gymnasium.wrappers.TransformAction or TransformObservation, or use SpikingPolicy with StatefulPPO."
                )
        options = self._defaults | {key: value for key, value in options.items() if value is not None}
        sb3_options = option_names(self._stock)[3:]
        self.spec = spec = NetworkSpec(name, options, [*SPIKING_OPTIONS, *sb3_options], _AnyRole(), POPSAN)
        self._range_watch = RangeWatch()
        check_observation_space(observation_space)
        self._extraction = extraction = spec.extraction(observation_space, for_actor=True)
        for_sb3 = {option: value for option, value in spec.given.items() if option in sb3_options}
        for_sb3["features_extractor_class"] = extraction.extractor_class
        for_sb3["features_extractor_kwargs"] = extraction.kwargs
        if spec.options.optimizer_kwargs:
            for_sb3["optimizer_kwargs"] = as_declared(spec.options.optimizer_class, spec.options.optimizer_kwargs)
        with WeightBudget(options):
            super().__init__(observation_space, action_space, lr_schedule, **for_sb3)
        stamp_format_version(self)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return BaseModel._get_constructor_parameters(self) | {"lr_schedule": self._dummy_schedule} | self.spec.given

    @property
    def actor_network(self) -> Network:
        return Network(self._extraction, None, self._acting.features_extractor, self.actor_core, (), False)

    def actor_features(self, obs: PyTorchObs) -> Tensor:
        """What ``actor_core`` is fed, ``[N, F]``."""
        return self.actor_network.features(obs)


class PopSANPolicy(_StatelessSpikingPolicy, ActorCriticPolicy):
    """PopSAN (Tang et al., arXiv 2010.09635) and an ordinary critic, for SB3's ``PPO`` and ``A2C``.

    The spiking actor is the submodule ``actor_core``. It gives the logits, or the mean of a Gaussian.

    :param options: ``core``, ``core_kwargs``, ``encoder``, ``encoder_kwargs``, ``decoder``, ``decoder_kwargs``
        and ``ticks``, as in :class:`SpikingPolicy` but with the paper's defaults, and those of SB3's
        ``ActorCriticPolicy``. The actor's part of ``net_arch`` gives the widths of the spiking layers.
        The features extractor follows from the observation space, unless one is given.
    """

    _stock = ActorCriticPolicy
    _defaults: ClassVar = {"net_arch": {"vf": [64, 64]}}
    _acting = property(lambda self: self)

    def _build(self, lr_schedule: Schedule) -> None:
        spec = self.spec
        self.head: Any = make_head("stochastic", self.action_space, spec.options)
        self.actor_core = spec.actor_core(self.features_dim, self.head.n_outputs, self._extraction)
        if (log_std := self.head.initial_log_std(self.actor_core.core.output_size)) is not None:
            self.log_std = log_std  # SB3 logs the spread of any policy that has this attribute.
        # With no actor layers here, SB3's "latent" for the actor is the features themselves.
        widths = {"vf": spec.layers("critic", self._extraction)}
        self.mlp_extractor = MlpExtractor(self.features_dim, widths, self.activation_fn, "cpu")
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        if self.ortho_init:
            hidden = self.pi_features_extractor, self.vf_features_extractor, self.mlp_extractor
            init_orthogonally([*((part, 2**0.5) for part in hidden), (self.value_net, 1.0)])
        self.optimizer = spec.optimizer(self.parameters(), lr_schedule(1), {"eps": 1e-5})

    def reset_noise(self, n_envs: int = 1) -> None:
        self.head.reset_noise(self.log_std, n_envs)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Any:
        output, spikes = run_from_rest(self.actor_core, latent_pi, self._range_watch)
        return self.head(output, None, spikes.mean(1) if self.use_sde else output, getattr(self, "log_std", None))


class _OffPolicy(_StatelessSpikingPolicy):
    """A policy whose spiking actor is the ``core`` of one of its networks."""

    _defaults: ClassVar[dict[str, Any]] = {"net_arch": {"pi": [], "qf": [256, 256]}}
    _acting = property(attrgetter("actor"))
    actor_core = property(attrgetter("_acting.core"))

    def _make(self, network_class: Any, options: dict[str, Any], extractor: BaseFeaturesExtractor | None) -> Any:
        spiking = {name: value for name, value in self.spec.given.items() if name in SPIKING_OPTIONS}
        network = network_class(spiking=spiking, **self._update_features_extractor(options, extractor))
        network.range_watch = self._range_watch  # It is shared, so that a target network does not repeat the warning.
        return network.to(self.device)


class PopSANTD3Policy(_OffPolicy, TD3Policy):
    """PopSAN and ordinary critics, for SB3's ``TD3`` and ``DDPG``.

    The spiking actor is the submodule ``actor.core``. The action is the tanh of its output.

    :param options: The spiking options of :class:`PopSANPolicy`, and those of SB3's ``TD3Policy``.
    """

    _stock = TD3Policy

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> TD3Actor:
        return self._make(TD3Actor, self.actor_kwargs, features_extractor)


class PopSANSACPolicy(_OffPolicy, SACPolicy):
    """PopSAN and ordinary critics, for SB3's ``SAC``.

    The spiking actor is the submodule ``actor.core``. The deterministic action is the tanh of its output,
    which gSDE first clips to ``clip_mean``.

    :param options: The spiking options of :class:`PopSANPolicy`, and those of SB3's ``SACPolicy``.
    """

    _stock = SACPolicy

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> SACActor:
        return self._make(SACActor, self.actor_kwargs, features_extractor)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        """SB3's own route builds a distribution that checks values, which cannot be traced."""
        if deterministic:
            return self.actor.get_action_dist_params(observation)[0].tanh()
        if self.actor.use_sde and self.actor.action_dist.exploration_mat.device != self.device:  # type: ignore[union-attr]
            self.reset_noise()  # SB3 draws the first noise before it moves the policy.
        return self.actor(observation)


class SpikingDQNPolicy(_OffPolicy, DQNPolicy):
    """A spiking Q-network with PopSAN's encoder and layers, for SB3's ``DQN``.

    The spiking actor is the submodule ``q_net.core``, and its output is the Q-values. They have no fixed
    range, so the decoder defaults to ``"membrane"``.

    :param options: The spiking options of :class:`PopSANPolicy`, and those of SB3's ``DQNPolicy``.
        ``net_arch`` gives the widths of the spiking layers.
    """

    _stock = DQNPolicy
    _defaults: ClassVar = {"net_arch": [], "decoder": "membrane"}
    _acting = property(attrgetter("q_net"))

    def make_q_net(self) -> QNetwork:
        return self._make(QNetwork, self.net_args, None)
