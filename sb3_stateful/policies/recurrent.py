"""The policy for any core."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._memory import WeightBudget
from sb3_stateful._options import option_names
from sb3_stateful._values import flag
from sb3_stateful.compat.recurrent_ppo import RecurrentPPOInterface
from sb3_stateful.compat.versions import stamp_format_version
from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.states import PolicyState, checked_arrays
from sb3_stateful.envs.spaces import check_action_space, parts_of
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.networks.actor import Actor
from sb3_stateful.networks.distributions import make_distribution, n_parameters, with_parameters
from sb3_stateful.networks.features import Observation, Pixels, preprocess
from sb3_stateful.networks.heads import (
    ActorOutput,
    PolicyOutput,
    action_head,
    hidden_layers,
    init_orthogonally,
)
from sb3_stateful.networks.inference import act
from sb3_stateful.networks.normalizer import ObservationNormalizer, ValueScale
from sb3_stateful.networks.picklable import Picklable
from sb3_stateful.networks.predict import DroppedStateWatch, checked_batch, start_flags
from sb3_stateful.networks.sequences import (
    SequenceDistribution,
    SequenceOutput,
    as_sequence,
    flags_of,
    mask_rows,
    sequence_rows,
)
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.spiking import SpikingRecipe
from sb3_stateful.plans.planner import Planner

_SB3_OPTIONS = option_names(ActorCriticPolicy)[3:]


class RecurrentPolicy(Picklable, RecurrentPPOInterface):
    """An actor and a critic, each: features extractor, core, ``net_arch`` layers, head.

    It trains under every algorithm of this package, and under stock ``sb3_contrib.RecurrentPPO``.
    With no options it is sb3-contrib's LSTM policy, with an extractor chosen from the observation space.

    :param core: ``"lstm"``, ``"gru"``, ``"mingru"``, ``"lru"``, ``"attention"``, ``"mlp"``, or a :class:`Core`
        subclass.
    :param core_kwargs: The core's arguments after ``input_size``, such as ``hidden_size``.
    :param lstm_hidden_size: sb3-contrib's name for ``core_kwargs["hidden_size"]``.
    :param n_lstm_layers: sb3-contrib's name for ``core_kwargs["n_layers"]``.
    :param lstm_kwargs: sb3-contrib's name for more ``core_kwargs``.
    :param shared_lstm: Whether the critic reads the actor's core, which its loss then does not train.
    :param enable_critic_lstm: Whether the critic has a core of its own. With neither, it has no memory.
    :param critic_only_keys: Keys of a Dict observation that only the critic sees. Acting does not need them.
    :param normalize_observations: Whether to keep running statistics of the Box observations, and scale them to mean 0
        and deviation 1. :class:`StatefulPPO` moves the statistics after each update.
    :param normalize_values: Whether the critic learns returns that are divided by their running size, so that the
        unit of the rewards does not matter. Its values are still in the env's units.
    :param skip_connection: Whether the layers after a core also read its input, so that the present need not pass
        through the memory.
    :param options: Those of SB3's ``ActorCriticPolicy``. ``activation_fn`` may be a name, such as ``"relu"``.
    """

    actor_core: Core
    critic_core: Core | None
    action_net: nn.Module
    masking: Tensor
    """Above 0 if the last update used masks, and below 0 if they were switched off. Stock algorithms leave it at 0."""
    unused_in: ClassVar = {"predict": ("critic_core", "critic", "mlp_extractor.value_net", "value_net")}
    _spiking: ClassVar[SpikingRecipe | None] = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        core: str | type[Core] = "lstm",
        core_kwargs: dict[str, Any] | None = None,
        lstm_hidden_size: int | None = None,
        n_lstm_layers: int | None = None,
        lstm_kwargs: dict[str, Any] | None = None,
        shared_lstm: bool = False,
        enable_critic_lstm: bool = True,
        critic_only_keys: Sequence[str] = (),
        normalize_observations: bool = False,
        normalize_values: bool = False,
        skip_connection: bool = False,
        **options: Any,
    ) -> None:
        options |= {"core": core, "core_kwargs": core_kwargs, "lstm_kwargs": lstm_kwargs}
        options |= {"lstm_hidden_size": lstm_hidden_size, "n_lstm_layers": n_lstm_layers}
        options |= {"shared_lstm": shared_lstm, "enable_critic_lstm": enable_critic_lstm}
        options |= {"critic_only_keys": critic_only_keys, "normalize_values": normalize_values}
        options |= {"normalize_observations": normalize_observations, "skip_connection": skip_connection}
        own = {name for cls in type(self).mro() if issubclass(cls, RecurrentPolicy) for name in option_names(cls)}
        self.spec = spec = NetworkSpec(type(self).__name__, options, {*own, *_SB3_OPTIONS}, self._spiking)
        self.shared_lstm, self.enable_critic_lstm = spec.options["shared_lstm"], spec.options["enable_critic_lstm"]
        self.skip_connection = spec.options["skip_connection"]
        self.actor_space = _without(observation_space, critic_only_keys)
        for_sb3 = spec.for_sb3(observation_space, _SB3_OPTIONS)
        self._actor_reads_pixels = bool(spec.actor_extractor(self.actor_space))
        if self.actor_space is not observation_space or self._actor_reads_pixels:
            for_sb3["share_features_extractor"] = False
        self._check_options(action_space, for_sb3)
        with WeightBudget(options):  # This skips sb3-contrib's constructor, which would build its LSTMs.
            ActorCriticPolicy.__init__(self, observation_space, action_space, lr_schedule, **for_sb3)
        stamp_format_version(self)
        self.masking = nn.Buffer(torch.zeros(()))
        self.planner = Planner()
        self._last_read: dict[str, Any] = {}
        self._dropped_state, self._warned_of_masks = DroppedStateWatch(), False
        self._warn_of_unreplayable_layers()

    def _check_options(self, action_space: spaces.Space, for_sb3: dict[str, Any]) -> None:
        check_action_space(action_space)
        self.spec.check_networks("pi", "vf")
        if self.shared_lstm and self.enable_critic_lstm:
            raise ValueError("shared_lstm=True needs enable_critic_lstm=False: the critic can use only one core.")
        if for_sb3.get("squash_output") and not for_sb3.get("use_sde"):
            raise ValueError("squash_output=True needs gSDE. Pass use_sde=True to the algorithm.")
        if self.shared_lstm and not for_sb3.get("share_features_extractor", True):
            raise ValueError(
                "With shared_lstm=True the critic reads only the actor's core, so it can have neither its own "
                "features extractor nor critic_only_keys, and a convolutional spiking actor gives it the first. Use "
                "enable_critic_lstm=True instead."
            )

    def _build(self, lr_schedule: Schedule) -> None:
        """The order in which the layers are made fixes their initial weights, and their places in the optimiser."""
        spec, spikes = self.spec, self.spec.spiking is not None
        if self.actor_space is not self.observation_space or self._actor_reads_pixels:
            usual: Any = partial(self.features_extractor_class, **self.features_extractor_kwargs)
            extractor = (Pixels if self._actor_reads_pixels else usual)(self.actor_space)
            self.features_extractor = self.pi_features_extractor = extractor
            self.features_dim = extractor.features_dim
        self.action_dist = make_distribution(self.action_space, self.dist_kwargs)
        self.normalizer = (
            ObservationNormalizer(self.observation_space) if spec.options["normalize_observations"] else None
        )
        self.actor_core = spec.actor_core(self.features_dim, n_parameters(self.action_dist), self.actor_space)
        actor_size = self._width_after(self.actor_core.core if spikes else self.actor_core)

        critic_input = int(self.vf_features_extractor.features_dim)
        self.critic_core = spec.core(critic_input) if self.enable_critic_lstm else None
        critic_size = actor_size if self.critic_core is None else self._width_after(self.critic_core)
        self.critic = None if self.shared_lstm or self.enable_critic_lstm else nn.Linear(critic_input, critic_size)

        layers = self.net_arch if isinstance(self.net_arch, dict) else dict.fromkeys(("pi", "vf"), self.net_arch)
        actor_layers, critic_layers = [] if spikes else layers.get("pi", []), layers.get("vf", [])
        self.mlp_extractor = hidden_layers(actor_size, actor_layers, critic_size, critic_layers, self.activation_fn)
        self.action_net = action_head(self, self.mlp_extractor.latent_dim_pi)
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        self.value_scale = ValueScale() if spec.options["normalize_values"] else None
        if self.ortho_init:
            init_orthogonally(self, self.action_net)
        if spikes:  # The decoder gives the logits or means.
            self.action_net = nn.Identity()
        self.optimizer = spec.optimizer(self.parameters(), lr_schedule(1), self.optimizer_kwargs)
        self._built_optimizer, self._known_parameters = self.optimizer, list(self.parameters())

    def _width_after(self, core: Any) -> int:
        return core.output_size + self.skip_connection * core.input_size

    def _after_core(self, features: Tensor, output: Tensor) -> Tensor:
        """From a core's input and output, ``[T, B, ...]``, to the rows that the next layer reads."""
        return (torch.cat([features, output], 2) if self.skip_connection else output).flatten(0, 1)

    def optimize_new_parameters(self) -> None:
        """Hand the optimiser the parameters that were added after it was built, unless a user has replaced it."""
        if self.optimizer is self._built_optimizer:
            groups, parameters = self.optimizer.param_groups, list(self.parameters())
            known = {*self._known_parameters, *(each for group in groups for each in group["params"])}
            groups[0]["params"] += [each for each in parameters if each not in known]
            self._known_parameters[:] = parameters

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return BaseModel._get_constructor_parameters(self) | {"lr_schedule": self._dummy_schedule} | self.spec.options

    def _warn_of_unreplayable_layers(self) -> None:
        for name, layer in self.named_modules():
            drops = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
            if drops or isinstance(layer, nn.modules.batchnorm._BatchNorm):
                warnings.warn(
                    f"The layer {name} ({type(layer).__name__}) acts differently in the rollout and in the update, "
                    "so PPO cannot replay its own actions (see train/replay_error). Remove it; LayerNorm is safe.",
                    stacklevel=3,
                )

    def initial_state(self, n_envs: int) -> PolicyState:
        critic = () if self.critic_core is None else start_state(self.critic_core, n_envs, self.device)
        return PolicyState(start_state(self.actor_core, n_envs, self.device), critic)

    def unroll(self, obs: Observation, state: PolicyState, starts: Tensor, masks: Tensor | None) -> PolicyOutput:
        """Run the actor and the critic. Rows are ``[T, B]`` flattened, time first.

        :param obs: ``[T * B, ...]``
        :param starts: bool ``[T, B]``
        :param masks: bool ``[T * B, width]``, already validated.
        """
        features = self.actor_features(obs)
        actor = self.unroll_actor(features.reshape(*starts.shape, -1), state.actor, starts)
        critic_state = state.critic
        if self.shared_lstm:  # As in sb3-contrib, only the actor's loss trains a shared core.
            memory = actor.memory.detach()
        else:
            if not self.share_features_extractor:
                features = self.vf_features_extractor(self._preprocessed(obs, self.observation_space))
            if self.critic_core is None:
                memory = self.critic(features)  # type: ignore[misc]
            else:
                features = features.reshape(*starts.shape, -1)
                output, critic_state, _ = self.critic_core.unroll(features, critic_state, starts)
                memory = self._after_core(features, output)
        values = self.value_net(self.mlp_extractor.forward_critic(memory)).squeeze(1)
        values = values if self.value_scale is None else self.value_scale(values)
        return PolicyOutput(self.distribution(actor, masks), values, PolicyState(actor.state, critic_state), actor)

    def actor_features(self, obs: Observation) -> Tensor:
        """What ``actor_core`` is fed, ``[N, F]``."""
        return self.pi_features_extractor(self._preprocessed(obs, self.actor_space))

    def _preprocessed(self, obs: Observation, space: spaces.Space) -> Observation:
        return preprocess(obs if self.normalizer is None else self.normalizer(obs), space, self.normalize_images)

    def unroll_actor(self, features: Tensor, state: State, starts: Tensor) -> ActorOutput:
        """Run the actor alone on ``features``, ``[T, B, F]``."""
        output, state, stats = self.actor_core.unroll(features, state, starts)
        memory = self._after_core(features, output)
        latent = self.mlp_extractor.forward_actor(memory)
        return ActorOutput(self.action_net(latent), latent, memory, state, stats, output)

    def distribution(self, actor: ActorOutput, masks: Tensor | None) -> Distribution:
        return with_parameters(self, actor.parameters, actor.latent, masks)

    def evaluate_sequence(
        self,
        observations: Any,
        actions: Any = None,
        state: PolicyState | None = None,
        episode_starts: Any = None,
        action_masks: Any = None,
    ) -> SequenceOutput:
        """Run the actor and the critic over whole sequences, with gradients. Arguments are arrays or tensors.

        :param observations: ``[T, B, ...]``, or a dict of those, as the training env gives them.
        :param actions: ``[T, B, ...]``, as the env takes them. They are only needed for ``log_prob``.
        :param state: The ``state`` that an earlier call returned. ``None`` starts afresh.
        :param episode_starts: ``[T, B]``, set where the state is to be reset before that step.
        :param action_masks: ``[T, B, width]``. They take precedence over masks in the observations.
        :return: ``distribution`` (with ``probs`` or ``stddev``, ``log_prob``, ``entropy``, ``sample`` and ``mode``),
            ``values`` and ``log_prob`` of shape ``[T, B]``, the ``features`` that the actor's core gives, its ``stats``
            such as spikes, and the last ``state``.
        """
        rows, shape = sequence_rows(observations, self.observation_space, self.device)
        if state is not None and not isinstance(state, PolicyState):
            raise ValueError(
                f"state must be what evaluate_sequence returned, but got a {type(state).__name__}. That of predict "
                "lacks the critic's part. Pass None, with the episode from its start."
            )
        if action_masks is not None:
            action_masks = mask_rows(action_masks, shape)
        starts = torch.zeros(shape, dtype=torch.bool) if episode_starts is None else flags_of(episode_starts, shape)
        if state is None:  # Through a reset, the gradient reaches an initial state that is learned.
            state, starts[0] = self.initial_state(shape[1]), True
        masks = self.masks_for(rows, action_masks, shape.numel())
        output = self.as_sequence(self.unroll(rows, state, starts, masks), shape)
        if actions is None:
            return output
        actions = as_sequence("actions", actions, self.action_space, self.device, shape)
        return output._replace(log_prob=output.distribution.log_prob(actions))

    def as_sequence(self, output: PolicyOutput, shape: torch.Size) -> SequenceOutput:
        """What :meth:`unroll` gave, with its rows unflattened to ``shape``, ``[T, B]``."""
        distribution = SequenceDistribution(output.distribution, shape, self.to_env, self.from_env)
        actor = output.actor
        return SequenceOutput(distribution, output.values.view(shape), None, actor.features, actor.stats, output.state)

    def env_actions(self, actions: np.ndarray) -> np.ndarray:
        """Turn the distribution's actions, ``[N, ...]``, into members of the action space."""
        space: Any = self.action_space
        actions = actions.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            scaled = self.unscale_action(actions) if self.squash_output else actions
            return np.minimum(np.maximum(scaled, space.low), space.high)
        return (actions + getattr(space, "start", 0)).astype(space.dtype, copy=False)

    def as_actor(self) -> Actor:
        return _Actor(self)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Act on one observation, or on one for each env. Return the action and the state to pass next time.

        :param observation: As the env gives it. ``critic_only_keys`` may be left out.
        :param state: What the last call returned: arrays with the env on axis 1. ``None`` starts afresh.
        :param episode_start: One flag per env, set where its state is to be reset before it acts.
        :param deterministic: Whether to take the most likely action, rather than sample one.
        :param action_masks: One mask per env. It takes precedence over a mask in the observation.
        """
        if self.training:
            self.set_training_mode(False)
        obs, n_envs, is_batch = checked_batch(observation, self.actor_space, self.observation_space)
        starts, masks = start_flags(episode_start, n_envs), self._legal(obs, action_masks, n_envs)
        actions, *parts = act(self, obs, checked_arrays(state), starts, masks, flag("deterministic", deterministic))
        self._dropped_state.observe(state is None and bool(parts) and not starts.all())
        actions = self.env_actions(actions)
        return actions if is_batch else actions.squeeze(0), tuple(parts)

    def masks_for(self, obs: Observation, action_masks: Any, n_rows: int) -> Tensor | None:
        """The masks that a user gave, checked, or else those in ``obs``."""
        masks = self._legal(obs, action_masks, n_rows)
        return None if masks is None else torch.as_tensor(masks, device=self.device)

    def _masking_on_host(self) -> float:
        """Reading it at every call would make ``predict`` wait twice for a GPU."""
        masking, read = self.masking, self._last_read
        if masking.is_cpu:
            return masking.item()
        if read.get("of") != (masking.data_ptr(), masking._version):
            read.update(of=(masking.data_ptr(), masking._version), value=masking.item())
        return read["value"]

    def _legal(self, obs: Any, action_masks: Any, n_rows: int) -> np.ndarray | None:
        layout = getattr(self.action_dist, "layout", None)
        if action_masks is not None:
            return (layout or MaskLayout(self.action_space)).validate(action_masks, n_rows)
        if layout is None:
            return None
        masking = self._masking_on_host()
        if masking >= 0 and isinstance(obs, dict) and MASK_KEY in obs:
            return layout.validate(layout.newest(obs[MASK_KEY]), n_rows)
        if masking > 0 and not self._warned_of_masks:
            self._warned_of_masks = True
            warnings.warn(
                "This model was trained with action masks, but got none, so it may choose an illegal "
                "action. Pass action_masks=..., or evaluate with sb3_stateful.evaluate_policy, which finds them.",
                stacklevel=4,
            )
        return None


class _Actor(Actor):
    def __init__(self, policy: RecurrentPolicy) -> None:
        self._policy, self.core = policy, policy.actor_core
        self.observation_space, self.action_space = policy.actor_space, policy.action_space
        observes_masks = has_mask_key(policy.observation_space) and not isinstance(self.action_space, spaces.Box)
        self.uses_masks = bool(policy.masking > 0 or (observes_masks and policy.masking == 0))

    def features(self, obs: Any) -> Tensor:
        return self._policy.actor_features(obs)

    def __call__(self, obs: Any, starts: Tensor, masks: Tensor | None, state: State) -> tuple[Tensor, State]:
        output = self._policy.unroll_actor(self.features(obs).unsqueeze(0), state, starts.unsqueeze(0))
        actions = self._policy.distribution(output, masks).mode()
        return self._env_actions(actions, self._policy.squash_output), output.state

    def predict(self, obs: Any, starts: np.ndarray, masks: np.ndarray | None, state: Any) -> tuple[np.ndarray, Any]:
        return self._policy.predict(obs, state, starts, True, masks)


def _without(space: spaces.Space, keys: Sequence[str]) -> spaces.Space:
    if not keys:
        return space
    keys, parts = [keys] if isinstance(keys, str) else keys, parts_of(space)
    if not set(keys) < set(parts):
        raise ValueError(
            f"critic_only_keys must be some, but not all, of a Dict observation's keys. Got {list(keys)}, "
            f"and the observation's keys are {[key for key in parts if key is not None]}."
        )
    return spaces.Dict([(key, part) for key, part in parts.items() if key not in keys])
