"""Learn to put jobs on machines, then schedule twice as many as in training, and draw a Gantt chart."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from gymnasium import spaces

from sb3_stateful import PadSequences, StatefulPPO

N_MACHINES = 4


class Shop(gym.Env):
    """A job takes another time on each machine, and cannot run on some. Finish them all as early as possible."""

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(0, 2, (N_MACHINES,))), loads=spaces.Box(0, np.inf, (N_MACHINES,))
    )

    def __init__(self, n_jobs):
        self.n_jobs = n_jobs
        self.action_space = spaces.Dict(job=spaces.Discrete(n_jobs), machine=spaces.Discrete(N_MACHINES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        times = self.np_random.uniform(0.1, 1.3, (self.n_jobs, N_MACHINES)).astype(np.float32)
        is_allowed = (times < 1) | (times == times.min(1, keepdims=True))
        self.jobs = list(np.where(is_allowed, times, 2))
        self.loads = np.zeros(N_MACHINES, np.float32)
        self.schedule = []
        return self.observe(), {}

    def observe(self):
        return {"jobs": tuple(self.jobs), "loads": self.loads - self.loads.min()}

    def action_masks(self):
        """A row for each job. One that allows no machine, as in the padding, cannot be picked."""
        table = np.zeros((self.n_jobs, N_MACHINES), bool)
        table[: len(self.jobs)] = np.reshape(self.jobs, (-1, N_MACHINES)) < 2
        return {"machine": table}

    def step(self, action):
        machine = action["machine"]
        time = self.jobs.pop(action["job"])[machine]
        self.schedule.append((machine, self.loads[machine], time))
        before = self.loads.max()
        self.loads[machine] += time
        return self.observe(), before - self.loads.max(), not self.jobs, False, {}


def make_env(n_jobs=10):
    return PadSequences(Shop(n_jobs), n_jobs)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
args = parser.parse_args()

structure = {"entities": {"jobs": "jobs_present"}, "points_at": {"job": "jobs"}, "depends_on": {"machine": "job"}}
model = StatefulPPO.recommended("MlpPolicy", make_env, policy_kwargs=structure, seed=0)
model.learn(args.steps, progress_bar=True).save("scheduler")

env = make_env(20)
model = StatefulPPO.load("scheduler", env)
shop = env.unwrapped
obs, _ = env.reset(seed=0)
while shop.jobs:
    action, _ = model.predict(obs, deterministic=True, action_masks=shop.action_masks())
    obs, *_ = env.step(action)

machines, starts, times = np.transpose(shop.schedule)
plt.figure(figsize=(7, 2.5), layout="constrained")
plt.barh(machines, times, left=starts, color=plt.cm.viridis(np.linspace(0, 1, len(times))), edgecolor="white")
plt.yticks(range(N_MACHINES), [f"machine {index}" for index in range(N_MACHINES)])
plt.xlabel("time (darker jobs were placed first)")
plt.savefig("schedule.png")
print(f"The 20 jobs end at {shop.loads.max():.2f}. See schedule.png.")
