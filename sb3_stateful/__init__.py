"""Recurrent and spiking policies for Stable-Baselines3."""

from sb3_stateful.algorithms.maddpg import MADDPG, MATD3
from sb3_stateful.algorithms.ppo import StatefulPPO
from sb3_stateful.envs.multi_agent import MultiAgentEnv
from sb3_stateful.evaluation import EvalCallback, evaluate_policy
from sb3_stateful.masking.categorical import MaskedCategorical
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.popsan import PopSANPolicy, PopSANSACPolicy, PopSANTD3Policy, SpikingDQNPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.training.firing import FiringRateCallback
from sb3_stateful.wrappers import MaskInObservation, PreviousActionReward

__all__ = [
    "MADDPG",
    "MATD3",
    "EvalCallback",
    "FeedForwardPolicy",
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
