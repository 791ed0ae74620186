"""Recurrent and spiking policies for Stable-Baselines3."""

from sb3_stateful._saving import pickle_by_public_name as _pickle_by_public_name
from sb3_stateful.evaluation import EvalCallback, evaluate_policy
from sb3_stateful.maddpg import MADDPG, MATD3, MultiAgentEnv
from sb3_stateful.masking.categorical import MaskedCategorical
from sb3_stateful.masking.wrapper import MaskInObservation
from sb3_stateful.policies.firing import FiringRateCallback
from sb3_stateful.policies.popsan import PopSANPolicy, PopSANSACPolicy, PopSANTD3Policy, SpikingDQNPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.ppo.algorithm import StatefulPPO
from sb3_stateful.wrappers import PreviousActionReward

__all__ = [
    "MADDPG",
    "MATD3",
    "EvalCallback",
    "FiringRateCallback",
    "MaskInObservation",
    "MaskedCategorical",
    "MultiAgentEnv",
    "PopSANPolicy",
    "PopSANSACPolicy",
    "PopSANTD3Policy",
    "PreviousActionReward",
    "RecurrentPolicy",
    "SpikingDQNPolicy",
    "SpikingPolicy",
    "StatefulPPO",
    "evaluate_policy",
]

_pickle_by_public_name(__name__)
