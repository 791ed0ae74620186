"""Building a core from its name or its class."""

from collections.abc import Mapping
from typing import Any

from sb3_stateful._options import choose, construct, option_names
from sb3_stateful.cores import (
    AttentionCore,
    Core,
    GRUCore,
    LRUCore,
    LSTMCore,
    MatrixCore,
    MinGRUCore,
    MLPCore,
    SpikingCore,
)

CORES: dict[str, type[Core]] = {
    "lstm": LSTMCore,
    "gru": GRUCore,
    "mingru": MinGRUCore,
    "lru": LRUCore,
    "matrix": MatrixCore,
    "attention": AttentionCore,
    "mlp": MLPCore,
    "spiking": SpikingCore,
}


def default_core_kwargs(core: str | type[Core], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of ``defaults`` that ``core`` takes, if it is a built-in one."""
    cls = choose("core", core, CORES, Core)
    return {name: value for name, value in defaults.items() if cls in CORES.values() and name in option_names(cls)}


def build_core(core: str | type[Core], input_size: int, core_kwargs: dict[str, Any]) -> Core:
    built = construct(choose("core", core, CORES, Core), int(input_size), **core_kwargs)
    if not hasattr(built, "output_size"):
        raise ValueError(f"{type(built).__name__} must set self.output_size in its __init__.")
    return built
