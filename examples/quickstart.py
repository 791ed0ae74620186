"""A spiking agent learns to balance a pole without seeing any velocity, so it has to remember."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import StatefulPPO
from sb3_stateful.diagnostics import spike_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.set_num_threads(1)  # a network this small gains nothing from more


def cartpole_without_velocities() -> gym.Env:
    position_and_angle = gym.spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[[0, 2]], position_and_angle)


model = StatefulPPO.recommended("SpikingPolicy", cartpole_without_velocities, seed=args.seed, device="cpu")
env = model.learn(args.steps, progress_bar=True).get_env()
report = spike_report(model, make_vec_env(cartpole_without_velocities, n_envs=20, seed=1000), n_eval_episodes=20)

figure, (curve, raster) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
for returns in env.env_method("get_episode_rewards"):  # CartPole pays 1 per step, so these are lengths too
    curve.plot(np.cumsum(returns) * env.num_envs, returns, ".", color="C0", alpha=0.4, markersize=4)
curve.set(title="Training episodes", xlabel="env steps", ylabel="return", ylim=(0, 520))
curve.locator_params("x", nbins=5)
raster.imshow(report.raster["layer_0"].T, cmap="Greys", aspect="auto", origin="lower", interpolation="nearest")
raster.set(title="The trained agent's spikes", xlabel="step of an episode", ylabel="neuron")
figure.savefig("quickstart.png")

print("Wrote quickstart.png")
print(f"evaluation return: {report.mean_return:.1f}")
