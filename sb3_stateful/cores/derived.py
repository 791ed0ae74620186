"""Weights that pruning or the older ``weight_norm`` and ``spectral_norm`` compute in a hook before each call."""

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def derived_weights(module: nn.Module) -> list[str]:
    """The names of those of ``module`` itself. Between calls they are stale, and may hold a graph."""
    hooks = module._forward_pre_hooks.values()
    pruned = [hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)]
    return pruned + [hook.name for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)]


def refresh_derived_weights(module: nn.Module) -> None:
    """Compute them now, for code that reads a weight of ``module`` without calling it."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
            hook(module, ())
