"""Devices that are refused, and what must be on the device before the first rollout."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC

from sb3_stateful import PopSANPolicy, PopSANSACPolicy, StatefulPPO
from sb3_stateful.training import ranks
from tests.algorithms import each_algorithm, noise_for, tiny
from tests.envs import Noise
from tests.stand_in import StandIn, stand_in

BOX = spaces.Box(-1, 1, (2,))


@each_algorithm
def test_mps_and_a_device_without_float64_are_refused(algorithm, monkeypatch):
    with pytest.raises(ValueError, match=r"'mps' is not supported.*device='cpu'"):
        tiny(algorithm, device="mps")
    monkeypatch.setattr(StandIn, "has_float64", False)
    with pytest.raises(ValueError, match="has no float64"):
        tiny(algorithm, device=stand_in())


def test_too_few_gpus_for_the_ranks_are_counted_before_nccl_starts(monkeypatch):
    monkeypatch.setattr(ranks, "rank_and_size", lambda: (1, 4))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert ranks.Ranks(torch.device("cuda")).device == torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match=r"4 ranks.*has 2.*--nproc-per-node=2"):
        ranks.Ranks(torch.device("cuda"))


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: tiny(StatefulPPO, noise_for(StatefulPPO, prefers_box=True), **options),
        lambda **options: PPO(PopSANPolicy, Noise(None, BOX), **options),
        lambda **options: SAC(PopSANSACPolicy, Noise(None, BOX), buffer_size=8, **options),
    ],
    ids=["ours", "PopSAN under PPO", "PopSAN under SAC"],
)
def test_gsde_explores_before_the_first_rollout(make, device):
    model = make(use_sde=True, device=device)
    observation = np.ones(model.observation_space.shape, np.float32)
    noisy, plain = (model.predict(observation, deterministic=each)[0] for each in (False, True))
    assert np.isfinite(noisy).all() and not np.array_equal(noisy, plain)


@each_algorithm
def test_nan_in_an_observation_is_named_on_a_device(algorithm, device):
    model = tiny(algorithm, device=device)
    with pytest.raises(ValueError, match="NaN"):
        model.predict(np.full(model.observation_space.shape, np.nan, np.float32))
