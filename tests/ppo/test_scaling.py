import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

from sb3_stateful import StatefulPPO, SymbolExtractor
from sb3_stateful.data.advantages import RunningSpread
from sb3_stateful.networks.normalizer import ObservationNormalizer
from tests.envs import Recall
from tests.training import assert_close, weights


def alone(sums):
    return sums


def test_a_quiet_rollout_is_scaled_by_the_spread_of_those_before_it():
    spread = RunningSpread()
    played = np.array([[True, True, False]])
    loud = spread.normalized(np.array([[1, 7, 1000]], np.float32), played, alone)
    quiet = spread.normalized(np.array([[0.1, -0.1, 0]], np.float32), played, alone)
    assert loud[0, :2].tolist() == [-1, 1]
    assert_close(quiet[0, :2], torch.tensor([0.1, -0.1]) / ((9 + 0.01) / 2) ** 0.5)


def test_advantages_that_are_all_zero_or_not_finite_leave_the_spread_usable():
    spread = RunningSpread()
    played = np.ones((1, 2), bool)
    assert not spread.normalized(np.zeros((1, 2), np.float32), played, alone).any()
    spread.normalized(np.array([[np.inf, 0]], np.float32), played, alone)
    assert_close(spread.normalized(np.array([[1, -1]], np.float32), played, alone)[0], torch.tensor([1, -1]) * 2**0.5)


def test_a_recommended_run_resumes_with_its_spread_and_its_falling_entropy_weight(tmp_path):
    def model():
        options = {"n_envs": 2, "n_steps": 16, "n_epochs": 1, "ent_coef": lambda left: left**2, "seed": 0}
        return StatefulPPO.recommended("MlpPolicy", Recall, **options)

    stopped = model()
    stopped.learn(128, lambda *_: stopped.num_timesteps < 64).save(tmp_path / "model")
    resumed = StatefulPPO.load(tmp_path / "model", stopped.get_env(), force_reset=False)
    uninterrupted = model()
    uninterrupted.learn(128, lambda *_: uninterrupted.num_timesteps < 64).learn(128, resume=True)
    assert torch.equal(weights(resumed.learn(128, resume=True)), weights(uninterrupted))


def test_the_loss_has_the_entropy_weight_of_the_moment():
    schedule = LinearSchedule(4, 0, 1)
    log = StatefulPPO("MlpPolicy", Recall(), n_steps=16, batch_size=16, n_epochs=1, ent_coef=schedule).learn(32).logger
    terms = {name.removeprefix("train/"): value for name, value in log.name_to_value.items()}
    expected = terms["policy_gradient_loss"] + 0.5 * terms["value_loss"] + schedule(0.25) * terms["entropy_loss"]
    np.testing.assert_allclose(terms["loss"], expected, rtol=1e-5)


def test_an_entry_is_spared_until_it_is_neither_0_nor_1():
    normalizer = ObservationNormalizer({None: np.ones(3, bool)}, spares_flags=True)
    first = torch.tensor([[0.0, 1, 0], [1, 3, 1]])
    normalizer.update(first)
    assert normalizer(first).tolist() == [[0, -1, 0], [1, 1, 1]]
    both = torch.cat([first, torch.tensor([[0, 1, 0.5]])])
    normalizer.update(both[2:])
    assert torch.equal(normalizer(both)[:, 0], both[:, 0])
    assert_close(normalizer(both)[:, 1:], ((both - both.mean(0)) / both.std(0, correction=0))[:, 1:])


def test_neighbouring_symbols_are_as_unlike_as_any_and_a_picture_keeps_its_brightness():
    extractor = SymbolExtractor(spaces.Box(0, 255, (3, 4, 4), np.uint8))
    grids = torch.zeros(33, 3, 4, 4)
    grids[:, 0, 0, 0] = torch.arange(33) / 255
    features = extractor(grids)
    assert not features[0].any() and not features[:, 4:].any()
    distances = torch.cdist(features[1:32], features[1:32])
    assert distances.diagonal(1).mean() > 0.8 * distances.diagonal(15).mean() > 0.4
    assert_close(features[32, :4], torch.tensor([32 / 255, 0, 0, 0]))
