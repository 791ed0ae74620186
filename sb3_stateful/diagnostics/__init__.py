"""Measurements of a trained model."""

from sb3_stateful.diagnostics.gradient_reach import gradient_reach
from sb3_stateful.diagnostics.report import SpikeReport
from sb3_stateful.diagnostics.speed_report import speed_report
from sb3_stateful.diagnostics.spike_report import spike_report

__all__ = ["SpikeReport", "gradient_reach", "speed_report", "spike_report"]
