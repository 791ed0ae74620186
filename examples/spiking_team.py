"""A team of spiking networks holds a signal in its membranes, in a PettingZoo game written here.

A light flashes left or right, and then all is dark. At the last step the pilot must steer that way (a continuous
action) and the lookout must name it (a discrete one). Each gets 1 for being right, so chance is 0.5.

Writes spiking_team.png: the pilot's spikes after either flash.
Needs, in a clone: pip install ".[multiagent,plot]"
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, MultiAgentEnv, SpikingPolicy, evaluate_policy

LENGTH = 4


class Lighthouse(ParallelEnv):
    def __init__(self):
        self.possible_agents = ["pilot", "lookout"]
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-2, 2, (2,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "pilot" else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = self.possible_agents
        self.side = self.rng.choice([-1, 1])
        self.time = 0
        return self.for_all(sight(self.side, 0)), self.for_all({})

    def step(self, actions):
        self.time += 1
        over = self.time == LENGTH
        rewards = {agent: float(over and np.all((action > 0) == (self.side > 0))) for agent, action in actions.items()}
        self.agents = [] if over else self.possible_agents
        observations = self.for_all(sight(self.side, self.time))
        return observations, rewards, self.for_all(over), self.for_all(False), self.for_all({})

    def for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)


def sight(side, time):
    """The flash, and whether it is time to answer."""
    return 2 * np.array([side * (time == 0), time == LENGTH - 1], np.float32)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4_000)
steps = parser.parse_args().steps

env = make_vec_env(lambda: MultiAgentEnv(Lighthouse()), n_envs=8)
model = MADDPG(
    SpikingPolicy,
    env,
    batch_size=128,
    train_freq=1,
    action_noise=0.6,
    logit_penalty=0.05,  # so that the actors do not commit before the critics have learned to remember
    bptt_steps=8,
    burn_in=LENGTH,
    policy_kwargs={"core_kwargs": {"hidden_size": 64}, "lstm_hidden_size": 32},
    seed=1,
)
model.learn(steps, progress_bar=True)

pilot = model.agent_actor("pilot").cpu()
figure, axes = plt.subplots(2, sharex=True, figsize=(8, 3.5), layout="constrained")
for axis, side, name in zip(axes, (-1, 1), ("left", "right"), strict=True):
    sights = torch.tensor(np.array([[sight(side, time)] for time in range(LENGTH)]))
    with torch.no_grad():
        output, _, stats = pilot.unroll(sights, pilot.initial_state(1), torch.zeros(LENGTH, 1))
    axis.imshow(stats["spikes/layer_0"][:, 0].mean(1).numpy(), cmap="Greys", aspect="auto")
    axis.set(title=f"After a flash on the {name}, the pilot steers {output[-1].tanh().item():+.2f}", ylabel="step")
axes[1].set(xlabel="neuron")
figure.savefig("spiking_team.png")

mean, _ = evaluate_policy(model, env, n_eval_episodes=96)
print(f"Share of right answers: {mean:.2f}")
