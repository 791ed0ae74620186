"""Whatever happens between two steps, an action answers its env's latest observation and mask."""

import contextlib
import io
import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_stateful import MADDPG, StatefulPPO, evaluate_policy
from tests.algorithms import TAKE_MASKS, each_algorithm, noise_for, takes, tiny, with_algorithms
from tests.envs import Noise, Recall
from tests.grids import in_turns
from tests.maddpg.games import Game, Mixed
from tests.training import weights


class Spy(FlattenExtractor):
    last_seen = None

    def forward(self, observations):
        Spy.last_seen = observations.flatten().tolist()
        return super().forward(observations) / 1e6


class Strict(gym.Env):
    """No two observations are alike. A step fails if its action is illegal, or if the actor last saw another one."""

    serials = itertools.count(1)
    fuse = None
    """The number of steps, over all envs, before one raises KeyboardInterrupt."""
    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(5)

    def __init__(self, masks):
        if masks is None:
            self.action_space = spaces.Box(-1, 1, (1,))
            self.in_info = False
            return
        self.in_info = masks == "info"
        if not self.in_info:
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.has_ended = False
        return self._observe()

    def step(self, action):
        assert (self.action_space.shape or self.mask[action]) and self.serial in Spy.last_seen and not self.has_ended
        obs, info = self._observe()
        if Strict.fuse is not None:
            Strict.fuse -= 1
            if Strict.fuse < 0:
                raise KeyboardInterrupt
        terminated, truncated = self.np_random.random(2) < 0.15
        self.has_ended = terminated or truncated
        return obs, 1.0, terminated, truncated, info

    def _observe(self):
        self.serial, self.mask = next(self.serials), np.arange(5) == self.np_random.integers(5)
        return np.float32([self.serial]), {"action_mask": self.mask} if self.in_info else {}


@with_algorithms("seed", range(2))
@pytest.mark.slow
def test_no_sequence_of_calls_leaves_a_model_out_of_step(algorithm, seed, monkeypatch):
    rng, masks = random.Random(seed), ("info", "method")[seed % 2] if takes(algorithm, Strict.action_space) else None

    def new_env():
        return make_vec_env(lambda: Strict(masks), 2)

    def learn(callback=None):
        before = model.num_timesteps * (goes_on := rng.random() < 0.8)
        assert model.learn(8, callback, reset_num_timesteps=not goes_on).num_timesteps > before

    def interrupted(call):
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(Strict, "fuse", rng.randrange(6))
            call()

    def evaluate():
        evaluate_policy(model, rng.choice([model.get_env(), model.get_env().envs[1], new_env()]), 2)

    def sometimes(call):
        return lambda *_: rng.random() < 0.7 or call()

    def interrupt():
        raise KeyboardInterrupt

    def reload():
        nonlocal model
        model.save(file := io.BytesIO())
        env, force_reset = rng.choice([(model.get_env(), False), (model.get_env(), True), (new_env(), True)])
        model = algorithm.load(file, env, device="cpu", force_reset=force_reset)

    model = tiny(algorithm, new_env(), policy_kwargs={"features_extractor_class": Spy, "normalize_observations": False})
    calls = [
        learn,
        evaluate,
        reload,
        lambda: interrupted(learn),
        lambda: interrupted(evaluate),
        lambda: interrupted(lambda: learn(sometimes(interrupt))),
        lambda: learn(sometimes(lambda: False)),
        lambda: learn(sometimes(lambda: evaluate() or True)),
        lambda: model.set_env(new_env()),
        lambda: model.set_env(model.get_env(), force_reset=False),
        lambda: model.get_env().reset(),
    ]
    for call in rng.sample(calls * 2, 2 * len(calls)):
        call()
        if rng.random() < 0.6:
            learn()
        assert torch.is_grad_enabled()


@each_algorithm
def test_gradients_are_enabled_after_an_interrupt_that_left_them_off(algorithm):
    def interrupt(*_):
        torch.set_grad_enabled(False)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tiny(algorithm).learn(8, interrupt)
    assert torch.is_grad_enabled()


def played(model):
    return {int(action) for env in model.get_env().unwrapped.envs for action in env.unwrapped.actions}


class OnlyTheLast(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def action_masks(self):
        return np.tile([False, False, True], (self.num_envs, 1))


@each_algorithm
@pytest.mark.parametrize("outer", [lambda env: env, VecNormalize])
def test_masks_on_a_vec_env_wrapper_are_used(algorithm, outer):
    model = tiny(algorithm, outer(OnlyTheLast(make_vec_env(Noise, 2)))).learn(16)
    evaluate_policy(model, model.get_env(), 2, deterministic=False)
    assert played(model) == {2}


@each_algorithm
def test_the_next_action_obeys_a_mask_that_a_callback_has_changed(algorithm):
    class Steered(Noise):
        allowed = 0

        def allow(self, action):
            self.allowed = action

        def action_masks(self):
            return np.arange(3) == self.allowed

    model, turns = tiny(algorithm, Steered), itertools.count(1)
    model.learn(32, lambda *_: bool(model.get_env().env_method("allow", next(turns) % 3)))
    assert model.get_env().envs[0].unwrapped.actions == [step % 3 for step in range(16)]


@each_algorithm
def test_the_newest_of_stacked_masks_is_used(algorithm):
    env = VecFrameStack(make_vec_env(lambda: Recall("observation"), 2), 3)
    model = tiny(algorithm, env).learn(32)
    assert evaluate_policy(model, env, 4, False, return_episode_rewards=True)[1] == [4] * 4


@pytest.mark.parametrize(("algorithm", "name"), in_turns(TAKE_MASKS, ["action_mask", "get_action_masks"]))
def test_a_mask_under_another_name_is_refused_with_the_right_one(algorithm, name):
    misnamed = type("Misnamed", (Noise,), {name: lambda self: [True] * 3})
    with pytest.raises(ValueError, match=rf"has {name}\(\).*Give the mask as action_masks\(\)"):
        tiny(algorithm, misnamed).learn(8)


def test_n_steps_lowered_by_a_callback_takes_effect_at_the_next_rollout():
    model, sizes = tiny(StatefulPPO, lambda: Noise(spaces.Box(1, 2, (3,)))), []
    model.train = lambda: sizes.append(int((model.rollout_buffer.observations > 0).all(-1).mean(1).sum()))
    model.learn(32, lambda *_: setattr(model, "n_steps", 4) or True)
    assert sizes == [8, 4, 4] and len(model.rollout_buffer.observations) == 4


def test_ppo_names_the_algorithms_for_a_bare_game():
    with pytest.raises(ValueError, match=r"several agents.*MADDPG or MATD3"):
        tiny(StatefulPPO, Game())


@each_algorithm
def test_minigrids_raw_observation_gets_the_name_of_a_wrapper(algorithm):
    raw = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=spaces.Text(20))
    with pytest.raises(ValueError, match=r"'mission'.*ImgObsWrapper"):
        tiny(algorithm, Noise(raw))


@with_algorithms("wrapper", [VecMonitor, VecNormalize])
def test_an_env_that_gave_nan_at_reset_trains_once_it_is_mended(algorithm, wrapper):
    class Broken(Noise):
        offset = np.nan

        def _observe(self):
            return super()._observe() + self.offset

    model = tiny(algorithm, wrapper(make_vec_env(noise_for(algorithm, env_class=Broken), 2)))
    with pytest.raises(ValueError, match="NaN"):
        model.learn(16)
    before, Broken.offset = weights(model), 0
    after = weights(model.learn(16, reset_num_timesteps=False))
    assert after.isfinite().all() and not torch.equal(after, before)


def test_a_game_that_gave_nan_at_reset_trains_once_it_is_mended():
    game = Mixed()
    game.observe = lambda agent: np.full(game.sizes[agent], np.nan)
    model = tiny(MADDPG, game)
    with pytest.raises(ValueError, match="NaN"):
        model.learn(16)
    del game.observe
    assert model.learn(16, reset_num_timesteps=False)._n_updates > 0
