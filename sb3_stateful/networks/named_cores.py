"""Building a core from its name or its class."""

from typing import Any

from sb3_stateful._options import choose, construct
from sb3_stateful.cores import AttentionCore, Core, GRUCore, LRUCore, LSTMCore, MinGRUCore, MLPCore, SpikingCore

CORES: dict[str, type[Core]] = {
    "lstm": LSTMCore,
    "gru": GRUCore,
    "mingru": MinGRUCore,
    "lru": LRUCore,
    "attention": AttentionCore,
    "mlp": MLPCore,
    "spiking": SpikingCore,
}


def build_core(core: str | type[Core], input_size: int, core_kwargs: dict[str, Any]) -> Core:
    built = construct(choose("core", core, CORES, Core), int(input_size), **core_kwargs)
    if not hasattr(built, "output_size"):
        raise ValueError(f"{type(built).__name__} must set self.output_size in its __init__.")
    return built
