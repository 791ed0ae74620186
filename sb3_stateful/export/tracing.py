"""Tracing a module for any batch size, even if it calls ``len`` on a batch."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.exc import UserError

_MARKER = 1009  # No layer is likely to be a multiple of this prime wide. If one is, the export fails its check.


def trace(module: nn.Module, inputs: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    """:param inputs: Each has the batch axis first, with at least two rows."""
    shapes = (({0: torch.export.Dim("batch")},) * len(inputs),)
    try:
        return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
    except UserError:  # Python makes len(x) a plain int, which fixes the batch size.
        marked = tuple(part[:1].expand(_MARKER, *part.shape[1:]).contiguous() for part in inputs)
        graph = torch.export.export(module, marked, strict=False).module(check_guards=False)
        return torch.export.export(_AnyBatch(graph), inputs, dynamic_shapes=shapes, strict=False)


class _AnyBatch(nn.Module):
    """Runs a graph that was traced on ``_MARKER`` rows, with the real batch size wherever that number stands."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.traced = graph

    def forward(self, *inputs: Tensor) -> Any:
        def resized(value: Any) -> Any:
            is_marked = type(value) is int and value and value % _MARKER == 0
            return value // _MARKER * inputs[0].shape[0] if is_marked else value

        class Resizing(fx.Interpreter):
            def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
                return fx.node.map_aggregate(super().fetch_args_kwargs_from_env(node), resized)

        return Resizing(self.traced).run(*inputs)
