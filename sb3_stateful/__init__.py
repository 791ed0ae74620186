"""Recurrent and spiking policies for Stable-Baselines3."""

from sb3_stateful.algorithms.dqn import StatefulDQN
from sb3_stateful.algorithms.maddpg import MADDPG, MATD3
from sb3_stateful.algorithms.mappo import MAPPO
from sb3_stateful.algorithms.ppo import StatefulPPO
from sb3_stateful.algorithms.sac import StatefulSAC
from sb3_stateful.algorithms.td3 import StatefulTD3
from sb3_stateful.envs.multi_agent import MultiAgentEnv
from sb3_stateful.evaluation import EvalCallback, evaluate_agents, evaluate_policy
from sb3_stateful.masking.categorical import MaskedCategorical
from sb3_stateful.networks.boards import BoardExtractor
from sb3_stateful.networks.symbols import SymbolExtractor
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.popsan import PopSANPolicy, PopSANSACPolicy, PopSANTD3Policy, SpikingDQNPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.rating import rate_players
from sb3_stateful.training.firing import FiringRateCallback
from sb3_stateful.wrappers import MaskInObservation, PadSequences, PreviousActionReward

__all__ = [
    "MADDPG",
    "MAPPO",
    "MATD3",
    "BoardExtractor",
    "EvalCallback",
    "FeedForwardPolicy",
    "FiringRateCallback",
    "MaskInObservation",
    "MaskedCategorical",
    "MultiAgentEnv",
    "PadSequences",
    "PopSANPolicy",
    "PopSANSACPolicy",
    "PopSANTD3Policy",
    "PreviousActionReward",
    "RecurrentPolicy",
    "SpikingDQNPolicy",
    "SpikingPolicy",
    "StatefulDQN",
    "StatefulPPO",
    "StatefulSAC",
    "StatefulTD3",
    "SymbolExtractor",
    "evaluate_agents",
    "evaluate_policy",
    "rate_players",
]
