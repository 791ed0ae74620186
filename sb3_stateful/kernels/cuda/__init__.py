"""The scans on CUDA: cuDNN for the gated ones, and Triton kernels for the rest.

Nothing is imported here, so that a missing Triton does not take cuDNN with it.
"""

MODULES = {"lstm": "gated", "gru": "gated", "spiking": "spiking", "affine": "affine"}
"""The module of this package that holds each scan."""
