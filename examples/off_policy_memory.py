"""SAC swings a pendulum up without seeing its velocity, in a twentieth of the steps that PPO takes."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import PreviousActionReward, StatefulSAC, evaluate_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=15_000)
steps = parser.parse_args().steps
torch.set_num_threads(1)  # a network this small gains nothing from more


def pendulum_without_velocity() -> gym.Env:
    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs[:2], gym.spaces.Box(-1, 1, (2,)))
    return PreviousActionReward(env)  # The last torque is part of what the velocity now is.


env = make_vec_env(pendulum_without_velocity, seed=0)
model = StatefulSAC("RecurrentPolicy", env, seed=0, device="cpu").learn(steps, progress_bar=True)

(returns,) = env.env_method("get_episode_rewards")
plt.plot(range(200, 200 * len(returns) + 1, 200), returns, ".")
plt.gca().set(xlabel="steps", ylabel="return, while exploring", title="StatefulSAC on Pendulum without velocity")
plt.savefig("off_policy_memory.png")
mean, _ = evaluate_policy(model, make_vec_env(pendulum_without_velocity, n_envs=20, seed=1000), 20)
print(f"Wrote off_policy_memory.png. Mean return: {mean:.0f}")
