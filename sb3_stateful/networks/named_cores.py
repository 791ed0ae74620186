"""Building a core from its name or its class."""

from collections.abc import Mapping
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


def small_core(options: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults under a policy's ``options``: a GRU unless they name a core, 64 wide unless they give a width."""
    sizes = {**(options.get("core_kwargs") or {}), **(options.get("lstm_kwargs") or {})}
    is_ours = choose("core", options.get("core") or "gru", CORES, Core) in CORES.values()
    has_width = "hidden_size" in sizes or options.get("lstm_hidden_size") is not None
    return {"core": "gru"} | ({"core_kwargs": {"hidden_size": 64}} if is_ours and not has_width else {})


def build_core(core: str | type[Core], input_size: int, core_kwargs: dict[str, Any]) -> Core:
    built = construct(choose("core", core, CORES, Core), int(input_size), **core_kwargs)
    if not hasattr(built, "output_size"):
        raise ValueError(f"{type(built).__name__} must set self.output_size in its __init__.")
    return built
