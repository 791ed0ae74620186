"""MADDPG and MATD3, and the adapter for PettingZoo games."""

from sb3_stateful.maddpg.algorithm import MADDPG, MATD3
from sb3_stateful.maddpg.env import MultiAgentEnv

__all__ = ["MADDPG", "MATD3", "MultiAgentEnv"]
