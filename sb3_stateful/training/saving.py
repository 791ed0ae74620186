"""What a model is made of, as data for its file, and putting that back."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from sb3_stateful._files import UnfitFileError
from sb3_stateful._options import option_names
from sb3_stateful.networks.reparametrized import freeze, frozen_in, reparametrizations_of
from sb3_stateful.training.collector import Record

RECORD = ("_last_obs", "_last_original_obs", "_last_episode_starts", "_last_masks", "_last_state")
"""The attributes in a file that hold the fields of a :class:`Record`. The first three are SB3's."""
_EXECUTION_OPTIONS = ("fused", "foreach", "capturable")


def record_as_data(record: Record | None) -> dict[str, Any]:
    if record is None:
        return dict.fromkeys(RECORD)
    state = [part.numpy(force=True) for part in tree_leaves(record.state)]
    return dict(zip(RECORD, record._replace(state=state), strict=True))


def record_from_data(data: Mapping[str, Any], model: Any) -> Record | None:
    """The episodes that were in progress, or ``None`` if they cannot go on in the envs of ``model``."""
    observations, raw, starts, masks, arrays = map(data.get, RECORD)
    if observations is None or starts is None or len(starts) != model.n_envs:
        return None
    parts, structure = tree_flatten(model.policy.initial_state(model.n_envs))
    if arrays is not None:
        parts = [torch.tensor(array, device=like.device) for array, like in zip(arrays, parts, strict=True)]
    elif parts and model.env is not None:
        warnings.warn(
            "RecurrentPPO does not save the memory of the episodes in progress, so they go on without it. "
            "Leave force_reset=True to start new ones.",
            stacklevel=4,
        )
    return Record(observations, raw, np.array(starts, bool), masks, tree_unflatten(parts, structure))


def check_weights_fit(policy: nn.Module, weights: Mapping[str, Tensor], exact_match: bool, source: str) -> None:
    """Raise before anything is loaded, since torch copies every weight that fits before it reports the others."""
    ours = {name: tuple(weight.shape) for name, weight in policy.state_dict().items() if isinstance(weight, Tensor)}
    theirs = {name: tuple(weight.shape) for name, weight in weights.items() if isinstance(weight, Tensor)}
    for name in (theirs | ours) if exact_match else (name for name in theirs if name in ours):
        if ours.get(name) != theirs.get(name):
            raise UnfitFileError(
                f"{source} holds another network than this model has: its {name} is {theirs.get(name, 'missing')}, and "
                f"this model's is {ours.get(name, 'missing')}. Open it with load() of the class that saved it, "
                "or build the model with the policy_kwargs that it was saved with."
            )


def with_local_execution(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """An optimiser's ``state_dict``, with the options that suit a device taken from ``optimizer`` instead."""
    local = {name: value for name, value in optimizer.param_groups[0].items() if name in _EXECUTION_OPTIONS}
    groups = [group | local | {"lr": float(group["lr"])} for group in saved["param_groups"]]
    return saved | {"param_groups": groups}


def structure_of(model: Any) -> dict[str, Any]:
    """What a user may have changed since the policy was built, and its ``state_dict``s only fit with."""
    policy = getattr(model.policy, "_orig_mod", model.policy)  # torch.compile wraps it.
    optimizers = {
        path.removeprefix("policy."): _describe_optimizer(each, policy) for path, each in model._optimizers().items()
    }
    return {"reparametrizations": reparametrizations_of(policy), "frozen": frozen_in(policy), "optimizers": optimizers}


def restore_structure(policy: Any, structure: dict[str, Any]) -> None:
    policy.reparametrize(structure.get("reparametrizations", {}))
    freeze(policy, structure.get("frozen"))
    parameters = dict(policy.named_parameters())
    for name, (optimizer_class, groups) in structure["optimizers"].items():
        built = recursive_getattr(policy, name)
        if _describe_optimizer(built, policy) != (optimizer_class, groups):
            # A parameter that is not the policy's keeps its place, so that the others find their saved state.
            placeholder = torch.empty(0, device=policy.device)
            params = [[parameters.get(each, placeholder.clone()) for each in group] for group in groups]
            options = {key: value for key, value in built.defaults.items() if key in ("lr", "fused")}
            options = options if "fused" in option_names(optimizer_class) else {"lr": options["lr"]}
            recursive_setattr(policy, name, optimizer_class([{"params": group} for group in params], **options))


def _describe_optimizer(optimizer: Optimizer, policy: nn.Module) -> tuple[type[Any], list[list[str | None]]]:
    """Its class, and the names of the parameters in each group."""
    names = {parameter: name for name, parameter in policy.named_parameters()}
    return type(optimizer), [[names.get(each) for each in group["params"]] for group in optimizer.param_groups]
