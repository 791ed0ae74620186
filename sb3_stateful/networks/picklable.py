"""Saving, loading and copying a policy alone, whatever a user has put in it."""

import copy
import pickle
import zipfile
from types import SimpleNamespace
from typing import Any, Self

import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_stateful import _pickling
from sb3_stateful._files import PathOrFile, atomic_write, reading
from sb3_stateful._random import leaving_no_trace
from sb3_stateful._unpickling import Refused, unpickler_for, untrusted
from sb3_stateful._values import flag
from sb3_stateful.networks.options import Role, Seat
from sb3_stateful.networks.reparametrized import (
    Reparametrizations,
    freeze,
    frozen_in,
    picklable,
    reparametrizations_of,
    reparametrize,
)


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
            "frozen": frozen_in(self),
        }
        with atomic_write(path, "") as file:
            torch.save(contents, file, _pickling, pickle_protocol=4)

    @classmethod
    def load(
        cls, path: Any, device: torch.device | str = "auto", *, custom_objects: Any = None, trusted: bool = False
    ) -> Self:
        """Load a policy that ``save`` wrote.

        :param custom_objects: Classes and functions that the file may name, by name.
        :param trusted: Whether any code in the file may run.
        """
        contents = _read(path, custom_objects, flag("trusted", trusted))
        if role := contents["data"].get("role"):
            contents["data"]["role"] = Role(**role | {"seat": role["seat"] and Seat(**role["seat"])})
        with leaving_no_trace(torch.device("cpu")):
            policy = cls._from_contents(contents)
            policy.reparametrize(contents.get("reparametrizations", {}))
        freeze(policy, contents.get("frozen"))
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


def _read(path: PathOrFile, custom_objects: Any, trusted: bool) -> dict[str, Any]:
    restricted = SimpleNamespace(__name__="pickle", Unpickler=unpickler_for(custom_objects))
    with reading(path, "", "policy.save") as file:
        # torch hands an archive with these constants to TorchScript, and not to the unpickler.
        if any(name.lower().endswith("constants.pkl") for name in zipfile.ZipFile(file).namelist()):
            raise ValueError("it is TorchScript")
        file.seek(0)
        try:
            return torch.load(file, "cpu", pickle if trusted else restricted, weights_only=False)
        except Refused as reason:
            raise untrusted(f"The policy in {path}", reason) from None
