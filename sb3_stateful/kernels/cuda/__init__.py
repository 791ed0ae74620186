"""The scans on CUDA: Triton kernels, and cuDNN for large LSTMs and GRUs.

Nothing is imported here, so that a missing Triton does not take cuDNN with it.
"""

import os
from typing import Any

ROUTE_VARIABLE = "SB3_STATEFUL_GATED_ROUTE"
_ROUTES = {"triton": ("gated", "cudnn"), "cudnn": ("cudnn",)}

# Our gated kernels read all the recurrent weights once for each env at each step, where cuDNN shares them.
_WIDEST = 256
_MOST_WEIGHTS_READ = 2**24


def modules_for(scan: str, state: Any) -> tuple[str, ...]:
    """The modules of this package that can run ``scan`` from ``state``, the quickest first."""
    if scan not in ("lstm", "gru"):
        return (scan,)
    n_envs, width = state.shape
    route = os.environ.get(ROUTE_VARIABLE, "").lower() or "auto"
    if route == "auto":
        route = "triton" if width <= _WIDEST and n_envs * width**2 <= _MOST_WEIGHTS_READ else "cudnn"
    if route not in _ROUTES:
        raise ValueError(f"{ROUTE_VARIABLE} must be 'triton', 'cudnn' or 'auto', but is {route!r}.")
    return _ROUTES[route]
