"""Agents that play but do not learn: at random, by a script, or by a trained model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_stateful._options import option_names
from sb3_stateful.cores.states import state_to_arrays
from sb3_stateful.envs.actions import ActionMap, action_map
from sb3_stateful.envs.normalization import trained_statistics
from sb3_stateful.envs.team import Agent, Team, mask_of

Memories = dict[Agent, Any]
"""In one game: the state of each model that has moved, and under ``(_DRAWN, agent)``, a place in a list of players."""
_DRAWN = "drawn for"


class Opponents:
    """
    :param players: For some agents: ``"random"``, a model, or a function ``(observation, info) -> action``. Of a list
        of those, one is drawn for each game, and agents with the same list get the same one.
    """

    def __init__(self, team: Team, players: Any) -> None:
        if not isinstance(players, Mapping):
            raise ValueError(f"fixed_agents must be a dict of players by agent, but got {players!r}.")
        self.players = team.by_agent(players)
        for agent, player in self.players.items():
            if isinstance(player, list | tuple) and not player:
                raise ValueError(f"The list of players for {agent!r} is empty. Put at least one in it.")
            for each in player if isinstance(player, list | tuple) else [player]:
                _check_player(team, agent, each)
        self._team = team
        self.memories: dict[int, Memories] = {}
        """By env."""

    def play(
        self, env: Any, acting: np.ndarray, starts: np.ndarray, joint_actions: np.ndarray, deterministic: bool
    ) -> None:
        """Write their moves in a VecEnv into ``joint_actions``. ``acting`` is bool ``[n_envs, N]``."""
        for index, (observations, infos) in enumerate(env.get_attr("latest") if self.players else ()):
            movers = [agent for agent, acts in zip(self._team.agents, acting[index], strict=True) if acts]
            memories = {} if starts[index] else self.memories.get(index, {})
            moves, self.memories[index] = self.moves(memories, observations, infos, movers, deterministic)
            for agent, action in moves.items():
                joint_actions[index, self._team.member(agent).axes] = self._team.member(agent).actions.flat(action)

    def moves(
        self, memories: Memories, observations: Any, infos: Any, movers: list[Agent], deterministic: bool
    ) -> tuple[dict[Agent, Any], Memories]:
        """The actions of the fixed agents among ``movers``, and their players' memories afterwards."""
        moves = {}
        memories = dict(memories)
        for agent in (agent for agent in movers if agent in self.players):
            player = self.players[agent]
            if isinstance(player, list | tuple):
                key = _DRAWN, next(first for first, its in self.players.items() if its == player)
                if memories.get(key, np.inf) >= len(player):
                    memories[key] = int(np.random.randint(len(player)))
                player = player[memories[key]]
            actions = self._team.member(agent).actions
            observation = observations[agent]
            info = infos.get(agent) or {}
            mask = mask_of(agent, actions, observation, info, may_be_empty=False)
            if isinstance(player, str):
                action = _at_random(actions, mask)
            elif hasattr(player, "predict"):
                state = memories.get(agent)
                action, memories[agent] = _predicted(player, agent, observation, info, mask, state, deterministic)
            else:
                action = player(observation, info)
            moves[agent] = _checked(agent, actions, mask, action, hasattr(player, "predict"))
        return moves, memories


def is_team(player: Any) -> bool:
    """Whether it is a model that plays a PettingZoo game."""
    return hasattr(player, "players") and not player.game.is_solo


def _check_player(team: Team, agent: Agent, player: Any) -> None:
    member = team.member(agent)
    is_player = player == "random" if isinstance(player, str) else hasattr(player, "predict") or callable(player)
    if not is_player or hasattr(player, "observe_agents"):  # The second is a team's policy, which has no statistics.
        raise ValueError(
            f"The player of {agent!r} must be 'random', a model, or a function (observation, info) -> action, but got "
            f"{player!r}. For a saved model, give what load returns."
        )
    if is_team(player):
        policy = player.policy
        actions = policy.team.member(agent).actions.space
        if all(each in policy.fixed for each in policy.team.agents if policy.of(each) is policy.of(agent)):
            raise ValueError(
                f"The model that is to play {agent!r} never learned to, since that agent was in its fixed_agents. "
                "Train it with share_parameters, or give it another seat."
            )
    else:
        actions = getattr(player, "action_space", member.actions.space)
    if actions != member.actions.space:
        raise ValueError(
            f"The player of {agent!r} has the actions {actions}, but the agent has {member.actions.space}."
        )


def _at_random(actions: ActionMap, mask: np.ndarray | None) -> np.ndarray:
    return action_map(actions.space, squashed=True).to_env(actions.random(1, mask))[0]


def _predicted(
    model: Any, agent: Agent, observation: Any, info: Any, mask: Any, state: Any, deterministic: bool
) -> tuple[Any, Any]:
    if is_team(model):
        # A state that is None in many envs in a row would look to the model like one that is being dropped.
        state = state_to_arrays(sum(model.policy.actor_state(1), ())) if state is None else state
        actions, state = model._own_moves({agent: observation}, {agent: info}, [agent], state, deterministic)
        return actions[agent], state
    if isinstance(observation, dict) and not isinstance(getattr(model, "observation_space", None), spaces.Dict | None):
        observation = observation["observation"]  # PettingZoo's board games keep the mask beside this key.
    if (statistics := trained_statistics(model)) is not None:
        observation = statistics.applied_to(observation)
    masks = {"action_masks": mask} if mask is not None and "action_masks" in option_names(model.predict) else {}
    return model.predict(observation, state, np.array([state is None]), deterministic, **masks)


def _checked(agent: Agent, actions: ActionMap, mask: np.ndarray | None, action: Any, is_model: bool) -> Any:
    flat = actions.flat(action)
    is_valid = flat.dtype.kind in "biuf" and flat.shape == actions.low.shape and np.isfinite(flat).all()
    if is_valid and actions.layout is not None:
        is_valid = (((actions.low <= flat) & (flat <= actions.high) & (flat % 1 == 0)) | actions.continuous).all()
        choices = (flat - actions.low)[~actions.continuous].astype(int)
        is_valid = is_valid and (mask is None or mask[actions.layout.entries_of(choices)].all())
    if not is_valid:
        hint = ". A model gets it only if its predict takes action_masks, which StatefulPPO.load gives to SB3's PPO"
        legal = "" if mask is None else f" under the mask {mask.astype(int).tolist()}{hint * is_model}"
        raise ValueError(f"The player of {agent!r} chose {action!r}, which is no action of {actions.space}{legal}.")
    return actions.nearest_member(flat)
