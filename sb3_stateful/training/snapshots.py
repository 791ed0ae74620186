"""Earlier copies of a team, which play one side in some episodes so that self-play does not go in circles."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from sb3_stateful.envs.team import Team


def sides_of(team: Team) -> np.ndarray:
    """bool ``[2, N]``: the two agents, or the two sets of agents whose names differ only in a final number."""
    roles = team.agents if team.n_agents == 2 else [str(agent).rstrip("0123456789") for agent in team.agents]
    if len(distinct := list(dict.fromkeys(roles))) != 2:
        raise ValueError(
            "snapshot_share needs a game with two sides: two agents, or two sets of agents whose names differ only in "
            f"a final number. This game has {team.agents}."
        )
    return np.array([[role == each for role in roles] for each in distinct])


class Snapshots:
    """One snapshot plays throughout a rollout, as :attr:`rival`."""

    def __init__(self, n_envs: int, n_agents: int) -> None:
        self.weights: list[dict[str, np.ndarray]] = []
        """Oldest first."""
        self.plays = np.zeros((n_envs, n_agents), bool)
        """Set for the agents that the rival plays in each env's episode."""
        self.rival: Any = None
        self.share = 0.0
        """That of the episodes in which it plays."""

    def take(self, networks: nn.Module, most: int) -> None:
        """With more than ``most``, one is dropped at random, so that some old ones last."""
        self.weights.append({name: each.numpy(force=True).copy() for name, each in networks.state_dict().items()})
        while len(self.weights) > most:
            del self.weights[np.random.randint(len(self.weights) - 1)]

    def choose_rival(self, networks: nn.Module) -> None:
        if self.rival is None:
            self.rival = copy.deepcopy(networks).eval()
        chosen = self.weights[np.random.randint(len(self.weights))]
        self.rival.load_state_dict({name: torch.from_numpy(each) for name, each in chosen.items()})

    def deal(self, starts: np.ndarray, team: Team) -> None:
        """In :attr:`share` of the episodes that start, give the rival one of the sides."""
        self.plays[starts] = False
        if self.share and self.rival is not None:
            for env in np.flatnonzero(starts & (np.random.random(len(starts)) < self.share)):
                self.plays[env] = sides_of(team)[np.random.randint(2)]

    def saved(self) -> dict[str, Any]:
        return {"weights": self.weights, "plays": self.plays}

    def restore(self, saved: dict[str, Any]) -> None:
        self.weights = saved["weights"]
        if saved["plays"].shape == self.plays.shape:
            self.plays = saved["plays"]
