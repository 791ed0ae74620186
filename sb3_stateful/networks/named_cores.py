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


def core_class(options: Mapping[str, Any]) -> type[Core]:
    """The one that a policy's ``options`` name, or else the GRU."""
    return choose("core", options.get("core") or "gru", CORES, Core)


def small_core(options: Mapping[str, Any], width: int = 64, **for_attention: Any) -> dict[str, Any]:
    """Defaults under a policy's ``options``: a GRU unless they name a core, and its options that they do not give."""
    kind, given = core_class(options), {"hidden_size"} if options.get("lstm_hidden_size") is not None else set()
    given = given.union(
        *(each for each in map(options.get, ("core_kwargs", "lstm_kwargs")) if isinstance(each, Mapping))
    )
    defaults = {"hidden_size": width} | (for_attention if kind is AttentionCore else {})
    defaults = {name: value for name, value in defaults.items() if name not in given and kind in CORES.values()}
    return {"core": options.get("core") or "gru"} | ({"core_kwargs": defaults} if defaults else {})


def build_core(core: str | type[Core], input_size: int, core_kwargs: dict[str, Any]) -> Core:
    built = construct(choose("core", core, CORES, Core), int(input_size), **core_kwargs)
    if not hasattr(built, "output_size"):
        raise ValueError(f"{type(built).__name__} must set self.output_size in its __init__.")
    return built
