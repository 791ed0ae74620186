"""Data-parallel training. The script is an ordinary one: torchrun is all that changes.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import argparse
import os

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import StatefulPPO, evaluate_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60_000, help="over all ranks together")
steps = parser.parse_args().steps


def cartpole_without_velocities():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], gym.spaces.Box(-np.inf, np.inf, (2,)))


env = VecNormalize(make_vec_env(cartpole_without_velocities, 4), gamma=0.98)  # each rank has its own four
model = StatefulPPO(
    "RecurrentPolicy",
    env,
    learning_rate=lambda remaining: 2e-3 * max(remaining, 0),
    n_steps=32,
    gamma=0.98,
    gae_lambda=0.8,
    policy_kwargs={"core": "gru", "core_kwargs": {"hidden_size": 64}, "net_arch": [64]},
    seed=0,
)
model.learn(steps, progress_bar=True)
model.save("distributed_model")  # only rank 0 writes

if int(os.environ.get("RANK", 0)) == 0:
    plt.plot(env.env_method("get_episode_rewards")[0])
    plt.gca().set(xlabel="episode of one env on rank 0", ylabel="return")
    plt.savefig("distributed.png")
    env.training = False
    print(f"mean return: {evaluate_policy(model, env)[0]:.0f}")
