"""Telling whether a kernel may stand in for a module."""

from torch import nn
from torch.nn.modules import module as torch_module


def is_plain(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether calling ``module`` does nothing but what the ``forward`` of one of ``classes`` does.

    It is not so for a subclass, which includes a parametrised module, nor if :func:`is_intercepted`. The answer
    can change between any two calls. It says nothing of the module's children, nor of its weights' shapes.
    """
    return type(module) in classes and not is_intercepted(module)


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call of ``module`` runs a hook, global or its own, or a ``forward`` that was set on the instance.

    Pruning and the older ``weight_norm`` and ``spectral_norm`` are hooks.
    """
    return bool(
        has_own_hooks(module)
        or "forward" in module.__dict__
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def has_own_hooks(module: nn.Module) -> bool:
    """Whether a forward or backward hook is registered on ``module`` itself."""
    own = module.__dict__
    return bool(
        own["_forward_pre_hooks"] or own["_forward_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"]
    )
