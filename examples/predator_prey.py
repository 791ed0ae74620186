"""Three predators, who share their networks, learn to catch a faster prey that learns to flee.

Writes predator_prey.png: each side's return during training, and one chase.
Needs, in a clone: pip install ".[examples]"
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from mpe2 import simple_tag_v4
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

from sb3_stateful import MATD3, MultiAgentEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40_000)
steps = parser.parse_args().steps


def make_game():
    return simple_tag_v4.parallel_env(continuous_actions=True)


env = make_vec_env(lambda: MultiAgentEnv(make_game(), use_state=False), n_envs=8)
model = MATD3("MlpPolicy", env, share_parameters=True, seed=1)  # adversary_0, _1 and _2 form one group
model.set_logger(configure("predator_prey_log", ["csv"]))
model.learn(steps, log_interval=8, progress_bar=True)


def chase(game, seed):
    """Play one episode. Return the number of catches, and everyone's position at each step."""
    observations, infos = game.reset(seed=seed)
    state = None
    catches = 0
    positions = []
    while game.agents:
        positions.append([observations[agent][2:4] for agent in game.possible_agents])
        actions, state = model.predict_agents(observations, infos, state, deterministic=True, agents=game.agents)
        observations, rewards, _, _, infos = game.step(actions)
        catches += rewards["adversary_0"] / 10
    return catches, np.array(positions)


game = make_game()
chases = [chase(game, seed) for seed in range(int(np.clip(steps // 500, 2, 100)))]

log = np.genfromtxt("predator_prey_log/progress.csv", delimiter=",", names=True, deletechars="")
figure, (curves, field) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for agent, label, colour in (("adversary_0", "a predator", "tab:red"), ("agent_0", "the prey", "tab:green")):
    curves.plot(log["time/total_timesteps"], log[f"rollout/return/{agent}"], colour, label=label)
curves.set(xlabel="steps", ylabel="return")
curves.legend()
_, positions = max(chases, key=lambda result: result[0])
for path, colour in zip(positions.swapaxes(0, 1), ["tab:red"] * 3 + ["tab:green"], strict=True):
    field.plot(*path.T, colour, marker="o", markevery=[-1])
field.set(title="The chase with the most catches", aspect="equal")
figure.savefig("predator_prey.png")
print(f"Catches per episode: {np.mean([catches for catches, _ in chases]):.2f}")
