"""What the Triton scans share."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, drive: Tensor, *args: Any, n_blocks: int, **options: Any) -> None:
    """Run ``kernel(drive, *args, T, B, H)`` as ``n_blocks`` programs per env, each of which loops over time.

    :param drive: ``[T, B, H]``
    :param args: Inputs may have any strides. Outputs must be contiguous.
    """
    arguments = [value.contiguous() if isinstance(value, Tensor) else value for value in (drive, *args)]
    with torch.cuda.device_of(drive):  # Triton launches on the current device, whichever the tensors are on
        kernel[drive.shape[1], n_blocks](*arguments, *drive.shape, **options)
