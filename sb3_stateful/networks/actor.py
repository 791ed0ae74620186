"""The one thing that diagnostics and export ask of a model: its actor."""

import copy
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_stateful.cores import Core, State
from sb3_stateful.cores.chain import Chain, NoCore
from sb3_stateful.cores.derived import refresh_derived_weights
from sb3_stateful.cores.quantized import round_for_good
from sb3_stateful.envs.actions import ActionMap
from sb3_stateful.envs.games import SOLO_AGENT
from sb3_stateful.envs.normalization import Scaling, Statistics, trained_statistics
from sb3_stateful.envs.rows import columns_of
from sb3_stateful.networks.row_features import unflattened, with_id

Model = BaseAlgorithm | BasePolicy
Normalization = VecNormalize | Literal[False] | None


class Actor(NamedTuple):
    """One agent's policy, and the statistics that are kept outside it.

    :param scalings: They apply in turn, each to its key of the observation, which is ``None`` outside a Dict.
    :param columns: In a game, the agent's among the team's features. Its policy reads those as a flat row.
    :param agent_id: What follows them in that row.
    """

    policy: Any
    scalings: Sequence[tuple[Any, Scaling]] = ()
    columns: slice | None = None
    agent_id: Sequence[float] = ()

    @property
    def core(self) -> Core:
        return getattr(self.policy, "actor_core", NoCore(1))

    def scaled(self, obs: Any) -> Any:
        """A batch of observations as the policy takes it. A dict may lack keys."""
        parts = dict(obs) if isinstance(obs, dict) else {None: obs}
        for key, (mean, std, limit) in self.scalings:
            if (x := parts.get(key)) is not None:
                x = x.double() if x.element_size() == 8 else x.float()
                parts[key] = Scaling(x.new_tensor(mean), x.new_tensor(std), limit)(x).float()
        obs = parts.get(None, parts)
        return with_id(obs, self.agent_id)

    def act(self, scaled: Any, state: State, starts: Tensor, masks: Tensor | None = None) -> tuple[Tensor, State]:
        """One deterministic step, to the env's actions and the next state. ``starts`` is bool ``[1, B]``."""
        policy = self.policy
        if not hasattr(policy, "unroll"):  # SB3's own algorithms have neither state nor masks.
            return ActionMap(policy.action_space, policy.squash_output).to_env(policy._predict(scaled, True)), ()
        output = policy.unroll_without_critic(scaled, state, starts, masks)
        return policy.head.actions.to_env(output.distribution.mode()), output.state.actor

    def refuse_overrides(self, user: str, *methods: str) -> None:
        """``user`` runs the policy's parts without these methods, so it cannot obey a subclass's."""
        for name in methods:
            if hasattr(self.policy, name) and not getattr(self.policy, name).__module__.startswith("sb3_stateful."):
                raise ValueError(
                    f"{type(self.policy).__name__} overrides {name}, which {user} would leave out. Move that code into "
                    "a core or a features extractor, or use export_onnx or export_torch, which obey it."
                )


class RowFeatures(nn.Module):
    """From raw observations, as flat rows with images in [0, 1], to what the actor's core is fed."""

    def __init__(self, actor: Actor, user: str) -> None:
        super().__init__()
        actor.refuse_overrides(user, "unroll", "unroll_actor", "actor_features")
        self._scaled = actor._replace(policy=None).scaled  # A copy of the actor should not hold the critics.
        self._space: Any = actor.policy.observation_space if actor.columns is None else None  # A game's rows stay flat.
        self._network = network = actor.policy.actor_network
        self.normalizer = network.normalizer  # These two are submodules, so that they move and train with this one.
        self.extractor = network.extractor

    def forward(self, rows: Tensor) -> Tensor:
        obs = unflattened(rows, self._space, self._network.extraction.normalize_images)
        return self._network.extract(self._scaled(obs))


def row_units(space: spaces.Space) -> np.ndarray:
    """What each entry of an observation is divided by in a flat row. An image inside a Tuple is left as it is."""
    return np.where(columns_of(lambda _, part: is_image_space(part), space), 255, 1)


def policy_of(model: Model) -> Any:
    return getattr(model, "policy", model)


def actor_of(model: Model, agent: Any = None, vec_normalize: Normalization = False) -> Actor:
    """A copy on the CPU, without gradients, and with pruned or quantised weights as they are applied.

    :param agent: In a game, whose.
    :param vec_normalize: As in :func:`export_onnx`, where ``None`` stands for the model's own statistics.
    """
    policy = policy_of(model)
    team = getattr(policy, "team", None)
    if team is None and not hasattr(policy, "actor_core"):
        raise ValueError(
            f"This needs a model with one of sb3-stateful's policies, but got {type(policy).__name__}. For a saved "
            "model, or one with sb3-contrib's LSTM policy, give what StatefulPPO.load(path) returns."
        )
    statistics = _statistics_for(model, vec_normalize)
    if statistics is not None and not statistics.fit(policy):
        raise ValueError(
            f"{statistics._described()}, but it observes {policy.observation_space}. Give the VecNormalize that the "
            "model was trained with. If a wrapper such as VecFrameStack came after it, export with vec_normalize=False "
            "and apply both yourself."
        )
    scalings = [] if statistics is None else list(statistics.scalings().items())
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    for module in policy.modules():
        refresh_derived_weights(module)
    round_for_good(policy)
    if team is None:
        if agent not in (None, SOLO_AGENT):
            raise ValueError(f"agent={agent!r} is only for a game, but this model plays a plain env. Leave it out.")
        return Actor(policy, scalings)

    if agent is None and team.n_agents > 1:
        raise ValueError(f"Each agent of a team has its own actor. Choose one with agent=, from {team.agents}.")
    agent = team.agents[0] if agent is None else agent
    policy.require_learner(agent)
    policy.of(agent).masking.copy_(policy.masked[team.index(agent)])
    if policy.normalizer is not None:
        (running,) = policy.normalizer.parts
        scalings.append((None, Scaling(running.center.numpy(), 1 / running.scale.numpy(), np.inf)))
    columns = team.member(agent).features
    return Actor(
        policy.of(agent), [(key, scaling.of(columns)) for key, scaling in scalings], columns, policy.id_of(agent)
    )


def _statistics_for(model: Model, vec_normalize: Normalization) -> Statistics | None:
    """Those that were given, or else the model's."""
    if vec_normalize is False or isinstance(vec_normalize, VecNormalize):
        return Statistics.of(vec_normalize or None)
    if vec_normalize is not None:
        raise ValueError(
            f"vec_normalize must be a VecNormalize or False, but got {vec_normalize!r}. "
            "Pass model.get_vec_normalize_env(), or VecNormalize.load(path, env)."
        )
    is_stock_off_policy = hasattr(model, "replay_buffer") and not hasattr(model, "statistics")
    if isinstance(model, BasePolicy) or (is_stock_off_policy and model.env is None):
        raise ValueError(
            f"This {type(model).__name__} does not know whether it was trained under VecNormalize. If it was, give "
            "vec_normalize=<that wrapper>, and if not, vec_normalize=False. Export the model itself, if this is only "
            "its policy."
        )
    return trained_statistics(model)


def actor_core_of(model: Any, agent: Any) -> Core:
    """See ``agent_actor``."""
    actor = actor_of(model, agent, None)
    policy = actor.policy
    network = policy.actor_network
    parts = RowFeatures(actor, "agent_actor"), network.core, nn.Sequential(*network.layers)
    core = Chain(spaces.flatdim(policy.observation_space), *parts, policy.head.n_outputs, network.skips)
    return core.to(model.device).requires_grad_()


def not_spiking(model: Model, user: str) -> ValueError:
    return ValueError(
        f"{user} needs a spiking actor, and this {type(policy_of(model)).__name__} has none. Give it a model with "
        "SpikingPolicy, PopSANPolicy, PopSANTD3Policy, PopSANSACPolicy or SpikingDQNPolicy, or a core with "
        "spiking_layers."
    )
