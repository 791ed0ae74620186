"""Train each family for a million steps, and report memory over time and whether the weights stay finite.

    python -m benchmarks.soak

Each family runs in a process of its own, on one thread. Memory is read from /proc, so this needs Linux. It counts
anonymous pages, in RAM or in swap: the kernel may drop those of mapped libraries at any time, which would hide a leak.
The exit status is 1 if memory grows after the warm-up or a weight is not finite.
"""

import argparse
import json
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import MADDPG, MultiAgentEnv, StatefulDQN, StatefulPPO

RESULT = Path(__file__).with_name("results") / "soak.json"

N_READINGS = 20
WARM_UP = 0.2  # of the run: kernels are compiled and the replay buffer is full well before that
ALLOWED_GROWTH_MB = 5

_PPO = {"n_steps": 32, "batch_size": 512, "n_epochs": 2, "seed": 1, "device": "cpu"}


class Seeking(gym.Env):
    """A task that costs almost nothing to step: walk to a target that is shown once. Steps off the line are masked."""

    observation_space = spaces.Box(-10, 10, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t = 0
        self.place = 0
        self.target = int(self.np_random.integers(-5, 6))
        return np.float32([0, self.target]), {}

    def step(self, action: int) -> tuple:
        self.t, self.place = self.t + 1, self.place + int(action) - 1
        return np.float32([self.place, 0]), -abs(self.place - self.target), False, self.t == 25, {}

    def action_masks(self) -> list[bool]:
        return [self.place > -10, True, self.place < 10]


class Pointing(ParallelEnv):
    """The same as a game. One agent sees a target and says "left" or "right"; one moves."""

    metadata: ClassVar = {"render_modes": []}
    possible_agents: ClassVar = ["guide", "mover"]

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2) if agent == "guide" else spaces.Box(-0.2, 0.2, (1,))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.rng = self.rng if seed is None and hasattr(self, "rng") else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.t = 0
        self.place = 0.0
        self.target = self.rng.uniform(-1, 1)
        return self._observe(0), {}

    def step(self, actions: dict) -> tuple[dict, ...]:
        self.t = self.t + 1
        self.place = self.place + float(actions["mover"][0])
        self.agents = self.agents if self.t < 25 else []
        outcomes = (-abs(self.place - self.target), False, not self.agents)
        return self._observe(actions["guide"]), *(dict.fromkeys(actions, each) for each in outcomes), {}

    def _observe(self, message: int) -> dict:
        return {"guide": np.float32([self.place, self.target]), "mover": np.float32([self.place, message])}


def recurrent(steps: int) -> BaseAlgorithm:
    env = VecNormalize(make_vec_env(Seeking, 64, seed=1))
    return StatefulPPO("MlpLstmPolicy", env, policy_kwargs={"lstm_hidden_size": 32, "net_arch": [32]}, **_PPO)


def spiking(steps: int) -> BaseAlgorithm:
    env = VecNormalize(make_vec_env(Seeking, 64, seed=1))
    sizes = {"core_kwargs": {"hidden_size": 64}, "lstm_hidden_size": 32}
    return StatefulPPO("SpikingPolicy", env, policy_kwargs=sizes, **_PPO)


def multi_agent(steps: int) -> BaseAlgorithm:
    env = make_vec_env(lambda: MultiAgentEnv(Pointing()), 32, seed=1)
    return MADDPG("MlpPolicy", env, buffer_size=steps // 10, train_freq=4, seed=1, device="cpu")


def off_policy(steps: int) -> BaseAlgorithm:
    env = make_vec_env(Seeking, 64, seed=1)
    return StatefulDQN("RecurrentPolicy", env, buffer_size=steps // 10, seed=1, device="cpu")


FAMILIES = {"recurrent": recurrent, "spiking": spiking, "off-policy": off_policy, "multi-agent": multi_agent}


class Readings(BaseCallback):
    def __init__(self, family: str, steps: int) -> None:
        super().__init__()
        self.family = family
        self.interval = steps / N_READINGS
        self.memory_mb = []
        self.finite = True

    def _on_step(self) -> bool:
        while len(self.memory_mb) < min(self.num_timesteps // self.interval, N_READINGS):
            kibibytes = re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", Path("/proc/self/status").read_text())
            self.memory_mb.append(round(sum(map(int, kibibytes)) * 1024 / 1e6, 1))
            self.finite &= all(bool(each.isfinite().all()) for each in self.model.policy.parameters())
            print(f"{self.family:12} {self.num_timesteps:9,} steps {self.memory_mb[-1]:7.1f} MB", flush=True)
        return True


def soak(family: str, steps: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    readings = Readings(family, steps)
    start = time.process_time()
    FAMILIES[family](steps).learn(steps, readings)
    warm = readings.memory_mb[round(WARM_UP * N_READINGS) - 1 :]
    return {
        "steps": steps,
        "memory_mb": readings.memory_mb,
        "growth_mb": round(max(warm) - warm[0], 1),
        "weights_finite": readings.finite,
        "cpu_seconds": round(time.process_time() - start),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--out", type=Path, default=RESULT, help="the JSON file that each result is added to")
    args = parser.parse_args()

    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for family in args.families:
            results[family] = result = pool.submit(soak, family, args.steps).result()
            args.out.parent.mkdir(parents=True, exist_ok=True)
            args.out.write_text(json.dumps(results) + "\n")
            print(f"{family}: {result['growth_mb']:+} MB after warm-up; weights finite: {result['weights_finite']}")
    if not all(results[f]["weights_finite"] and results[f]["growth_mb"] <= ALLOWED_GROWTH_MB for f in args.families):
        sys.exit(f"Memory grew by more than {ALLOWED_GROWTH_MB} MB, or a weight is not finite.")


if __name__ == "__main__":
    main()
