"""A model's methods for PettingZoo's own loop, and its checks before it learns."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from sb3_stateful.cores import Core
from sb3_stateful.envs.games import SOLO_AGENT
from sb3_stateful.envs.normalization import Statistics
from sb3_stateful.envs.team import Agent, given_mask
from sb3_stateful.networks.actor import actor_core_of


def players(
    self: Any, given: Mapping[Agent, Any] | None = None, among: Iterable[Agent] | None = None
) -> dict[Agent, Any]:
    """The players of the fixed agents, with ``given`` over them. Raise if one ``among`` these agents has none."""
    known = {**self._opponents.players, **(given or {})}
    needed = self.agents if among is None else among
    if missing := [agent for agent in needed if agent in self._fixed and agent not in known]:
        raise ValueError(
            f"The agents {missing} were fixed, and a file does not keep their players. Give them again, as in "
            f"load(path, fixed_agents={{{missing[0]!r}: 'random'}}), or give fixed_agents={{}} to have them learn."
        )
    return known


def predict_agents(
    self: Any,
    observations: Mapping[Agent, Any],
    infos: Mapping[Agent, Any] | None = None,
    state: tuple[np.ndarray, ...] | None = None,
    deterministic: bool = False,
    *,
    agents: Iterable[Agent] | None = None,
) -> tuple[dict[Agent, Any], tuple[np.ndarray, ...]]:
    """Act in the PettingZoo env itself. Return each agent's action, and the state to pass next time.

    :param observations: As the env gives them. They are normalised here, if they were in training. In a
        turn-based game, give only that of the agent whose turn it is.
    :param infos: As the env gives them. They are needed if they hold the masks.
    :param state: What the last call for this game returned, or ``None`` at its start. It holds the memories of any
        fixed players too.
    :param deterministic: See :meth:`predict`.
    :param agents: Who is to act: the env's ``agents``. Give it if agents can leave, since an env still observes
        one that has just ended. Without it, all that are observed act, except any whose mask allows nothing.
    """
    if not isinstance(observations, Mapping):
        raise ValueError(
            f"predict_agents takes a dict of observations by agent, but got a {type(observations).__name__}. "
            "Unpack what reset() returns: observations, infos = env.reset(). If the env lists its observations, "
            f"give each the name of its agent, of {self.agents}."
        )
    infos = infos or {}
    team = self.game.team
    statistics = self.statistics
    acting = team.who_acts(observations, infos, agents, is_first_step=state is None)
    if self.game.is_solo:
        own = observations[SOLO_AGENT]
        masks = given_mask(None, infos.get(SOLO_AGENT))
        action, state = self.predict(
            own if statistics is None else statistics.applied_to(own), state, None, deterministic, masks
        )
        actions = team.members[0].actions
        return {SOLO_AGENT: actions.nearest_member(actions.flat(action))}, state  # type: ignore[return-value]

    self.players(among=acting)
    memories = {}
    if state and np.asarray(state[-1]).dtype == object:
        memories = state[-1].item()
        state = state[:-1]
    actions, new_state = own_moves(self, observations, infos, acting, state, deterministic)
    moves, memories = self._opponents.moves(memories, observations, infos, acting, deterministic)
    return actions | moves, (*new_state, *[np.full((1, 1), memories)] * bool(memories))


def own_moves(
    self: Any, observations: Any, infos: Any, acting: list[Agent], state: Any, deterministic: bool
) -> tuple[dict[Agent, Any], tuple[np.ndarray, ...]]:
    """What a team's networks choose, even for an agent that has a fixed player."""
    team = self.game.team
    observed = self.policy.observe_agents(observations, infos, acting)
    if self.statistics is not None:
        scaled = self.statistics.applied_to(observed.observations, slice(team.n_features))
        observed = observed._replace(observations=scaled)
    joint_actions, state = self.policy.decide(observed, state, None, deterministic)
    return team.actions_of(joint_actions[0], acting), state


def agent_actor(self: Any, agent: Agent) -> Core:
    """A copy of one agent's actor as a plain :class:`Core`, to study its state and its spikes.

    Its input is the agent's raw observation, flattened as by ``gymnasium.spaces.flatten`` and with images
    scaled to [0, 1]. Its output is the logits, or for a Box the values before tanh or clipping.
    """
    return actor_core_of(self, agent)


def note_masking(model: Any, needs_masks: bool) -> None:
    """Tell a single agent's policy whether it trains with masks, so that ``predict`` can insist on them."""
    model.collector.current()
    has_masks = model.collector.mask_source() is not None
    if needs_masks and not model.game.is_solo:
        observations, infos = model.env.get_attr("latest", 0)[0]
        has_masks = any(given_mask(observations[agent], infos.get(agent)) is not None for agent in observations)
    if needs_masks and not has_masks:
        raise ValueError(
            "learn got use_masking=True, but the env gives no action mask. Give it one as action_masks(), "
            "obs['action_mask'] or info['action_mask'], or leave out use_masking."
        )
    if model.game.is_solo:
        strength = 2 if has_masks and _has_joint_tables(model) else 1
        model.policy.masking.fill_(strength if has_masks else 0 if model.use_masking else -1)


def _has_joint_tables(model: Any) -> bool:
    layout = model.policy.actions.layout
    if layout.joint.stop == layout.width or model.collector.masks(model.collector.current()).shape[1] == layout.width:
        return False
    if model.policy.role.critic != "v":
        raise ValueError(f"{model.algorithm_name} chooses each axis alone, so it cannot obey a table. Use StatefulPPO.")
    return True


def refuse_normalized_sets(model: Any) -> None:
    entities = {key: flags for policy in model.policy.groups for key, flags in policy.spec.options.entities.items()}
    statistics = Statistics.of(model.get_vec_normalize_env())
    if (
        entities
        and statistics is not None
        and (statistics.observations or {}).keys() & {None, *entities, *entities.values()}
    ):
        raise ValueError(
            f"VecNormalize scales each row of {list(entities)} by statistics of its own, so their order would matter. "
            "Give it norm_obs=False, and the policy normalize_observations=True."
        )


def warn_of_layers_outside_the_policy(model: Any) -> None:
    optimizers = [
        *model._optimizers().values(),
        *(each for each in vars(model).values() if isinstance(each, Optimizer)),
    ]
    trained = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    for name, layer in vars(model).items():
        weights = layer.parameters() if isinstance(layer, nn.Module) and name != "policy" else ()
        if any(each.requires_grad and each not in trained for each in weights):
            warnings.warn(
                f"No optimiser trains model.{name}. To have it trained and saved, make it model.policy.{name}. If "
                "it is meant to stay as it is, call its requires_grad_(False).",
                stacklevel=6,
            )
