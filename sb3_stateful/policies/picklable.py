"""``policy.save`` for options that plain pickle cannot write."""

import cloudpickle
import torch
from stable_baselines3.common.policies import BaseModel

from sb3_stateful._saving import PathOrFile, atomic_write


class CloudPickled(BaseModel):
    """An snntorch network holds closures. ``model.save`` copes with them, and this makes ``policy.save`` do so."""

    def save(self, path: PathOrFile) -> None:
        """Save the policy alone, for ``load``. A failed save leaves the old file whole."""
        contents = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}
        with atomic_write(path, "") as file:
            torch.save(contents, file, pickle_module=cloudpickle)
