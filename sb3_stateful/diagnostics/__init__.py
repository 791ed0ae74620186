"""Measurements of a trained model."""

from sb3_stateful.diagnostics.gradient_reach import gradient_reach
from sb3_stateful.diagnostics.spike_report import SpikeReport, spike_report

__all__ = ["SpikeReport", "gradient_reach", "spike_report"]
