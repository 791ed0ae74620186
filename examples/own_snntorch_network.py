"""Balance a pole that shows no velocities with your own snntorch network, and see what it costs to run."""

import argparse

import gymnasium as gym
import snntorch as snn
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_stateful import StatefulPPO
from sb3_stateful.cores import SnnTorchCore
from sb3_stateful.diagnostics import spike_report


def make_net(input_size):
    """Plain snntorch. Its input is the policy's encoding of the observation as spikes."""
    return nn.Sequential(
        nn.Linear(input_size, 64),
        snn.RLeaky(beta=0.6, linear_features=64, threshold=0.3, learn_beta=True, init_hidden=True),
    )


def make_env():
    """Without the velocities, the network has to remember where the pole was."""
    positions = gym.spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], positions)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150_000)
steps = parser.parse_args().steps

model = StatefulPPO(
    "SpikingPolicy",
    VecNormalize(make_vec_env(make_env, n_envs=16, seed=0), gamma=0.98),
    n_steps=32,
    batch_size=256,
    n_epochs=6,
    learning_rate=lambda remaining: 2e-3 * remaining,
    gamma=0.98,
    gae_lambda=0.9,
    policy_kwargs={"core": SnnTorchCore, "core_kwargs": {"net": make_net}},
    seed=0,
)
core = model.policy.actor_core.core
print(f"Fused: {core.fused}, because {core.reason}.")
model.learn(steps, progress_bar=True)

report = spike_report(model, make_vec_env(make_env, n_envs=10, seed=100))
report.plot("own_snntorch_network.png")
print(report)
print("\nSaved the spike raster as own_snntorch_network.png. The best possible return is 500.")
print(f"Mean return: {report.mean_return:.1f}")
