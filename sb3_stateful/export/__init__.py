"""Writing a trained actor to a file that runs without this package."""

from sb3_stateful.export.nir import export_nir
from sb3_stateful.export.programs import export_onnx, export_torch

__all__ = ["export_nir", "export_onnx", "export_torch"]
