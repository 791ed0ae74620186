"""Saving and copying a policy whose options hold a user's network."""

import copy
from typing import Any, Self

import cloudpickle
import torch
from stable_baselines3.common.policies import BaseModel
from torch import nn

from sb3_stateful._saving import PathOrFile, atomic_write


class CloudPickled(BaseModel):
    """An snntorch network holds closures. ``model.save`` copes with them, and this makes ``policy.save`` do so."""

    def save(self, path: PathOrFile) -> None:
        """Save the policy alone, for ``load``. A failed save leaves the old file whole."""
        contents = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}
        with atomic_write(path, "") as file:
            torch.save(contents, file, pickle_module=cloudpickle)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A network among the options is only a template, and may hold the graph of its owner's last call.
        core_kwargs = vars(self).get("_saved_options", {}).get("core_kwargs") or {}
        memo.update({id(value): value for value in core_kwargs.values() if isinstance(value, nn.Module)})
        new = memo[id(self)] = type(self).__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new
