"""Saving, loading and copying a policy alone, whatever a user has put in it."""

import copy
from typing import Any, Self

import cloudpickle
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful.networks.options import Role, Seat
from sb3_stateful.networks.reparametrized import Reparametrizations, picklable, reparametrizations_of, reparametrize


class Picklable(BasePolicy):
    """SB3's ``save`` and ``load`` for a policy, which here cope with snntorch's closures and with parametrisations."""

    def save(self, path: PathOrFile) -> None:
        """Save the policy alone, for ``load``. A failed save leaves the old file whole."""
        self.prepare()
        data = self._get_constructor_parameters()
        if role := data.get("role"):  # A file names only public classes, since others may move.
            data["role"] = role._asdict() | {"seat": role.seat and role.seat._asdict()}
        contents = {
            "state_dict": self.state_dict(),
            "data": picklable(data),
            "reparametrizations": reparametrizations_of(self),
        }
        with atomic_write(path, "") as file:
            torch.save(contents, file, pickle_module=cloudpickle)

    @classmethod
    def load(cls, path: Any, device: torch.device | str = "auto") -> Self:
        """Load a policy that ``save`` wrote."""
        contents = torch.load(path, map_location="cpu", weights_only=False)
        if role := contents["data"].get("role"):
            contents["data"]["role"] = Role(**role | {"seat": role["seat"] and Seat(**role["seat"])})
        policy = cls._from_contents(contents)
        policy.reparametrize(contents.get("reparametrizations", {}))
        policy.load_state_dict(contents["state_dict"])
        return policy.to(get_device(device))

    @classmethod
    def _from_contents(cls, contents: dict[str, Any]) -> Any:
        return cls(**contents["data"])

    def reparametrize(self, changes: Reparametrizations) -> None:
        """Apply what a file lists. A target is made first, so that pruning leaves it dense."""
        self.prepare()
        reparametrize(self, changes)
        self.prepare()

    def prepare(self) -> None:
        """Take in whatever a subclass or a user has added or replaced since the last call."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A network among the options is only a template, and may hold the graph of its owner's last call.
        core_kwargs = getattr(vars(self).get("spec"), "given", {}).get("core_kwargs") or {}
        memo.update({id(value): value for value in core_kwargs.values() if isinstance(value, nn.Module)})
        # Pruning leaves the last weight that it computed on its module, and torch copies no part of a graph.
        held = (value for module in self.modules() for value in vars(module).values())
        memo.update({id(each): each.detach().clone() for each in held if getattr(each, "grad_fn", None) is not None})
        new = memo[id(self)] = type(self).__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new
