"""Catch a ball that shows only as the changes between frames, as it would to an event camera."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch

from sb3_stateful import StatefulPPO
from sb3_stateful.diagnostics import spike_report

SIDE = 8
TICKS = 2


class Catch(gym.Env):
    """A ball falls one row in each step. The paddle moves in the step's first frame, and the ball in its second.

    An observation is ``[ticks, 2, rows, columns]``: for each frame, the pixels that grew brighter and those that grew
    darker. A paddle that stands still cannot be seen, so the agent must remember where it is.
    """

    observation_space = gym.spaces.MultiBinary((TICKS, 2, SIDE, SIDE))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.paddle = self.np_random.integers(SIDE, size=2)
        self.row = 0
        self.frame = np.zeros((SIDE, SIDE), bool)
        return np.stack([self._events() for _ in range(TICKS)]), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + action - 1, 0), SIDE - 1)
        first = self._events()
        self.row += 1
        has_landed = self.row == SIDE - 1
        is_caught = has_landed and self.ball == self.paddle
        return np.stack([first, self._events()]), float(is_caught), has_landed, False, {}

    def _events(self):
        last = self.frame
        self.frame = np.zeros_like(last)
        self.frame[self.row, self.ball] = self.frame[-1, self.paddle] = True
        return np.stack([self.frame & ~last, last & ~self.frame]).astype(np.int8)


def draw_an_episode(model):
    env = Catch()
    events, _ = env.reset(seed=1)
    state = None
    figure, panels = plt.subplots(1, SIDE - 1, figsize=(10, 1.9), layout="constrained")
    for panel in panels:
        action, state = model.predict(events, state, deterministic=True)
        events, *_ = env.step(action)
        brighter, darker = events.sum(0)
        panel.imshow(brighter - darker, cmap="RdBu_r", vmin=-1, vmax=1)
        panel.set(xticks=[], yticks=[])
    figure.suptitle("What the agent sees: red grew brighter, and blue darker")
    figure.savefig("event_camera.png")
    print("Wrote event_camera.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # a network this small gains nothing from more

    model = StatefulPPO.recommended("SpikingPolicy", Catch, policy_kwargs={"encoder": "events"}, seed=args.seed)
    model.learn(args.steps, progress_bar=True)
    draw_an_episode(model)
    report = spike_report(model, Catch(), n_eval_episodes=200)
    print(f"caught {report.mean_return:.0%} of the balls, at an estimated {report.energy_pj:,.0f} pJ for each action")
