"""Stock TD3 trains PopSAN, a spiking actor, to swing a pendulum up."""

import argparse

import torch
from stable_baselines3 import TD3
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import FiringRateCallback, PopSANTD3Policy
from sb3_stateful.diagnostics import spike_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=12_000)
args = parser.parse_args()
torch.set_num_threads(1)  # a network this small gains nothing from more

model = TD3(
    PopSANTD3Policy,
    make_vec_env("Pendulum-v1", n_envs=4, seed=0),
    policy_kwargs={
        "net_arch": {"pi": [64, 64], "qf": [128, 128]},
        "encoder_kwargs": {"input_range": "space"},  # these observations are bounded and not normalised
    },
    gamma=0.98,
    tau=0.02,
    learning_starts=1000,
    batch_size=128,
    seed=0,
    device="cpu",
)
model.learn(args.steps, FiringRateCallback(), progress_bar=True)

report = spike_report(model, make_vec_env("Pendulum-v1", n_envs=10, seed=1000), n_eval_episodes=10)
report.plot("popsan.png")
print(report)
print("Wrote popsan.png")
print(f"evaluation return: {report.mean_return:.1f}")
