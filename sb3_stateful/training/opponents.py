"""Agents that play but do not learn: at random, by a script, or by a trained model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_stateful._options import option_names
from sb3_stateful.cores.states import state_to_arrays
from sb3_stateful.envs.actions import Actions, DiscreteActions
from sb3_stateful.envs.normalization import normalized, trained_statistics
from sb3_stateful.envs.team import Agent, Team, mask_of


class Opponents:
    """:param players: For some agents: ``"random"``, a model, or a function ``(observation, info) -> action``."""

    def __init__(self, team: Team, players: Any) -> None:
        if not isinstance(players, Mapping):
            raise ValueError(f"fixed_agents must be a dict of players by agent, but got {players!r}.")
        for agent, player in players.items():
            _check_player(team, agent, player)
        self._team, self.players = team, dict(players)
        self._states: dict[Any, dict[Agent, Any]] = {}
        """For each env, the memory of each model that has moved in its episode."""

    def play(
        self, env: Any, acting: np.ndarray, starts: np.ndarray, joint_actions: np.ndarray, deterministic: bool
    ) -> None:
        """Write their moves in a VecEnv into ``joint_actions``. ``acting`` is bool ``[n_envs, N]``."""
        for index, (observations, infos) in enumerate(env.get_attr("latest") if self.players else ()):
            movers = [agent for agent, acts in zip(self._team.agents, acting[index], strict=True) if acts]
            for agent, action in self.moves(index, starts[index], observations, infos, movers, deterministic).items():
                joint_actions[index, self._team.member(agent).decoded] = np.ravel(action)

    def moves(
        self, env: Any, is_start: bool, observations: Any, infos: Any, movers: list[Agent], deterministic: bool
    ) -> dict[Agent, Any]:
        """The actions of the fixed agents among ``movers``. ``env`` says whose memories to use."""
        if is_start or env not in self._states:
            self._states[env] = {}
        moves, states = {}, self._states[env]
        for agent in (agent for agent in movers if agent in self.players):
            player, actions = self.players[agent], self._team.member(agent).actions
            observation, info = observations[agent], infos.get(agent) or {}
            mask = mask_of(agent, actions, observation, info, may_be_empty=False)
            if isinstance(player, str):
                action = _at_random(actions, mask)
            elif hasattr(player, "predict"):
                state = states.get(agent)
                action, states[agent] = _predicted(player, agent, observation, info, mask, state, deterministic)
            else:
                action = player(observation, info)
            moves[agent] = _checked(agent, actions, mask, action)
        return moves


def is_team(player: Any) -> bool:
    """Whether it is a model that plays a PettingZoo game."""
    return hasattr(player, "players") and not player.policy.is_solo


def _check_player(team: Team, agent: Agent, player: Any) -> None:
    member = team.member(agent)
    is_player = player == "random" if isinstance(player, str) else hasattr(player, "predict") or callable(player)
    if not is_player or hasattr(player, "agent_states"):  # The second is a team's policy, which has no statistics.
        raise ValueError(
            f"The player of {agent!r} must be 'random', a model, or a function (observation, info) -> action, but got "
            f"{player!r}. For a saved model, give what load returns."
        )
    if is_team(player):
        actions = player.policy.team.member(agent).actions.space
    else:
        actions = getattr(player, "action_space", member.actions.space)
    if actions != member.actions.space:
        raise ValueError(
            f"The player of {agent!r} has the actions {actions}, but the agent has {member.actions.space}."
        )


def _at_random(actions: Actions, mask: np.ndarray | None) -> np.ndarray:
    if not isinstance(actions, DiscreteActions):
        return actions.decode(np.random.uniform(-1, 1, actions.width))
    return actions.decode(np.random.random(actions.width) + (0 if mask is None else mask))


def _predicted(
    model: Any, agent: Agent, observation: Any, info: Any, mask: Any, state: Any, deterministic: bool
) -> tuple[Any, Any]:
    if is_team(model):
        # A state that is None in many envs in a row would look to the model like one that is being dropped.
        state = state_to_arrays(model.policy.actor_state(1)) if state is None else state
        actions, state = model.predict_agents({agent: observation}, {agent: info}, state, deterministic, agents=[agent])
        return actions[agent], state
    if isinstance(observation, dict) and not isinstance(getattr(model, "observation_space", None), spaces.Dict | None):
        observation = observation["observation"]  # PettingZoo's board games keep the mask beside this key.
    if statistics := trained_statistics(model):
        observation = normalized(observation, statistics)
    masks = {"action_masks": mask} if mask is not None and "action_masks" in option_names(model.predict) else {}
    return model.predict(observation, state, np.array([state is None]), deterministic, **masks)


def _checked(agent: Agent, actions: Actions, mask: np.ndarray | None, action: Any) -> Any:
    flat = np.ravel(action)
    is_valid = flat.dtype.kind in "biuf" and flat.shape == actions.low.shape and np.isfinite(flat).all()
    if is_valid and isinstance(actions, DiscreteActions):
        chosen = actions.encoded(flat) & (True if mask is None else mask)
        is_valid = chosen.sum() == len(flat) and not (flat % 1).any()
    if not is_valid:
        hint = "A model gets it only if its predict takes action_masks, which StatefulPPO.load gives to SB3's PPO"
        legal = "" if mask is None else f" under the mask {mask.astype(int).tolist()}. {hint}"
        raise ValueError(f"The player of {agent!r} chose {action!r}, which is no action of {actions.space}{legal}.")
    return actions.for_env(flat)
