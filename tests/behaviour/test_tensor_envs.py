"""Vector envs that give tensors."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from torch.utils._python_dispatch import TorchDispatchMode

from examples.tensor_env import TensorCartPole
from sb3_stateful import EvalCallback, StatefulPPO, evaluate_policy
from sb3_stateful.diagnostics import gradient_reach
from sb3_stateful.training.on_device import OnDevice
from tests.algorithms import tiny, with_algorithms
from tests.envs import Counters
from tests.training import assert_close, collect, in_torch, weights

MODES = [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP]


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
@pytest.mark.parametrize("kind", ["method", "info", "observation", "box", "no final"])
def test_a_rollout_on_the_device_equals_that_through_numpy(mode, kind, monkeypatch):
    def trained():
        options = {"normalize_observations": True, "optimizer_class": torch.optim.SGD}
        return tiny(StatefulPPO, Counters(3, mode, kind), policy_kwargs=options, bptt_steps=3).learn(72)

    ours = trained()
    monkeypatch.setattr(OnDevice, "serves", lambda *_: False)
    theirs = trained()
    assert isinstance(ours.rollout_buffer.values, torch.Tensor) and isinstance(theirs.rollout_buffer.values, np.ndarray)
    for column in ("actions", "episode_starts", "played", "rewards", "values", "log_probs", "advantages"):
        np.testing.assert_allclose(*(getattr(model.rollout_buffer, column) for model in (ours, theirs)), atol=1e-5)
    assert_close(weights(ours), weights(theirs), 1e-5)
    np.testing.assert_allclose(gradient_reach(ours), gradient_reach(theirs), atol=1e-5)
    episodes = [[(each["r"], each["l"]) for each in model.ep_info_buffer] for model in (ours, theirs)]
    assert episodes[0] == episodes[1] and set(episodes[0]) == {(2, 2), (3, 3), (4, 4)}


@with_algorithms("mode", AutoresetMode)
def test_every_algorithm_trains_evaluates_and_resumes(algorithm, mode):
    env = Counters(3, mode, "info")
    model = tiny(algorithm, env).learn(48, EvalCallback(Counters(3, mode, "info"), eval_freq=5, verbose=0))
    model.save(file := io.BytesIO())
    model = algorithm.load(file, env, device="cpu", force_reset=False).learn(24, reset_num_timesteps=False)
    assert sorted(evaluate_policy(model, env, 3, return_episode_rewards=True)[1]) == [2, 3, 4]
    assert model.learn(24, lambda *_: model.num_timesteps < 78, reset_num_timesteps=False).num_timesteps == 78
    assert model.learn(24, reset_num_timesteps=False).num_timesteps >= 102


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", "env 1 gave NaN or infinity: its reward"), ("empty", "env 1 has no legal action")]
)
def test_nan_and_empty_masks_are_named_after_the_rollout_and_nothing_is_learned(fault, message):
    model = tiny(StatefulPPO, env := Counters(3, MODES[0], "info")).learn(24)
    before, env.fault = weights(model), fault
    with pytest.raises(ValueError, match=message):
        model.learn(24, reset_num_timesteps=False)
    assert torch.equal(weights(model), before)


def test_a_callback_that_plays_the_training_env_is_refused():
    model = tiny(StatefulPPO, env := Counters(3, MODES[0], "info"))
    with pytest.raises(ValueError, match="an env of its own"):
        model.learn(24, lambda *_: bool(evaluate_policy(model, env, 1)))


def test_the_number_of_torch_calls_does_not_depend_on_the_number_of_envs():
    class Count(TorchDispatchMode):
        n_calls = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.n_calls += 1
            return operator(*args, **(kwargs or {}))

    def n_calls(n_envs):
        model = in_torch(tiny(StatefulPPO, TensorCartPole(n_envs, "cpu"), "lru"))
        with Count() as count:
            collect(model)
        return count.n_calls

    assert n_calls(2) == n_calls(50) > 0


def test_the_examples_cartpole_follows_gymnasiums():
    ours, theirs = TensorCartPole(1, "cpu"), gym.make("CartPole-v1").unwrapped
    ours.reset(seed=0)
    theirs.reset()
    theirs.state, terminated = ours.state[0, [0, 2, 1, 3]].numpy(), False
    while not terminated:
        obs, _, terminated, *_ = theirs.step(action := int(np.random.random() < 0.7))
        *_, our_terminated, _, info = ours.step(torch.tensor([action]))
        assert our_terminated == terminated and info["final_obs"][0].tolist() == pytest.approx(obs[[0, 2]], abs=1e-5)
