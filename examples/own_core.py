"""Write a new core, check it, and train it on CartPole with the velocities hidden."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_stateful import StatefulPPO, evaluate_policy
from sb3_stateful.cores import Core, check_core


class EchoCore(Core):
    """Keeps running averages of its input at several learned rates, and reads how far the input is from each."""

    def __init__(self, input_size, hidden_size=64, n_rates=4):
        super().__init__(input_size)
        self.output_size = hidden_size
        self.rate_logits = nn.Parameter(torch.linspace(2, -2, n_rates).unsqueeze(1))
        self.read = nn.Linear((1 + n_rates) * input_size, hidden_size)

    def initial_state(self, batch_size):
        # A tuple of tensors, batch axis first. Episode starts and devices are handled for you.
        return (torch.zeros(batch_size, len(self.rate_logits), self.input_size),)

    def step(self, x, state):
        (averages,) = state
        surprise = x.unsqueeze(1) - averages
        output = self.read(torch.cat([x, surprise.flatten(1)], dim=1)).relu()
        # The new state is returned. Nothing is kept on self, and nothing is changed in place.
        return output, (averages + self.rate_logits.sigmoid() * surprise,)


def cartpole_without_velocities():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda obs: obs[[0, 2]], gym.spaces.Box(-5, 5, (2,)))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40_000)
steps = parser.parse_args().steps

check_core(EchoCore(input_size=2))

env = VecNormalize(make_vec_env(cartpole_without_velocities, n_envs=16, seed=0))
model = StatefulPPO(
    "RecurrentPolicy",
    env,
    n_steps=32,
    batch_size=256,
    bptt_steps=8,
    gamma=0.98,
    learning_rate=LinearSchedule(3e-3, 0, 1),
    policy_kwargs={"core": EchoCore, "core_kwargs": {"n_rates": 3}, "net_arch": [64]},
    seed=0,
)
model.learn(steps, progress_bar=True)

for returns in env.env_method("get_episode_rewards"):  # CartPole pays 1 for each step
    plt.scatter(np.cumsum(returns) * env.num_envs, returns, s=6, color="C0")
plt.gca().set(xlabel="steps", ylabel="episode return", title="EchoCore on CartPole without velocities")
plt.savefig("own_core.png")

env.training = False
mean_return, _ = evaluate_policy(model, env, n_eval_episodes=16)
print(f"Saved own_core.png. Mean return, out of 500: {mean_return:.0f}")
