"""The networks of a policy with state: features extractor, core and heads, for the actor and the critic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._options import reject_unknown
from sb3_stateful._saving import stamp_format_version
from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state
from sb3_stateful.policies.distributions import (
    DiscreteDistribution,
    check_action_space,
    make_distribution,
    n_parameters,
    with_parameters,
)
from sb3_stateful.policies.features import Observation, extractor_options, preprocess
from sb3_stateful.policies.named_cores import activation_class
from sb3_stateful.policies.set_up import init_orthogonally, make_optimizer


class PolicyState(NamedTuple):
    actor: State
    critic: State
    """Empty unless the critic has a core of its own."""

    def map(self, function: Any) -> "PolicyState":
        return PolicyState(tuple(map(function, self.actor)), tuple(map(function, self.critic)))


class ActorOutput(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    distribution: Distribution
    memory: Tensor
    """``[T * B, H]``: what a critic that shares the core reads."""
    state: State
    stats: dict[str, Tensor]


class PolicyOutput(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    distribution: Distribution
    values: Tensor
    state: PolicyState
    stats: dict[str, Tensor]
    """Those of the actor's core."""


class StatefulActorCritic(RecurrentActorCriticPolicy):
    """Pure functions of observations and state. A subclass supplies the cores.

    It is a ``RecurrentActorCriticPolicy`` because stock ``RecurrentPPO`` asks for one; it inherits no LSTM.
    """

    actor_core: Core
    critic_core: Core | None
    action_net: nn.Module

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        shared_lstm: bool,
        enable_critic_lstm: bool,
        critic_only_keys: Sequence[str],
        **options: Any,
    ) -> None:
        check_action_space(action_space)
        options = extractor_options(observation_space, options)
        options["activation_fn"] = activation_class(options.get("activation_fn", nn.Tanh))
        if shared_lstm and enable_critic_lstm:
            raise ValueError("shared_lstm=True needs enable_critic_lstm=False: the critic can use only one core.")
        if options.get("squash_output") and not options.get("use_sde"):
            raise ValueError("squash_output=True needs gSDE. Pass use_sde=True to the algorithm.")
        if isinstance(options.get("net_arch"), dict):
            reject_unknown("net_arch", options["net_arch"], ("pi", "vf"))
        if critic_only_keys:
            options["share_features_extractor"] = False
        if shared_lstm and not options.get("share_features_extractor", True):
            raise ValueError(
                "With shared_lstm=True the critic reads only the actor's core, so it can have neither its own "
                "features extractor nor critic_only_keys. Use enable_critic_lstm=True instead."
            )
        self.shared_lstm, self.enable_critic_lstm = shared_lstm, enable_critic_lstm
        self.actor_space = _without(observation_space, critic_only_keys)
        ActorCriticPolicy.__init__(self, observation_space, action_space, lr_schedule, **options)
        stamp_format_version(self)

    def _build_actor_core(self, input_size: int, n_outputs: int) -> tuple[Core, int]:
        """Return the core, and the size of what :meth:`_run_actor` gives as its memory."""
        raise NotImplementedError

    def _build_critic_core(self, input_size: int) -> Core:
        raise NotImplementedError

    def _build(self, lr_schedule: Schedule) -> None:
        if self.actor_space is not self.observation_space:
            extractor = self.features_extractor_class(self.actor_space, **self.features_extractor_kwargs)
            self.features_extractor = self.pi_features_extractor = extractor
            self.features_dim = extractor.features_dim
        self.action_dist = make_distribution(self.action_space, self.dist_kwargs)
        self.actor_core, actor_size = self._build_actor_core(self.features_dim, n_parameters(self.action_dist))

        critic_input = int(self.vf_features_extractor.features_dim)
        self.critic_core = self._build_critic_core(critic_input) if self.enable_critic_lstm else None
        critic_size = actor_size if self.critic_core is None else self.critic_core.output_size
        has_memory = self.shared_lstm or self.enable_critic_lstm
        self.critic = None if has_memory else nn.Linear(critic_input, critic_size)
        self._build_heads(actor_size, critic_size)
        self.optimizer = make_optimizer(self.optimizer_class, self.parameters(), lr_schedule(1), self.optimizer_kwargs)

    def _layers(self, network: str) -> list[int]:
        """The ``"pi"`` or the ``"vf"`` part of ``net_arch``."""
        return list(self.net_arch.get(network, []) if isinstance(self.net_arch, dict) else self.net_arch)

    def _build_heads(self, actor_size: int, critic_size: int, actor_layers: bool = True) -> None:
        # MlpExtractor takes one input size, and here the two networks may differ in theirs.
        actor, critic = (
            MlpExtractor(size, {network: layers}, self.activation_fn, "cpu")
            for size, network, layers in (
                (actor_size, "pi", self._layers("pi") if actor_layers else []),
                (critic_size, "vf", self._layers("vf")),
            )
        )
        actor.value_net, actor.latent_dim_vf = critic.value_net, critic.latent_dim_vf
        self.mlp_extractor = actor
        if isinstance(self.action_dist, DiscreteDistribution):
            self.action_net = self.action_dist.proba_distribution_net(actor.latent_dim_pi)
        else:
            head = self.action_dist.proba_distribution_net(actor.latent_dim_pi, log_std_init=self.log_std_init)
            self.action_net, self.log_std = head  # type: ignore[misc]
        self.value_net = nn.Linear(actor.latent_dim_vf, 1)
        if self.ortho_init:
            init_orthogonally(self, self.action_net)

    def initial_state(self, n_envs: int) -> PolicyState:
        critic = () if self.critic_core is None else start_state(self.critic_core, n_envs, self.device)
        return PolicyState(start_state(self.actor_core, n_envs, self.device), critic)

    def actor_features(self, obs: Observation) -> Tensor:
        return self.pi_features_extractor(preprocess(obs, self.actor_space, self.normalize_images))

    def unroll_actor(self, features: Tensor, state: State, starts: Tensor, masks: Tensor | None) -> ActorOutput:
        """
        :param features: ``[T * B, F]``, time first, from :meth:`actor_features`.
        :param starts: bool ``[T, B]``
        :param masks: bool ``[T * B, width]``, already validated.
        """
        parameters, latent, memory, state, stats = self._run_actor(features.reshape(*starts.shape, -1), state, starts)
        distribution = with_parameters(self, parameters, latent, masks)
        return ActorOutput(distribution, memory, state, stats)

    def _run_actor(
        self, features: Tensor, state: State, starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, State, dict[str, Tensor]]:
        """Return the logits or means, gSDE's features and the memory, all in rows, then the state and stats."""
        output, state, stats = self.actor_core.unroll(features, state, starts)
        memory = output.flatten(0, 1)
        latent = self.mlp_extractor.forward_actor(memory)
        return self.action_net(latent), latent, memory, state, stats

    def unroll(self, obs: Observation, state: PolicyState, starts: Tensor, masks: Tensor | None) -> PolicyOutput:
        """Run the actor and the critic. ``obs`` is ``[T * B, ...]``; the rest is as in :meth:`unroll_actor`."""
        features = self.actor_features(obs)
        actor = self.unroll_actor(features, state.actor, starts, masks)
        if self.shared_lstm:  # as in sb3-contrib, only the actor's loss trains a shared core
            values, critic_state = self.value_head(actor.memory.detach()), state.critic
        else:
            features = features if self.share_features_extractor else self.critic_features(obs)
            values, critic_state = self.unroll_critic(features, state.critic, starts)
        return PolicyOutput(actor.distribution, values, PolicyState(actor.state, critic_state), actor.stats)

    def critic_features(self, obs: Observation) -> Tensor:
        return self.vf_features_extractor(preprocess(obs, self.observation_space, self.normalize_images))

    def unroll_critic(self, features: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        """The values, ``[T * B]``, and the new state, of a critic that does not share the actor's core."""
        if self.critic_core is None:
            assert self.critic is not None
            return self.value_head(self.critic(features)), state
        output, state, _ = self.critic_core.unroll(features.reshape(*starts.shape, -1), state, starts)
        return self.value_head(output.flatten(0, 1)), state

    def value_head(self, memory: Tensor) -> Tensor:
        return self.value_net(self.mlp_extractor.forward_critic(memory)).squeeze(1)

    def env_actions(self, actions: np.ndarray) -> np.ndarray:
        """Turn the distribution's actions, ``[N, ...]``, into members of the action space."""
        space = self.action_space
        actions = actions.reshape(-1, *space.shape or ())
        if isinstance(space, spaces.Box):
            return np.clip(self.unscale_action(actions) if self.squash_output else actions, space.low, space.high)
        return (actions + getattr(space, "start", 0)).astype(space.dtype, copy=False)


def _without(space: spaces.Space, keys: Sequence[str]) -> spaces.Space:
    if not keys:
        return space
    keys = [keys] if isinstance(keys, str) else keys
    present = list(space.spaces) if isinstance(space, spaces.Dict) else []
    if not isinstance(space, spaces.Dict) or not set(keys) < set(present):
        raise ValueError(
            f"critic_only_keys must be some, but not all, of a Dict observation's keys. Got {list(keys)}, "
            f"and the observation's keys are {present}."
        )
    return spaces.Dict([(key, part) for key, part in space.spaces.items() if key not in keys])
