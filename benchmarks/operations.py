"""An evaluation for spiking actors that gives their cost beside their score."""

from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.experiments import Settings, evaluation_env
from sb3_stateful.diagnostics import spike_report


def evaluate(model: BaseAlgorithm, settings: Settings, episodes: int) -> dict[str, float]:
    """The mean return of deterministic actions, and the operations and energy that each action took."""
    report = spike_report(model, evaluation_env(model, settings, min(episodes, 20)), episodes)
    return {
        "score": report.mean_return,
        "operations": round(report.accumulates + report.multiply_accumulates),
        "energy_pj": round(report.energy_pj),
        "mlp_energy_pj": round(report.mlp_energy_pj),
    }
