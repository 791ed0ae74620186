"""Clone a scripted expert from recorded episodes of a task that needs memory and masks, then fine-tune with PPO."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import StatefulPPO, evaluate_policy

N_DOORS, N_ROOMS = 4, 6


class Corridor(gym.Env):
    """The first room shows which door of the last one pays 1. In those between, only the mask shows the traps."""

    observation_space = gym.spaces.Box(0, 1, (N_DOORS + 1,))
    action_space = gym.spaces.Discrete(N_DOORS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize_door = self.np_random.integers(N_DOORS)
        return self._enter(0), {}

    def step(self, action):
        is_last = self.room == N_ROOMS - 1
        reward = float(is_last and action == self.prize_door)
        ended = is_last or not self.safe[action]
        return self._enter(self.room + 1), reward, ended, False, {}

    def action_masks(self):
        return self.safe

    def _enter(self, room):
        self.room = room
        self.safe = np.ones(N_DOORS, bool)
        if 0 < room < N_ROOMS - 1:
            self.safe[self.np_random.permutation(N_DOORS)[:2]] = False
        obs = np.zeros(N_DOORS + 1, np.float32)
        obs[self.prize_door], obs[-1] = room == 0, room == N_ROOMS - 1
        return obs


def expert_episode(seed):
    """Observations, masks, actions and rewards. Before the prize's door, the expert takes the first safe one."""
    env = Corridor()
    steps = []
    obs, _ = env.reset(seed=seed)
    for room in range(N_ROOMS):
        mask = env.action_masks()
        action = env.prize_door if room == N_ROOMS - 1 else mask.argmax()
        next_obs, reward, *_ = env.step(action)
        steps.append((obs, mask, action, reward))
        obs = next_obs
    return [np.array(column) for column in zip(*steps, strict=True)]


def score(model, **options):
    return evaluate_policy(model, make_vec_env(Corridor, n_envs=8, seed=10_000), 400, **options)[0]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=8_000, help="of PPO; cloning takes one update for every 40")
steps = parser.parse_args().steps

options = {"core": "gru", "core_kwargs": {"hidden_size": 32}}
model = StatefulPPO("RecurrentPolicy", make_vec_env(Corridor, 8), n_steps=32, policy_kwargs=options, seed=0)

# Time comes first, so these are [N_ROOMS, 100, ...].
episodes = [expert_episode(seed) for seed in range(100)]
observations, masks, actions, rewards = (np.stack(column, 1) for column in zip(*episodes, strict=True))
discounts = model.gamma ** np.arange(N_ROOMS)[::-1, None]
returns = torch.tensor(discounts * rewards[-1], dtype=torch.float32, device=model.device)

# The critic is cloned too, or PPO's first updates would follow its noise.
optimizer = torch.optim.Adam(model.policy.parameters(), 3e-3)
losses = []
for _ in range(steps // 40):
    output = model.policy.evaluate_sequence(observations, actions, action_masks=masks)
    loss = -output.log_prob.mean() + (output.values - returns).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
cloned = score(model)
model.learn(steps, progress_bar=True)

plt.semilogy(losses)
plt.gca().set(xlabel="updates", ylabel="loss", title="Cloning the expert")
plt.savefig("cloning.png")
print("Saved cloning.png.")
print(f"Mean return with its masks taken away: {score(model, use_masking=False):.2f}")
print(f"Mean return of the expert: {rewards.sum(0).mean():.2f}, cloned: {cloned:.2f}, fine-tuned: {score(model):.2f}")
