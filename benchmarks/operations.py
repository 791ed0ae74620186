"""An evaluation that gives an actor's cost beside its score, and the small ordinary actors to compare with."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from benchmarks.experiments import Settings, evaluation_env
from sb3_stateful import StatefulPPO
from sb3_stateful.cores import GRUCore
from sb3_stateful.diagnostics.spike_report import measure


def evaluate(model: BaseAlgorithm, settings: Settings, episodes: int) -> dict[str, float]:
    """The mean return of deterministic actions, and the energy of each by the rules of ``spike_report``."""
    report = measure(model, evaluation_env(model, settings, min(episodes, 20)), n_eval_episodes=episodes)
    scores = {"score": report.mean_return, "energy_pj": round(report.energy_pj)}
    if sizes := report.n_neurons:
        n_spikes = sum(report.firing_rates[layer] * size for layer, size in sizes.items())
        scores["firing_rate"] = round(n_spikes / sum(sizes.values()), 4)
    return scores


def with_small_gru(policy: str, env: VecEnv, width: int, **overrides: Any) -> StatefulPPO:
    """An actor that is a GRU and a head. Its critic is wider, since one as narrow would hold it back."""
    options = {"core": "gru", "skip_connection": False, "net_arch": {"pi": [], "vf": [64]}}
    model = StatefulPPO.recommended(policy, env, policy_kwargs=options, **overrides)
    networks = model.policy
    networks.actor_core = GRUCore(networks.features_dim, width)
    networks.action_net = nn.Linear(width, networks.action_net.out_features)
    networks.init_weights(networks.action_net, gain=0.01)
    return model
