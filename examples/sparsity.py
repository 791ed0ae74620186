"""Reward against sparsity: a lower firing-rate target cuts a spiking agent's operations, until it costs return."""

import argparse

import matplotlib.pyplot as plt
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import StatefulPPO
from sb3_stateful.diagnostics import spike_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=120_000, help="for each target")
args = parser.parse_args()
torch.set_num_threads(1)  # a network this small gains nothing from more

operations, returns = {}, {}
for target in (None, 0.2, 0.1, 0.05, 0.02):
    model = StatefulPPO.recommended("SpikingPolicy", "CartPole-v1", target_firing_rate=target, seed=0, device="cpu")
    model.learn(args.steps, progress_bar=True)
    report = spike_report(model, make_vec_env("CartPole-v1", n_envs=10, seed=1000), n_eval_episodes=10)
    operations[target] = report.accumulates + report.multiply_accumulates
    returns[target] = report.mean_return
    print(f"target_firing_rate={target}: return {returns[target]:.1f}, {operations[target]:,.0f} operations per action")

figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
axes.semilogx(list(operations.values()), list(returns.values()), "o-")
for target in operations:
    axes.annotate(str(target), (operations[target], returns[target]), (0, 8), textcoords="offset points", ha="center")
axes.set(title="CartPole-v1, by target_firing_rate", xlabel="operations per action", ylabel="return", ylim=(0, 550))
figure.savefig("sparsity.png")

fewest = min(operations[target] for target in operations if returns[target] >= 0.95 * returns[None])
print("Wrote sparsity.png")
print(f"operations cut, at 95% of the return or more, by a factor of: {operations[None] / fewest:.1f}")
