"""Play HalfCheetah-v5 with the weights that PopSAN's authors published, in this package's TD3 actor.

    python benchmarks/popsan_reference.py FOLDER

FOLDER holds ``model0_e100.pt`` and ``model0_e100_mean_var.p`` from github.com/combra-lab/pop-spiking-deep-rl
(Computational Brain Lab, MIT licence). Nothing is trained, so a high return shows that the equations are theirs.
"""

import argparse
import pickle
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from sb3_stateful import PopSANTD3Policy

WEIGHTS, STATISTICS = "model0_e100.pt", "model0_e100_mean_var.p"
LAYERS = {
    "snn.hidden_layers.0": "core.layers.0.linear",
    "snn.hidden_layers.1": "core.layers.1.linear",
    "snn.out_pop_layer": "decoder.neurons.layers.0.linear",
}


class ArrayUnpickler(pickle.Unpickler):
    """Reads NumPy arrays and nothing else, since a pickle from elsewhere can run any code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if not module.startswith("numpy") or name not in allowed:
            raise pickle.UnpicklingError(f"{STATISTICS} should hold only arrays, but it refers to {module}.{name}.")
        return allowed[name]


def load_published(policy: PopSANTD3Policy, path: Path) -> None:
    theirs = torch.load(path, map_location="cpu", weights_only=True)
    ours = {
        "encoder.mean": theirs["encoder.mean"][0],
        "encoder.log_std": theirs["encoder.std"][0].abs().log(),
        "decoder.weight": theirs["decoder.decoder.weight"][:, 0],
        "decoder.bias": theirs["decoder.decoder.bias"],
    }
    ours |= {f"{new}.{part}": theirs[f"{old}.{part}"] for old, new in LAYERS.items() for part in ("weight", "bias")}
    policy.actor_core.load_state_dict(dict(policy.actor_core.named_buffers()) | ours)


def play(policy: PopSANTD3Policy, env: gym.Env, seed: int) -> float:
    obs, _ = env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(policy.predict(obs)[0])
        total = total + float(reward)
        done = terminated or truncated
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if missing := [name for name in (WEIGHTS, STATISTICS) if not (folder / name).is_file()]:
        parser.error(f"{folder} lacks {' and '.join(missing)}. See --help for where to get the files.")

    torch.set_num_threads(1)
    with (folder / STATISTICS).open("rb") as file:
        mean, var = ArrayUnpickler(file).load()
    env = gym.wrappers.TransformObservation(
        gym.make("HalfCheetah-v5"), lambda obs: np.clip((obs - mean) / np.sqrt(var + 1.19e-7), -3, 3), None
    )
    policy = PopSANTD3Policy(env.observation_space, env.action_space, lambda _: 0.0)
    load_published(policy, folder / WEIGHTS)
    returns = []
    for seed in range(10):
        returns.append(play(policy, env, seed))
        print(f"seed {seed}: {returns[-1]:.1f}", flush=True)
    print(f"mean return: {np.mean(returns):.1f}")


if __name__ == "__main__":
    main()
