"""A job shop and a routing task, each with a greedy rule, and the wrapper that flattens one for MaskablePPO."""

import io
import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_N_MACHINES = 8
_MOST_OPERATIONS = 3


class JobShop(gym.Env):
    """A flexible job shop. Each job is one to three operations in order, and each of those may run on about half of the
    eight machines, for a time that depends on the machine. A step puts a job's next operation last on a machine.

    The return is minus the makespan, over its lower bound at the start. Each step costs what it adds to that bound.

    :param scale: There are ``15 * scale`` to ``30 * scale`` jobs.
    """

    def __init__(self, scale: int = 1) -> None:
        self.n_rows = 30 * scale
        self.action_space = spaces.Dict(job=spaces.Discrete(self.n_rows), machine=spaces.Discrete(_N_MACHINES))
        self.observation_space = spaces.Dict(
            jobs=spaces.Box(-np.inf, np.inf, (self.n_rows, _N_MACHINES + 5)),
            present=spaces.MultiBinary(self.n_rows),
            machines=spaces.Box(0, np.inf, (_N_MACHINES,)),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        shape = self.n_rows, _MOST_OPERATIONS + 1, _N_MACHINES
        times = rng.uniform(0.2, 1, (*shape[:2], 1)) * rng.uniform(0.5, 1.5, shape)
        scores = rng.random(shape)
        self._times = np.where((scores < 0.5) | (scores == scores.min(2, keepdims=True)), times, np.inf)
        n_jobs = rng.integers(self.n_rows // 2, self.n_rows + 1)
        self._n_left = rng.integers(1, _MOST_OPERATIONS + 1, self.n_rows) * (np.arange(self.n_rows) < n_jobs)
        self._work = np.cumsum(self._times.min(2) * (np.arange(shape[1]) > 0), 1)
        """By job and by the number of its operations that are left: the least time that those can take."""
        self._job_free = np.zeros(self.n_rows)
        self._machine_free = np.zeros(_N_MACHINES)
        obs = self._observe()
        self._first_bound = self._bound()
        self._paid = 0.0
        return obs, {}

    def _bound(self) -> float:
        """No schedule that goes on from here ends sooner. At the end, it is the makespan."""
        spread_evenly = (self._machine_free.sum() + self._work_left.sum()) / _N_MACHINES
        return max(spread_evenly, self._machine_free.max(), (self._job_free + self._work_left).max())

    def action_masks(self) -> dict[str, np.ndarray]:
        return {"machine": np.isfinite(self._ends)}

    def step(self, action: dict) -> tuple:
        job, machine = action["job"], action["machine"]
        self._job_free[job] = self._machine_free[machine] = self._ends[job, machine]
        self._n_left[job] -= 1
        obs = self._observe()
        cost = self._bound() / self._first_bound - self._paid
        self._paid += cost
        return obs, -cost, not self._n_left.any(), False, {}

    def _observe(self) -> dict[str, np.ndarray]:
        """A job's row: how much later than at best it would end on each machine; that best end, counted from the first
        free machine; the machine time that this wastes; its least time; and its work and operations left.
        """
        rows = np.arange(self.n_rows)
        present = self._n_left > 0
        times = self._times[rows, self._n_left]
        ends = np.maximum(self._job_free[:, None], self._machine_free) + times
        self._ends = np.where(present[:, None], ends, np.inf)
        self._work_left = self._work[rows, self._n_left]
        now = self._machine_free.min()
        best = ends.min(1)
        least = times.min(1)
        waste = best - self._machine_free[ends.argmin(1)] - least
        lateness = np.minimum(ends - best[:, None], 1)
        jobs = np.column_stack([lateness, best - now, waste, least, self._work_left, self._n_left]) * present[:, None]
        machines = self._machine_free - now
        return {
            "jobs": jobs.astype(np.float32),
            "present": present.astype(np.int8),
            "machines": machines.astype(np.float32),
        }

    def earliest_end(self) -> dict:
        """The operation and machine that end first."""
        job, machine = np.unravel_index(self._ends.argmin(), self._ends.shape)
        return {"job": job, "machine": machine}

    def greedy(self) -> dict:
        """The job with the most work left, on the machine where its operation ends first."""
        job = np.where(self._n_left > 0, self._work_left, -1).argmax()
        return {"job": job, "machine": self._ends[job].argmin()}


class Tour(gym.Env):
    """Visit each of some random cities in the unit square, and come back. The return is minus the tour's length.

    :param scale: There are ``15 * scale`` to ``25 * scale`` cities besides the first.
    """

    def __init__(self, scale: int = 1) -> None:
        self.n_rows = 25 * scale
        self.action_space = spaces.Discrete(self.n_rows)
        self.observation_space = spaces.Dict(
            cities=spaces.Box(0, 2, (self.n_rows, 4)),
            present=spaces.MultiBinary(self.n_rows),
            home=spaces.Box(0, 2, (1,)),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        places = self.np_random.random((self.n_rows + 1, 2))
        self._distances = np.linalg.norm(places[:, None] - places[:-1], axis=2)
        self._apart = self._distances[:-1] + 2 * np.eye(self.n_rows)
        self._here = -1
        self._is_left = np.arange(self.n_rows) < self.np_random.integers(self.n_rows * 3 // 5, self.n_rows + 1)
        return self._observe(), {}

    def action_masks(self) -> np.ndarray:
        return self._is_left.copy()

    def step(self, action: int) -> tuple:
        length = self._distances[self._here, action]
        self._here = int(action)
        self._is_left[action] = False
        is_over = not self._is_left.any()
        return self._observe(), -(length + is_over * self._distances[-1, action]), is_over, False, {}

    def _observe(self) -> dict[str, np.ndarray]:
        """A city's row: its distance from here, from home, from the nearest other that is left, and on average."""
        left = self._is_left
        nearest = self._apart[:, left].min(1, initial=1.5)
        mean = self._distances[:-1, left].sum(1) / max(left.sum(), 1)
        cities = np.column_stack([self._distances[self._here], self._distances[-1], nearest, mean]) * left[:, None]
        home = np.float32([self._distances[-1, self._here] if self._here >= 0 else 0])
        return {"cities": cities.astype(np.float32), "present": left.astype(np.int8), "home": home}

    def greedy(self) -> int:
        """The nearest city."""
        return int(np.where(self._is_left, self._distances[self._here], np.inf).argmin())


class FlatJobShop(gym.ActionWrapper):
    """With one action for each pair of a job and a machine."""

    def __init__(self, scale: int = 1) -> None:
        super().__init__(JobShop(scale))
        self.action_space = spaces.Discrete(self.env.n_rows * _N_MACHINES)

    def action_masks(self) -> np.ndarray:
        return self.env.action_masks()["machine"].ravel()

    def action(self, action: int) -> dict:
        return dict(zip(("job", "machine"), divmod(int(action), _N_MACHINES), strict=True))


def mean_return(env: gym.Env, choose: Callable[[Any], Any], n_episodes: int) -> float:
    """Over the instances of the seeds from 1,000,000 up, so that every player meets the same ones."""
    total = 0.0
    for episode in range(n_episodes):
        obs, _ = env.reset(seed=1_000_000 + episode)
        is_over = False
        while not is_over:
            obs, reward, is_over, _, _ = env.step(choose(obs))
            total += reward
    return total / n_episodes


def evaluate(model: Any, settings: dict[str, Any], episodes: int) -> dict[str, float]:
    """A model without memory, beside its env's best rule. One with ``entities`` also plays at twice the size."""
    make = pkgutil.resolve_name(settings["env"])
    scores = _scores(model, make(), episodes)
    if not model.policy_kwargs.get("entities"):
        return {"score": scores["score"]}
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    larger = _scores(type(model).load(file, make(2)), make(2), episodes)
    return scores | {"at_twice_the_size": larger["score"], "rule_at_twice_the_size": larger["rule"]}


def _scores(model: Any, env: Any, episodes: int) -> dict[str, float]:
    statistics = model.get_vec_normalize_env()

    def choose(obs: Any) -> Any:
        obs = obs if statistics is None else statistics.normalize_obs(obs)
        return model.predict(obs, deterministic=True, action_masks=env.action_masks())[0]

    rules = [getattr(env, name) for name in ("greedy", "earliest_end") if hasattr(env, name)]
    by_rule = [mean_return(env, lambda _, rule=rule: rule(), episodes) for rule in rules]
    return {"score": mean_return(env, choose, episodes), "rule": max(by_rule, default=np.nan)}
