"""Giving a policy the modules that its options and its role ask for, under SB3's names.

The order in which they are made fixes their initial weights, and their places in the optimiser.
"""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_stateful._options import warn_of_no_effect
from sb3_stateful.cores import MLPCore
from sb3_stateful.cores.chain import NoCore
from sb3_stateful.envs.rows import columns_of, row_space
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.networks.features import Extraction, Pixels
from sb3_stateful.networks.network import hidden_layers, init_orthogonally, scale_weights
from sb3_stateful.networks.normalizer import ObservationNormalizer, SetInRow, ValueScale
from sb3_stateful.networks.q_critic import QCritic
from sb3_stateful.networks.row_features import RowExtractor
from sb3_stateful.networks.sets import sets_in


def build_networks(policy: Any) -> None:
    spec = policy.spec
    for_actor = spec.extraction(policy.actor_space, for_actor=True)
    is_whole = policy.actor_space is policy.observation_space and for_actor.extractor_class is not Pixels
    is_whole &= spec.options.critic_extractor_class is None
    for_critic = for_actor if is_whole else spec.extraction(policy.observation_space)
    is_centralized = policy.role.seat is not None and bool(policy.role.seat.view)
    policy.share_features_extractor = spec.options.share_features_extractor and is_whole and not is_centralized
    if spec.given.get("share_features_extractor") and not policy.share_features_extractor:
        warn_of_no_effect("share_features_extractor", "the critic reads something else than the actor does")
    if policy.shared_lstm and policy.role.critic == "v" and not policy.share_features_extractor:
        raise ValueError(
            "With shared_lstm=True the critic reads only the actor's core, so it can have neither its own features "
            "extractor, nor critic_only_keys, nor a view of the whole game. Use enable_critic_lstm=True instead."
        )
    _build_inputs(policy, for_actor, for_critic)
    policy.actor_core = spec.actor_core(policy.features_dim, policy.head.n_outputs, for_actor)
    memory_size = policy.actor_core.core.output_size if spec.spiking else _width_after(policy, policy.actor_core)
    critic_size = _build_value_core(policy, memory_size)

    widths = [] if spec.spiking else spec.layers("actor", for_actor)
    policy.mlp_extractor = MlpExtractor(memory_size, {"pi": widths}, policy.activation_fn, "cpu")
    critic_widths = spec.layers("critic", for_critic)
    if policy.role.critic == "v":
        policy.mlp_extractor.value_net = hidden_layers([critic_size, *critic_widths], policy.activation_fn)
        policy.mlp_extractor.latent_dim_vf = [critic_size, *critic_widths][-1]
    latent_size = policy.mlp_extractor.latent_dim_pi
    # A spiking actor's decoder gives the outputs.
    policy.action_net = nn.Identity() if spec.spiking else nn.Linear(latent_size, policy.head.n_outputs)
    policy.head.build(latent_size, policy.actor_space)
    if (log_std := policy.head.initial_log_std(latent_size)) is not None:
        policy.log_std = log_std
    if policy.role.critic == "v":
        policy.value_net = nn.Linear(policy.mlp_extractor.latent_dim_vf, 1)
    policy.value_scale = ValueScale() if spec.options.normalize_values else None
    n_critics = spec.options.n_critics if policy.role.critic == "q" else 0
    policy.critics = nn.ModuleList(_q_critic(policy, for_critic, memory_size, critic_widths) for _ in range(n_critics))
    _initialize(policy)
    if policy.role.critic == "v":
        _warn_of_unreplayable_layers(policy)


def _build_inputs(policy: Any, for_actor: Extraction, for_critic: Extraction) -> None:
    """The extractors and the normaliser. In a game, these read flat rows."""
    seat = policy.role.seat
    space = policy.observation_space
    if seat is None:
        policy.extractions = for_actor, for_critic
        extractor = for_actor.build()
        parts = {key: part for key, part in parts_of(space).items() if policy.spec.normalizes(key, part)}
        sets = sets_in(space, policy.spec.options.entities)
        shapes = {key: _shape_as_read(part) for key, part in parts.items()}
        tracked = {key: np.ones(shape[1:] if key in sets else shape, bool) for key, shape in shapes.items()}
        normalizer = policy.spec.normalizer(tracked, sets)
    else:
        policy.extractions = (policy.spec.extraction(row_space(space), is_state=True),) * 2
        extractor = RowExtractor([(space, for_actor)], seat.id_width)
        normalizer = _row_normalizer(policy.spec, space, seat)
    policy.features_extractor = policy.pi_features_extractor = extractor
    policy.features_dim = int(extractor.features_dim)
    if policy.role.critic == "v":
        policy.vf_features_extractor = _critic_extractor(policy, for_critic)
    policy.is_normalized = bool(normalizer.keys)
    policy.normalizer = normalizer if normalizer.keys and policy.role.has_normalizer else None


def _row_normalizer(spec: Any, space: spaces.Space, seat: Any) -> ObservationNormalizer:
    """For a game's flat rows. The columns of a set are left to statistics that its rows share."""
    tracked: list[np.ndarray] = []
    places = []
    observed: Any
    for index, observed in enumerate([space, *seat.view]):
        sets = {} if index and seat.is_state else sets_in(observed, spec.options.entities)
        columns = {}
        for key, part in parts_of(observed).items():
            first = sum(map(len, tracked))
            columns[key] = slice(first, first + spaces.flatdim(part))
            tracked.append(columns_of(spec.normalizes, part, key) & (key not in sets))
        tracked.append(np.zeros(0 if index else seat.id_width, bool))
        for key, flags in sets.items():
            if spec.normalizes(key, observed[key]):
                places.append(SetInRow(columns[key], columns.get(flags), observed[key].shape))
    row = np.concatenate([*tracked, np.zeros(seat.n_more, bool)])
    return spec.normalizer({None: row} if row.any() or places else {}, places=places)


def _shape_as_read(space: Any) -> tuple[int, ...]:
    return space.shape if isinstance(space, spaces.Box | spaces.MultiBinary) else (spaces.flatdim(space),)


def _critic_extractor(policy: Any, extraction: Extraction) -> Any:
    seat = policy.role.seat
    if policy.share_features_extractor:
        return policy.features_extractor
    if seat is None:
        return extraction.build()
    own = [(policy.observation_space, extraction)] if policy.role.critic == "v" else []
    if own and seat.id_width:
        ids = spaces.MultiBinary(seat.id_width)
        own.append((ids, Extraction.of(ids, None, {}, True)))
    view = [(space, policy.spec.extraction(space, is_state=seat.is_state)) for space in seat.view]
    return RowExtractor(own + view, seat.n_more)


def _width_after(policy: Any, core: Any) -> int:
    return core.output_size + policy.skip_connection * core.input_size


def _build_value_core(policy: Any, memory_size: int) -> int:
    """Return the width that a V critic's layers read. As in sb3-contrib, a Linear may stand in for its core."""
    policy.critic_core = None
    if policy.role.critic != "v":
        return 0
    size = int(policy.vf_features_extractor.features_dim)
    if policy.enable_critic_lstm:
        policy.critic_core = policy.spec.core(size)
    policy.critic = None if policy.shared_lstm or policy.enable_critic_lstm else nn.Linear(size, memory_size)
    return memory_size if policy.critic_core is None else _width_after(policy, policy.critic_core)


def _q_critic(policy: Any, extraction: Extraction, memory_size: int, widths: list[int]) -> QCritic:
    """It has a core only beside an actor with memory, since replay otherwise draws single steps."""
    role = policy.role
    extractor = _critic_extractor(policy, extraction)
    has_core = policy.enable_critic_lstm and bool(policy.actor_core.initial_state(1))
    n_beside = role.n_context + has_core * role.action_width
    core = policy.spec.core(extractor.features_dim + n_beside) if has_core else None
    n_beside += policy.shared_lstm * memory_size
    return QCritic(extractor, core, n_beside, role.action_width, (widths, policy.activation_fn))


def _initialize(policy: Any) -> None:
    """With SB3's gains. Cores with memory are left out, since each has an initialisation of its own."""
    if not policy.spec.options.ortho_init:
        for module, gain in zip((policy.mlp_extractor, policy.action_net), policy.head.gains, strict=True):
            scale_weights(module, gain)
        return
    critics = policy.critic_networks
    extractors = [(network.extractor, 2**0.5) for network in (policy.actor_network, *critics)]
    hidden = [policy.mlp_extractor, *(critic.hidden for critic in policy.critics)]
    hidden += [core for core in policy.modules() if isinstance(core, MLPCore)]
    others = [(module, 2**0.5) for module in hidden] + [(policy.action_net, 0.01)]
    others += [(critic.layers[-1], 1.0) for critic in critics]
    are_last = isinstance(policy.actor_core, NoCore) and not policy.share_features_extractor  # As in stock PPO
    init_orthogonally(others + extractors if are_last else extractors + others)


def _warn_of_unreplayable_layers(policy: nn.Module) -> None:
    for name, layer in policy.named_modules():
        drops = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
        if drops or isinstance(layer, nn.modules.batchnorm._BatchNorm):
            warnings.warn(
                f"The layer {name} ({type(layer).__name__}) acts differently in the rollout and in the update, "
                "so PPO cannot replay its own actions (see train/replay_error). Remove it; LayerNorm is safe.",
                stacklevel=4,
            )
