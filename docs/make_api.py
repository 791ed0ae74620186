"""Write docs/api.md from the docstrings: ``python docs/make_api.py``."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = ["sb3_stateful", "sb3_stateful.cores", "sb3_stateful.diagnostics", "sb3_stateful.export"]
METHODS = {
    "Core": ["initial_state", "step", "unroll"],
    "StatefulPPO": ["recommended", "learn", "predict", "save", "load", "set_parameters", "with_memory", "extra_loss"],
    "RecurrentPolicy": ["predict", "evaluate_sequence"],
    "MAPPO": ["learn", "predict_agents", "snapshots"],
    "MADDPG": [
        "learn",
        "predict",
        "predict_agents",
        "agent_actor",
        "save",
        "load",
        "save_replay_buffer",
        "load_replay_buffer",
    ],
}
PAGE = Path(__file__).with_name("api.md")


def _signature(item: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(item).parameters.items()
        if name not in ("self", "unknown") and not name.startswith("_")
    ]
    return re.sub(r"<class '(?:[\w.]+\.)?(\w+)'>", r"\1", str(inspect.Signature(parameters)))


def _markdown(docstring: str) -> str:
    text = re.sub(r":(?:class|meth|func|data|attr|mod):", "", docstring).replace("``", "`")
    return re.sub(
        r"^:(?:param (\w+)|(return)):", lambda match: f"- `{match[1] or match[2]}`:", text, flags=re.MULTILINE
    )


def _entry(level: int, name: str, item: Any) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    if callable(item):
        yield f"`{name}{_signature(item)}`"
    yield _markdown(inspect.getdoc(item) or "")


def _sections() -> Iterator[str]:
    yield "# API reference"
    yield "Only these names are public. This page is made from the docstrings by `python docs/make_api.py`."
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=str.lower):
            item = getattr(module, name)
            if name == "State":
                yield "### State\n\nA tuple of float tensors with the batch axis first. A memoryless core's is `()`."
                continue
            yield from _entry(3, name, item)
            for method in METHODS.get(name, []):
                yield from _entry(4, f"{name}.{method}", getattr(item, method))


def page() -> str:
    return "\n\n".join(_sections()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
