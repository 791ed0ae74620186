"""Train on a task that needs both memory and action masks, beside agents that lack one of the two."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import StatefulPPO, evaluate_policy


class Corridor(gym.Env):
    """Five rooms of four doors. The first room shows which door of the last one pays 1.

    In the rooms between, two doors are traps that end the episode. Only the mask says which.
    """

    observation_space = gym.spaces.Box(0, 1, (5,))
    action_space = gym.spaces.Discrete(4)
    last_room = 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize_door = self.np_random.integers(4)
        return self._enter(0), {}

    def step(self, action):
        won = self.room == self.last_room and action == self.prize_door
        ended = self.room == self.last_room or not self.safe[action]
        return self._enter(self.room + 1), float(won), ended, False, {}

    def action_masks(self):  # StatefulPPO and evaluate_policy find this method
        return self.safe

    def _enter(self, room):
        self.room = room
        self.safe = np.ones(4, bool)
        if 0 < room < self.last_room:
            self.safe[self.np_random.permutation(4)[:2]] = False
        obs = np.zeros(5, np.float32)
        obs[self.prize_door], obs[4] = room == 0, room == self.last_room
        return obs


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000)
steps = parser.parse_args().steps

agents = {
    "masks only": ("MlpPolicy", True),
    "memory only": ("RecurrentPolicy", False),
    "memory and masks": ("RecurrentPolicy", True),
}
scores = {}
for name, (policy, use_masking) in agents.items():
    model = StatefulPPO.recommended(policy, Corridor, seed=0)
    env = model.learn(steps, use_masking=use_masking, progress_bar=True).get_env()
    scores[name], _ = evaluate_policy(model, make_vec_env(Corridor, n_envs=8, seed=100), 400, use_masking=use_masking)

    returns, lengths = (
        np.array(env.env_method(method)[0]) for method in ("get_episode_rewards", "get_episode_lengths")
    )
    recent = [returns[max(0, end - 50) : end].mean() for end in range(1, len(returns) + 1)]
    plt.plot(lengths.cumsum() * env.num_envs, recent, label=name)

plt.gca().set(xlabel="steps", ylabel="mean return of the last 50 episodes", title="Corridor")
plt.legend()
plt.savefig("masked_memory.png")
print("Saved masked_memory.png. The best possible return is 1.")
for name, score in scores.items():
    print(f"Mean return with {name}: {score:.2f}")
