"""Saving a network whose weights a user has parametrised, pruned or frozen.

torch pickles no parametrised module, and a network that is built afresh has the plain weights' names. So a file lists
what was applied to which tensor, and that is applied again before the weights are loaded.
"""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Reparametrizations = dict[tuple[str, str], tuple[str, Any]]
"""By the names of a module and of its tensor: the kind of change, and its arguments."""


def reparametrizations_of(network: nn.Module) -> Reparametrizations:
    found: Reparametrizations = {}
    for path, module in network.named_modules():
        for name, chain in getattr(module, "parametrizations", {}).items():
            found[path, name] = "parametrize", [copy.deepcopy(each).cpu() for each in chain]
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                found[path, hook._tensor_name] = "prune", None
            elif isinstance(hook, WeightNorm):
                found[path, hook.name] = "weight_norm", {"dim": hook.dim}
            elif isinstance(hook, SpectralNorm):
                found[path, hook.name] = "spectral_norm", {k: v for k, v in vars(hook).items() if k != "name"}
    return found


def reparametrize(network: nn.Module, changes: Reparametrizations) -> None:
    """Make those of ``changes`` that the network's own constructor has not."""
    made = reparametrizations_of(network) if changes else {}
    for (path, name), (kind, arguments) in changes.items():
        if (path, name) in made:
            continue
        module = network.get_submodule(path)
        if kind == "parametrize":
            for each in arguments:
                parametrize.register_parametrization(module, name, each.to(getattr(module, name).device), unsafe=True)
        elif kind == "prune":
            prune.identity(module, name)
        else:
            (nn.utils.weight_norm if kind == "weight_norm" else nn.utils.spectral_norm)(module, name, **arguments)


def frozen_in(network: nn.Module) -> list[str]:
    return [name for name, weight in network.named_parameters() if not weight.requires_grad]


def freeze(network: nn.Module, frozen: list[str] | None) -> None:
    """Freeze these weights and no others. ``None``, from a file that does not say, leaves all as they were built."""
    for name, weight in () if frozen is None else network.named_parameters():
        weight.requires_grad_(name not in (frozen or ()))


def picklable(options: Any) -> Any:
    """``policy_kwargs``, in which any module has plain weights in place of parametrised ones."""
    if isinstance(options, dict):
        return {name: picklable(value) for name, value in options.items()}
    if not isinstance(options, nn.Module) or not any(map(parametrize.is_parametrized, options.modules())):
        return options
    # remove_parametrizations would also change the original, since a copy shares its class.
    plain: Any = object.__new__(parametrize.type_before_parametrizations(options))
    with torch.no_grad():
        weights = {name: nn.Parameter(getattr(options, name)) for name in getattr(options, "parametrizations", ())}
    children = {name: picklable(child) for name, child in options._modules.items() if name != "parametrizations"}
    vars(plain).update(vars(options), _modules=children, _parameters=options._parameters | weights)
    return plain
