"""The scans on CUDA: Triton kernels, and cuDNN for large LSTMs and GRUs.

Nothing is imported here, so that a missing Triton does not take cuDNN with it.
"""

from typing import Any

# Our gated kernels read all the recurrent weights once for each env at each step, where cuDNN shares them.
_WIDEST, _MOST_WEIGHTS_READ = 256, 2**24


def modules_for(scan: str, state: Any) -> tuple[str, ...]:
    """The modules of this package that can run ``scan`` from ``state``, the quickest first."""
    if scan not in ("lstm", "gru"):
        return (scan,)
    n_envs, width = state.shape
    return ("gated", "cudnn") if width <= _WIDEST and n_envs * width**2 <= _MOST_WEIGHTS_READ else ("cudnn",)
