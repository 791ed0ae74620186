"""Recurrent and spiking policies for Stable-Baselines3."""

from sb3_stateful.evaluation import EvalCallback, evaluate_policy
from sb3_stateful.masking.categorical import MaskedCategorical
from sb3_stateful.masking.wrapper import MaskInObservation
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.ppo.algorithm import StatefulPPO

__all__ = [
    "EvalCallback",
    "MaskInObservation",
    "MaskedCategorical",
    "RecurrentPolicy",
    "SpikingPolicy",
    "StatefulPPO",
    "evaluate_policy",
]
