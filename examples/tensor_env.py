"""Train on a CartPole without velocities that is written in torch, so that a rollout never leaves the device."""

import argparse
import math

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.utils import LinearSchedule, get_device

from sb3_stateful import StatefulPPO, evaluate_policy
from sb3_stateful.diagnostics import speed_report


class TensorCartPole(VectorEnv):
    """CartPole-v1's equations, for all envs at once. It shows the cart's position and the pole's angle."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = gym.spaces.Box(-math.inf, math.inf, (2,))
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, num_envs, device):
        self.num_envs = num_envs
        self.device = device
        self.generator = torch.Generator(device)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self._fresh()
        self.age = torch.zeros(self.num_envs, device=self.device)
        return self.state[:, :2], {}

    def step(self, actions):
        _, angle, velocity, spin = self.state.T
        push = (20.0 * actions - 10 + 0.05 * spin.square() * angle.sin()) / 1.1
        torque = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - 0.05 * angle.cos().square() / 1.1)
        moved = self.state + 0.02 * torch.stack([velocity, spin, push - 0.05 * torque * angle.cos() / 1.1, torque], 1)
        terminated = (moved[:, 0].abs() > 2.4) | (moved[:, 1].abs() > math.radians(12))
        truncated = self.age >= 499
        ended = terminated | truncated
        self.state = torch.where(ended[:, None], self._fresh(), moved)
        self.age = torch.where(ended, 0, self.age + 1)
        return self.state[:, :2], torch.ones_like(self.age), terminated, truncated, {"final_obs": moved[:, :2]}

    def _fresh(self):
        return torch.rand(self.num_envs, 4, device=self.device, generator=self.generator) / 10 - 0.05


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    device = get_device()

    model = StatefulPPO(
        "RecurrentPolicy",
        TensorCartPole(64, device),
        n_steps=32,
        batch_size=512,
        n_epochs=8,
        learning_rate=LinearSchedule(3e-3, 0, 1),
        gamma=0.98,
        gae_lambda=0.9,
        vf_coef=0.01,
        policy_kwargs={"core": "gru", "core_kwargs": {"hidden_size": 32}, "normalize_observations": True},
        seed=args.seed,
        device=device,
    )
    model.learn(args.steps, progress_bar=True)
    print(speed_report(model))

    returns, _ = evaluate_policy(model, TensorCartPole(50, device), 50, return_episode_rewards=True)
    plt.hist(returns, range=(0, 500))
    plt.gca().set(xlabel="return", ylabel="episodes", title="CartPole without velocities")
    plt.savefig("tensor_env.png")
    print(f"Saved tensor_env.png. Mean return, out of 500: {sum(returns) / len(returns):.0f}")
