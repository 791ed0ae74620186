"""A run that you can kill at any moment. Start it again with the same command, until it finishes."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import EvalCallback, StatefulPPO, evaluate_policy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--folder", type=Path, default=Path("resume"))
args = parser.parse_args()

# A checkpoint only gets its name once it is whole, so the newest one always opens.
checkpoints = sorted(args.folder.glob("rl_model_*_steps.zip"), key=lambda path: int(path.stem.split("_")[2]))
if (args.folder / "final.zip").exists():
    checkpoints.append(args.folder / "final.zip")

if checkpoints:
    model = StatefulPPO.load(checkpoints[-1], env="CartPole-v1")
    print(f"Going on from {model.num_timesteps:,} steps")
else:
    model = StatefulPPO.recommended("RecurrentPolicy", "CartPole-v1", seed=0)

eval_env = make_vec_env("CartPole-v1", 5)
interval = max(args.steps // 10 // model.n_envs, 1)  # SB3's callbacks count the steps of one env.
callbacks = [
    EvalCallback(eval_env, eval_freq=interval, log_path=args.folder, best_model_save_path=args.folder),
    CheckpointCallback(interval, args.folder),  # It comes second, so that no checkpoint lacks its evaluation.
]
model.learn(args.steps, callbacks, resume=True)
model.save(args.folder / "final")

log = np.load(args.folder / "evaluations.npz")
plt.plot(log["timesteps"], log["results"].mean(1), "o-")
plt.gca().set(xlabel="steps", ylabel="evaluation return", title="CartPole, across all starts")
plt.savefig("resume.png")

mean_return, _ = evaluate_policy(StatefulPPO.load(args.folder / "best_model"), eval_env)
print(f"Saved resume.png after {model.num_timesteps:,} steps. The best model's return, out of 500: {mean_return:.0f}")
