"""The policy for any core, under any algorithm."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._memory import WeightBudget
from sb3_stateful._options import merged
from sb3_stateful._transfer import to_host
from sb3_stateful._values import flag
from sb3_stateful.compat import recurrent_ppo, stock_networks
from sb3_stateful.compat.upgrade import built_policy
from sb3_stateful.compat.versions import stamp_format_version
from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.states import PolicyState, checked_arrays
from sb3_stateful.envs.spaces import check_action_space, check_observation_space, parts_of, storage, without
from sb3_stateful.masking.layout import MaskLayout, is_mask_key
from sb3_stateful.networks.building import build_networks
from sb3_stateful.networks.features import Extraction, Observation, preprocess
from sb3_stateful.networks.heads import Head, SDEHead
from sb3_stateful.networks.inference import act
from sb3_stateful.networks.modes import Modes
from sb3_stateful.networks.named_heads import make_head
from sb3_stateful.networks.network import ActorOutput, Network, PolicyOutput
from sb3_stateful.networks.normalizer import ObservationNormalizer, ValueScale
from sb3_stateful.networks.optimizers import Trained
from sb3_stateful.networks.options import ON_POLICY, PolicyOptions, Role
from sb3_stateful.networks.picklable import Picklable
from sb3_stateful.networks.predict import DroppedStateWatch, checked_batch, start_flags
from sb3_stateful.networks.row_features import flattened
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.spiking import SpikingRecipe
from sb3_stateful.networks.structured_head import with_pointed_sets
from sb3_stateful.networks.targets import Target
from sb3_stateful.plans.planner import Planner
from sb3_stateful.policies import sequences

_OF_LSTMS = ("lstm_hidden_size", "n_lstm_layers", "lstm_kwargs", "shared_lstm", "enable_critic_lstm")
OF_CORES = ("core", "core_kwargs", "skip_connection", *_OF_LSTMS)
_OF_OTHER_POLICIES = ("encoder", "encoder_kwargs", "decoder", "decoder_kwargs", "ticks", "carry_state", "clip_mean")
_OFF_POLICY_CRITICS = ("critics", "target")


@RecurrentActorCriticPolicy.register
class RecurrentPolicy(Picklable):
    """An actor and its critics, each: normaliser, features extractor, core, ``net_arch`` layers, head.

    It trains under every algorithm of this package, and under stock ``sb3_contrib.RecurrentPPO``. Under PPO and with
    no options it is sb3-contrib's LSTM policy, with an extractor chosen from the observation space.

    :param role: The heads that the algorithm needs, and its defaults. A subclass passes it on.
    :param core: ``"lstm"``, ``"gru"``, ``"mingru"``, ``"lru"``, ``"matrix"``, ``"attention"``, ``"mlp"``, or a
        :class:`Core` subclass.
    :param core_kwargs: The core's arguments after ``input_size``, such as ``hidden_size``.
    :param lstm_hidden_size: sb3-contrib's name for ``core_kwargs["hidden_size"]``.
    :param n_lstm_layers: sb3-contrib's name for ``core_kwargs["n_layers"]``.
    :param lstm_kwargs: sb3-contrib's name for more ``core_kwargs``.
    :param shared_lstm: Whether the critic reads the actor's core, which its loss then does not train.
    :param enable_critic_lstm: Whether the critic has a core of its own, as by default. With neither, it has no memory.
    :param critic_only_keys: Keys of a Dict observation that only the critic sees. Acting does not need them.
    :param critic_extractor_class: A features extractor for the critics, if it is not to be of the actor's class.
    :param normalize_observations: Whether to keep running statistics of the Box observations, and scale them to mean 0
        and deviation 1. ``"continuous"`` spares each entry for as long as it has only been 0 or 1. A list names the
        keys to treat so, whatever their spaces.
    :param normalize_values: On policy, whether the critic learns returns that are divided by their running size, so
        that the unit of the rewards does not matter. Its values are still in the env's units.
    :param skip_connection: Whether the layers after a core also read its input, so that the present need not pass
        through the memory.
    :param depends_on: For a part of the action, the choice that it comes after, such as ``{"machine": "job"}``. It
        sees that choice, and its mask may have a row for each. A Tuple's or a MultiDiscrete's parts go by index.
    :param entities: For each key whose ``[N, F]`` is a set of rows, the key that flags those that exist, or ``None``.
    :param points_at: For a ``Discrete(N)`` part of the action, the set that it picks a row of. For a bare Discrete,
        give just that key.
    :param agent_ids: In a game, whether an actor that several agents share is told which it plays. It is by default,
        unless it spikes.
    :param n_critics: Off policy, the number of critics, of which targets take the lowest.
    :param options: Those of SB3's ``ActorCriticPolicy``. ``activation_fn`` may be a name, such as ``"relu"``.
    """

    extractions: tuple[Extraction, Extraction]
    """How the actor's and the critics' extractors get their input."""
    actor_core: Core
    critic_core: Core | None
    """A V critic's. Each of :attr:`critics` holds its own."""
    critics: Any
    normalizer: ObservationNormalizer | None
    value_scale: ValueScale | None
    masking: Tensor
    """Above 0 if it last trained with masks, and 2 if they were joint tables. Below 0, they were switched off. Stock
    algorithms leave it at 0."""
    unused_in: ClassVar = {
        "predict": ("critic_core", "critic", "mlp_extractor.value_net", "value_net", *_OFF_POLICY_CRITICS),
        "acting": _OFF_POLICY_CRITICS,
    }
    _spiking: ClassVar[SpikingRecipe | None] = None
    _options: ClassVar = tuple(name for name in PolicyOptions.model_fields if name not in _OF_OTHER_POLICIES)
    _defaults: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        role: Role = ON_POLICY,
        **options: Any,
    ) -> None:
        over_own = role._replace(defaults=merged(self._defaults, role.defaults))
        spec = NetworkSpec(type(self).__name__, options, self._options, over_own, self._spiking)
        check_action_space(action_space)
        if role.seat is None:
            check_observation_space(observation_space)
            spec.check_keys([observation_space])
        super().__init__(observation_space, action_space, normalize_images=spec.options.normalize_images)
        self.spec = spec
        self.role = role
        self.activation_fn = spec.options.activation_fn
        self.shared_lstm = spec.options.shared_lstm
        self.enable_critic_lstm = spec.options.enable_critic_lstm
        self.skip_connection = spec.options.skip_connection
        self.actor_space = without(observation_space, spec.options.critic_only_keys)
        if not parts_of(self.actor_space):
            raise ValueError("critic_only_keys must be some, but not all, of a Dict observation's keys.")
        with WeightBudget(options):
            self.head = self.make_head()
            build_networks(self)
        self.actions = self.head.actions
        self.use_sde = isinstance(self.head, SDEHead)
        self._squash_output = self.head.squashed
        self.has_memory = any(self.initial_state(1))
        self.target: Any = None
        self.masking = nn.Buffer(torch.zeros(()))
        self.planner = Planner()
        self._modes = Modes()
        self._last_read: dict[str, Any] = {}
        self._dropped_state = DroppedStateWatch()
        self._played = recurrent_ppo.Played()
        stamp_format_version(self)
        self.trained: dict[str, Trained] = {}
        """By the name of the attribute that holds each optimiser."""
        for name, weights in self._weights_by_optimizer().items():
            adam_defaults = {"eps": 1e-5} if role.critic == "v" else {}  # SB3's
            setattr(self, name, spec.optimizer(weights.values(), lr_schedule(1), adam_defaults))
            self.trained[name] = Trained(getattr(self, name), weights)
        self.register_load_state_dict_post_hook(_follow_weights)
        self.own_attributes = frozenset(vars(self))
        """Plans watch these. Any other is a user's, which only a user's code reads."""

    def make_head(self) -> Head:
        return make_head(self.role.head, self.action_space, self.spec.options)

    _from_contents: Any = classmethod(built_policy)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        role = {} if self.role == ON_POLICY else {"role": self.role}
        return spaces | {"lr_schedule": self._dummy_schedule} | role | self.spec.given

    # The networks

    @property
    def groups(self) -> list["RecurrentPolicy"]:
        """The policies that a model trains. One agent is one group of one."""
        return [self]

    @property
    def actor_network(self) -> Network:
        layers = self.mlp_extractor.policy_net, self.action_net
        parts = self.normalizer, self.pi_features_extractor, self.actor_core
        return Network(self.extractions[0], *parts, layers, self.skip_connection and not self.spec.spiking)

    @property
    def critic_networks(self) -> list[Network]:
        if self.role.critic != "v":
            return [critic.network(self.extractions[1], self.normalizer) for critic in self.critics]
        layers = [part for part in (self.critic, self.mlp_extractor.value_net, self.value_net) if part is not None]
        parts = self.normalizer, self.vf_features_extractor, self.critic_core
        return [Network(self.extractions[1], *parts, layers, self.skip_connection)]

    def __getattr__(self, name: str) -> Any:
        if name in stock_networks.NAMES and name not in vars(self).get("_modules", ()):
            return stock_networks.named(self, name)
        return super().__getattr__(name)

    def _weights_by_optimizer(self) -> dict[str, dict[str, nn.Parameter]]:
        """An extractor that a Q critic shares is the actor's to train, as in SB3."""
        if self.role.critic == "v":  # Here, a layer called target or critics is the user's.
            return {"optimizer": dict(self.named_parameters())}
        weights = {name: each for name, each in self.named_parameters() if not name.startswith("target.")}
        of_critics = {name: weights.pop(name) for name in list(weights) if name.startswith("critics.")}
        return {"optimizer": weights} | ({"critic_optimizer": of_critics} if of_critics else {})

    def prepare(self) -> None:
        """Hand the optimisers, and off policy the target, whatever has been added or replaced."""
        _follow_weights(self)
        if self.role.critic != "v" and (self.target is None or not self.target.follows(self)):
            shared = [self.spec, self.head, self.normalizer, *(getattr(self, name) for name in self.trained)]
            if self.role.head == "squashed_gaussian" and not (self.shared_lstm or self.share_features_extractor):
                shared += self.actor_network.modules()  # SAC's targets use the actor itself.
            self.target = None
            self.target = Target(self, shared)
            self.target.policy.trained = {}

    def set_training_mode(self, mode: bool) -> None:
        self._modes.set(self, mode)

    def reset_noise(self, n_envs: int = 1) -> None:
        if isinstance(self.head, SDEHead):
            self.head.reset_noise(self.log_std, n_envs)

    def initial_state(self, n_envs: int) -> PolicyState:
        critic = () if self.critic_core is None else start_state(self.critic_core, n_envs, self.device)
        return PolicyState(start_state(self.actor_core, n_envs, self.device), critic)

    # Running them

    def unroll(self, obs: Observation, state: PolicyState, starts: Tensor, masks: Tensor | None) -> PolicyOutput:
        """Run the actor, and on policy the critic. Acting, every loss and ``predict`` obey an override of this.

        :param obs: ``[T * B, ...]``, time first. In a game, each row is the agent's flattened observation, followed by
            its id if it has one, and by what a centralised V critic reads.
        :param starts: bool ``[T, B]``
        :param masks: bool ``[T * B, width]``, already validated.
        """
        features = self.actor_features(obs).unflatten(0, starts.shape)
        actor = with_pointed_sets(self, self.unroll_actor(features, state.actor, starts), obs)
        if self.role.critic != "v":
            return PolicyOutput(self.distribution(actor, masks), None, state._replace(actor=actor.state), actor)
        (critic,) = self.critic_networks
        if not self.share_features_extractor:
            features = critic.features(obs).unflatten(0, starts.shape)
        memory = critic.remember([features], state.critic, starts)
        # As in sb3-contrib, only the actor's loss trains a shared core.
        values = critic.finish(actor.memory.detach() if self.shared_lstm else memory.rows())[1].squeeze(1)
        values = values if self.value_scale is None else self.value_scale(values)
        return PolicyOutput(self.distribution(actor, masks), values, PolicyState(actor.state, memory.state), actor)

    def actor_features(self, obs: Any) -> Tensor:
        """What ``actor_core`` is fed, ``[N, F]``."""
        if (seat := self.role.seat) is not None:
            obs = obs[:, : spaces.flatdim(self.observation_space) + seat.id_width]
        return self.actor_network.features(obs)

    extract_features: Any = actor_features

    def unroll_actor(self, features: Tensor, state: State, starts: Tensor) -> ActorOutput:
        """Run the actor alone on ``features``, ``[T, B, F]``."""
        network = self.actor_network
        memory = network.remember([features], state, starts)
        rows = memory.rows()
        latent, outputs = network.finish(rows)
        return ActorOutput(outputs, latent, rows, memory.state, memory.stats, memory.parts[-1])

    def distribution(self, actor: ActorOutput, masks: Tensor | None) -> Any:
        sets = () if actor.sets is None else (actor.sets,)
        return self.head(actor.parameters, masks, actor.latent, getattr(self, "log_std", None), *sets)

    @property
    def has_own_unroll(self) -> bool:
        return getattr(self.unroll, "__func__", None) is not _UNROLL

    def unroll_without_critic(self, obs: Any, state: State, starts: Tensor, masks: Tensor | None) -> PolicyOutput:
        """:meth:`unroll`, for ``obs`` that may lack what only a critic reads. Its values mean nothing."""
        if not self.has_own_unroll:
            actor = self.unroll_actor(self.actor_features(obs).unflatten(0, starts.shape), state, starts)
            actor = with_pointed_sets(self, actor, obs)
            return PolicyOutput(self.distribution(actor, masks), None, PolicyState(actor.state, ()), actor)
        if (seat := self.role.seat) is not None and self.role.critic == "v":
            obs = nn.functional.pad(obs, (0, sum(map(spaces.flatdim, seat.view)) + seat.n_more))
        elif isinstance(obs, dict):
            blanks = {key: torch.tensor(blank, device=self.device) for key, blank in self.completed({}).items()}
            obs = {key: blank.expand(starts.numel(), *blank.shape) for key, blank in blanks.items()} | obs
        return self.unroll(obs, self.initial_state(starts.shape[1])._replace(actor=state), starts, masks)

    def completed(self, observation: Any) -> Any:
        """One observation, with a blank for each key that only critics read and that it lacks."""
        if not isinstance(observation, dict):
            return observation
        parts = parts_of(self.observation_space)
        keys = parts.keys() - parts_of(self.actor_space).keys()
        return {key: storage(parts[key]) + getattr(parts[key], "start", 0) for key in keys} | observation

    def state_after(self, obs: Observation, state: PolicyState, starts: Tensor) -> PolicyState:
        """Off policy, that of :meth:`unroll`, with no work on outputs that nobody reads."""
        if self.has_own_unroll:
            return self.unroll(obs, state, starts, None).state
        features = self.actor_features(obs).unflatten(0, starts.shape)
        return state._replace(actor=self.actor_core.unroll(features, state.actor, starts).state)

    def tracked(self, obs: Observation) -> Observation:
        """Those parts of a batch of observations that the normaliser keeps statistics of, as it reads them."""
        space: Any = self.extractions[1].space
        assert self.normalizer is not None
        if isinstance(space, spaces.Dict):
            space = spaces.Dict([(key, space[key]) for key in self.normalizer.read_keys])
        return preprocess(obs, space, self.normalize_images)

    def as_input(self, obs: Observation) -> Observation:
        """A batch of the agent's own observations as :meth:`unroll_without_critic` takes them."""
        return obs if self.role.seat is None else flattened(obs, self.observation_space)

    # For users

    evaluate_sequence = sequences.evaluate_sequence

    def predict(
        self,
        observation: Any,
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
        if self.role.seat is not None:
            raise ValueError("This policy is one group's in a game. Act with the model's predict_agents or predict.")
        if self.training:
            self.set_training_mode(False)
        obs, n_envs, is_batch = checked_batch(observation, self.actor_space, self.observation_space)
        starts = start_flags(episode_start, n_envs)
        masks = self.legal_actions(obs, action_masks, n_envs)
        is_deterministic = deterministic if type(deterministic) is bool else flag("deterministic", deterministic)
        actions, *parts = act(self, obs, checked_arrays(state), starts, masks, is_deterministic)
        self._dropped_state.observe(state is None and bool(parts) and not starts.all())
        actions = self.actions.to_env(actions)
        if not is_batch:
            actions = actions[0] if actions.dtype == object else actions.squeeze(0)
        return actions, tuple(parts)

    def legal_actions(self, obs: Any, action_masks: Any, n_rows: int) -> np.ndarray | None:
        """The masks that a user gave, checked, or else those in ``obs``."""
        layout = self.actions.layout
        if action_masks is not None:
            action_masks = to_host(action_masks) if isinstance(action_masks, Tensor | dict) else action_masks
            return (layout or MaskLayout(self.action_space)).validate(action_masks, n_rows, may_be_rows=True)
        if layout is None:
            return None
        masking = self.masking_on_host()
        if masking >= 0 and isinstance(obs, dict) and any(map(is_mask_key, obs)):
            return layout.validate(layout.observed(obs), n_rows, may_be_rows=True)
        if masking > 0:
            raise ValueError(
                "This model was trained with action masks, but got none, so it could choose an illegal action. Pass "
                "action_masks=..., or evaluate with sb3_stateful's evaluate_policy or EvalCallback, which find them."
            )
        return None

    def masking_on_host(self) -> float:
        """Reading :attr:`masking` at every call would make ``predict`` wait twice for a GPU."""
        masking: Any = self._buffers["masking"]
        if masking.is_cpu:
            return masking.item()
        version = masking.data_ptr(), masking._version
        if self._last_read.get("version") != version:
            self._last_read.update(version=version, value=masking.item())
        return self._last_read["value"]

    # What stock RecurrentPPO calls

    lstm_actor: Any = property(recurrent_ppo.Packing.of)
    forward = recurrent_ppo.forward
    get_distribution = recurrent_ppo.get_distribution
    predict_values = recurrent_ppo.predict_values
    evaluate_actions = recurrent_ppo.evaluate_actions
    _predict: Any = recurrent_ppo.predict_tensors


_UNROLL = RecurrentPolicy.unroll


def _follow_weights(policy: RecurrentPolicy, *_: Any) -> None:
    """``load_state_dict(assign=True)`` replaces every weight. A target has no optimiser of its own."""
    weights = policy._weights_by_optimizer()
    for name, trained in policy.trained.items():
        trained.update(getattr(policy, name), weights[name])
