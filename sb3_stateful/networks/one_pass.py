"""Running an extractor that an actor and its Q critics share only once on the same observations."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sb3_stateful.kernels.tape import tape
from sb3_stateful.plans.trees import tensors_in

_known: ContextVar[dict[Any, Any] | None] = ContextVar("known", default=None)
"""The features so far, and under ``None`` the recorder that they belong to."""


@contextlib.contextmanager
def one_pass() -> Iterator[None]:
    """Inside ``with``, no weight and no observation may change."""
    token = _known.set({None: tape.get()})
    try:
        yield
    finally:
        _known.reset(token)


def features_once(extractor: nn.Module, obs: Any, compute: Callable[[], Tensor]) -> Tensor:
    if torch.compiler.is_compiling() or (known := _known.get()) is None:
        return compute()
    if (recorder := tape.get()) is not known[None] or (recorder is not None and recorder.is_attempt):
        return compute()  # In a plan, nothing may pass between a user's code and the rest behind the recorder's back.
    key = extractor, *map(_identity, tensors_in(obs))
    needs_graph = torch.is_grad_enabled()
    if key not in known or needs_graph > known[key][2]:
        known[key] = obs, compute(), needs_graph  # Keep the observations alive, so that no others get their identity.
    return known[key][1] if needs_graph else known[key][1].detach()


def _identity(rows: Tensor) -> tuple[Any, ...]:
    """The same for two views of the same rows."""
    return id(rows if rows._base is None else rows._base), rows.storage_offset(), rows.shape, rows.stride()
