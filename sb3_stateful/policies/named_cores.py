"""Building a core from a policy's options."""

from typing import Any

from torch import nn

from sb3_stateful._options import choose, construct
from sb3_stateful.cores import Core, GRUCore, LRUCore, LSTMCore, MinGRUCore, MLPCore, SpikingCore

CORES: dict[str, type[Core]] = {
    "lstm": LSTMCore,
    "gru": GRUCore,
    "mingru": MinGRUCore,
    "lru": LRUCore,
    "mlp": MLPCore,
    "spiking": SpikingCore,
}


def build_core(core: str | type[Core], input_size: int, core_kwargs: dict[str, Any]) -> Core:
    built = construct(choose("core", core, CORES, Core), int(input_size), **core_kwargs)
    if not hasattr(built, "output_size"):
        raise ValueError(f"{type(built).__name__} must set self.output_size in its __init__.")
    return built


def activation_class(activation_fn: str | type[nn.Module]) -> type[nn.Module]:
    """Resolve a name such as ``"relu"``, as a YAML file would give it."""
    if not isinstance(activation_fn, str):
        return activation_fn
    named = {name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__}
    if activation_fn.lower() not in named:
        raise ValueError(f"activation_fn must be a class or one of {sorted(named)}, but got {activation_fn!r}.")
    return named[activation_fn.lower()]


def merged_core_kwargs(
    core_kwargs: dict[str, Any] | None, lstm_kwargs: dict[str, Any] | None, **sizes: Any
) -> dict[str, Any]:
    """``core_kwargs`` with the options that sb3-contrib gives under other names."""
    merged = dict(core_kwargs or {})
    for name, value in ((lstm_kwargs or {}) | sizes).items():
        if value is not None and merged.setdefault(name, value) != value:
            raise ValueError(
                f"The core's {name} is given twice: {merged[name]!r} in core_kwargs, and {value!r} under "
                "sb3-contrib's name for it. Keep one."
            )
    return merged
