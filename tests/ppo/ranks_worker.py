"""One rank of a distributed run: `python -m tests.ppo.ranks_worker FOLDER`."""

import os
import pickle
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import MAPPO
from tests.envs import Recall
from tests.maddpg.games import vectorised
from tests.mappo.games import Script
from tests.ppo.test_algorithm import AtStep
from tests.training import logged, small_model, weights

ONE_UPDATE = {
    "batch_size": None,
    "bptt_steps": 6,
    "n_epochs": 3,
    "ent_coef": 0.01,
    "learning_rate": 0.1,
    "policy_kwargs": {"optimizer_class": torch.optim.SGD},
}


class KeepsObservations(VecNormalize):
    def normalize_obs(self, obs):
        if obs.ndim == 2:
            vars(self).setdefault("raw", []).append(obs)
        return super().normalize_obs(obs)


def main(folder, rank):
    results = {}
    model = small_model(Recall, **ONE_UPDATE)
    model.learn(64, AtStep(1, lambda _: results.update(start=weights(model)) or True))
    results |= {"updated": weights(model), "buffer": model.rollout_buffer, "loss": logged(model, "train/loss")}

    env = KeepsObservations(make_vec_env(Recall, 2))
    model = small_model(
        env, seed=None, bptt_steps=5, target_kl=1e-3, learning_rate=0.01, tensorboard_log=str(folder / f"log{rank}")
    )
    model.learn(10**6, AtStep(70 if rank else 10**6, lambda _: False))
    model.save(folder / f"model{rank}")
    results |= {"trained": weights(model), "steps": model.num_timesteps, "statistics": env.obs_rms, "raw": env.raw}

    model = small_model(policy_kwargs={"normalize_observations": True}).learn(64)
    results |= {"observed": model.rollout_buffer.observations, "scale": model.policy.normalizer.parts[0].state_dict()}

    rates = []
    model = small_model(Recall, learning_rate=lambda remaining: remaining**2 / 100)
    model.learn(256, AtStep(20, lambda _: False)).save(folder / "stopped")
    dist.barrier()
    model = type(model).load(folder / "stopped", make_vec_env(Recall, 2, seed=0), device="cpu")
    model.train = lambda train=model.train: (train(), rates.append(logged(model, "train/learning_rate")))
    model.learn(256, resume=True)
    with model._generators.in_use():
        draws = np.random.random(), torch.rand(()).item()
    results["resumed"] = model.num_timesteps, rates, weights(model), model.rollout_buffer.observations, draws

    options = {"normalize_observations": True, "normalize_values": True}
    game = VecNormalize(vectorised(lambda: Script("abbab" if rank else "a" * 30 + "b"), 1))
    model = MAPPO("RecurrentPolicy", game, n_steps=12, batch_size=4, bptt_steps=2, policy_kwargs=options, seed=0)
    before = weights(model)
    results["game"] = before, weights(model.learn(72)), model._returns.moments.var, model.num_timesteps

    model = small_model().learn(1)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    results["patient"] = model.learn(64, AtStep(3, lambda _: rank or time.sleep(4) or True)).num_timesteps
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=300))

    with pytest.raises(ValueError, match="same n_steps"):
        small_model(n_steps=16 + rank).learn(1)
    (folder / f"results{rank}").write_bytes(pickle.dumps(results))

    dist.barrier()
    small_model().learn(10**6, AtStep(20, lambda _: not rank or os._exit(9)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
