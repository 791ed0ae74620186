"""Earlier copies of a team, which play one side in some episodes so that self-play does not go in circles."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from sb3_stateful.envs.team import Team, role_of

_ELO_STEP = 4.0
_RECENT_GAMES = 30
_LEAST_WEIGHT = 0.01  # A snapshot that is always beaten must still be met, to see whether it still is.


def has_two_sides(team: Team) -> bool:
    return team.n_agents == 2 or len(set(map(role_of, team.agents))) == 2


def sides_of(team: Team) -> np.ndarray:
    """bool ``[2, N]``: the two agents, or the two sets of agents whose names differ only in a final number."""
    if not has_two_sides(team):
        raise ValueError(
            "A contest needs a game with two sides: two agents, or two sets of agents whose names differ only in a "
            f"final number. This game has {team.agents}."
        )
    roles = team.agents if team.n_agents == 2 else list(map(role_of, team.agents))
    return np.array([[role == each for role in roles] for each in dict.fromkeys(roles)])


def score_of(side: np.ndarray, returns: np.ndarray) -> float:
    """1 if the agents of that side earned more on average than the others, 0 if less, and else a half."""
    return float(np.sign(returns[side].mean() - returns[~side].mean()) + 1) / 2


@dataclasses.dataclass(eq=False)
class Snapshot:
    weights: dict[str, np.ndarray]
    num_timesteps: int = 0
    rating: float = 0.0
    """The learner's, when this was taken."""
    conceded: float = 0.5
    """The learner's mean score in their recent games."""

    def load_into(self, networks: nn.Module) -> None:
        networks.load_state_dict({name: torch.from_numpy(each) for name, each in self.weights.items()})


class Snapshots:
    """One is drawn for the games that start in each rollout, and plays each of them to its end."""

    def __init__(self, n_envs: int, n_agents: int) -> None:
        self.kept: list[Snapshot] = []
        """Oldest first."""
        self.plays = np.zeros((n_envs, n_agents), bool)
        """Set for the agents that a snapshot plays in each env's episode."""
        self.share = 0.0
        """That of the episodes in which one plays."""
        self.rating = 0.0
        """The learner's Elo rating, from its games against them."""
        self._rivals = np.full(n_envs, None)
        self._next_rival: Snapshot | None = None
        self._networks: dict[Snapshot, nn.Module] = {}

    def take(self, networks: nn.Module, num_timesteps: int, most: int) -> None:
        """With more than ``most``, one is dropped at random, so that some old ones last."""
        weights = {name: each.numpy(force=True).copy() for name, each in networks.state_dict().items()}
        self.kept.append(Snapshot(weights, num_timesteps, self.rating))
        while len(self.kept) > most:
            del self.kept[np.random.randint(len(self.kept) - 1)]

    def choose_rival(self, networks: nn.Module) -> None:
        """Prioritised fictitious self-play (Vinyals et al., 2019): the more one wins, the likelier it is."""
        weights = np.array([(1 - each.conceded) ** 2 + _LEAST_WEIGHT for each in self.kept])
        self._next_rival = self.kept[np.random.choice(len(weights), p=weights / weights.sum())]
        needed = dict.fromkeys(filter(None, [*self._rivals, self._next_rival]))
        for snapshot in (each for each in needed if each not in self._networks):
            spare = next((each for each in self._networks if each not in needed), None)  # Its plans serve again.
            self._networks[snapshot] = copy.deepcopy(networks).eval() if spare is None else self._networks.pop(spare)
            snapshot.load_into(self._networks[snapshot])

    def deal(self, starts: np.ndarray, team: Team) -> None:
        """In :attr:`share` of the episodes that start, give the rival one of the sides."""
        self.plays[starts] = False
        self._rivals[starts] = None
        if self.share and self._next_rival is not None:
            for env in np.flatnonzero(starts & (np.random.random(len(starts)) < self.share)):
                self.plays[env] = sides_of(team)[np.random.randint(2)]
                self._rivals[env] = self._next_rival

    def in_play(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Each rival's networks, with its part of :attr:`plays`."""
        for snapshot in dict.fromkeys(filter(None, self._rivals)):
            yield self._networks[snapshot], self.plays & (self._rivals == snapshot)[:, None]

    def count(self, ended: np.ndarray, returns: np.ndarray) -> None:
        """Take in the results of the envs whose games have ``ended``. ``returns`` is ``[n_envs, n_agents]``."""
        for env in np.flatnonzero(ended & self.plays.any(1)):
            rival = self._rivals[env]
            score = score_of(~self.plays[env], returns[env])
            rival.conceded += (score - rival.conceded) / _RECENT_GAMES
            self.rating += _ELO_STEP * (score - 1 / (1 + 10 ** ((rival.rating - self.rating) / 400)))

    def saved(self) -> dict[str, Any]:
        """A snapshot that was dropped during a game is kept until that ends."""
        known = list(dict.fromkeys(filter(None, [*self.kept, *self._rivals])))
        rivals = [None if each is None else known.index(each) for each in self._rivals]
        games = {"plays": self.plays, "rivals": rivals}
        return games | {"snapshots": list(map(vars, known)), "n_kept": len(self.kept), "rating": self.rating}

    def restore(self, saved: dict[str, Any]) -> None:
        known = [Snapshot(**each) for each in saved["snapshots"]]
        self.kept = known[: saved["n_kept"]]
        self.rating = saved["rating"]
        if saved["plays"].shape == self.plays.shape:
            self.plays = saved["plays"]
            self._rivals[:] = [None if index is None else known[index] for index in saved["rivals"]]
