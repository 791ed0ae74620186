import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from matplotlib.figure import Figure
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecCheckNan, VecNormalize

from sb3_stateful import StatefulPPO
from sb3_stateful.cores import Core
from sb3_stateful.diagnostics import gradient_reach
from tests.envs import Noise, Recall


class Decay(Core):
    def __init__(self, input_size):
        super().__init__(input_size)
        self.output_size = input_size

    def initial_state(self, batch_size):
        return (torch.zeros(batch_size, self.input_size),)

    def step(self, x, state):
        h = 0.8 * state[0] + x
        return h, (h,)


class NeverReset(Decay):
    def unroll(self, x, state, starts):
        return super().unroll(x, state, torch.zeros_like(starts))


class Square(Decay):
    def step(self, x, state):
        return x.square() / 2, state


def make_model(env, core=Decay, policy="RecurrentPolicy", **settings):
    options = {"core": core} | ({"lstm_hidden_size": 8} if isinstance(core, str) else {})
    settings = {"n_steps": 16, "n_epochs": 1, "seed": 0} | settings
    return StatefulPPO(policy, env, policy_kwargs=options, **settings)


@pytest.mark.parametrize(
    ("n_steps", "bptt_steps", "plays"),
    [(16, 16, False), (16, 4, False), (16, 1, False), (17, 7, False), (100, 100, False), (16, 1, True), (17, 7, True)],
)
@pytest.mark.slow
def test_fixed_decay_gives_its_powers_and_then_exactly_zero(n_steps, bptt_steps, plays):
    model = make_model(Noise(length=1000), n_steps=n_steps, bptt_steps=bptt_steps).learn(1)
    reach = gradient_reach(model, Noise(length=1000) if plays else None)
    np.testing.assert_allclose(reach[:bptt_steps], 0.8 ** np.arange(bptt_steps), rtol=1e-4)
    assert reach[bptt_steps:].tolist() == [0] * (n_steps + 1 - bptt_steps)


def test_episodes_of_mixed_length_do_not_bias_the_answer():
    reach = gradient_reach(make_model(make_vec_env(Noise, 8, seed=0)).learn(1))
    np.testing.assert_allclose(reach[:8], 0.8 ** np.arange(8), rtol=1e-5)


@pytest.mark.parametrize("core", [Decay, "lstm", "gru", "mingru", "lru", "spiking"])
def test_gradient_fills_an_episode_and_is_exactly_zero_across_its_start(core):
    policy = "SpikingPolicy" if core == "spiking" else "RecurrentPolicy"
    reach = gradient_reach(make_model(Noise(length=5), core, policy).learn(1))
    assert reach[:5].all() and not reach[5:].any()


def test_gradient_that_crosses_an_episode_start_is_shown():
    assert gradient_reach(make_model(Noise(length=5), NeverReset).learn(1))[5:16].all()


def test_memoryless_core_reaches_no_earlier_step():
    assert np.flatnonzero(gradient_reach(make_model(Noise(), "mlp").learn(1))).tolist() == [0]


@pytest.mark.parametrize("masks", ["method", "info", "observation"])
@pytest.mark.slow
def test_untrained_model_plays_an_env_with_its_masks(masks):
    reach = gradient_reach(make_model(Recall(masks)), Recall(masks))
    np.testing.assert_allclose(reach[:5], [1, 0.8, 0.64, 0.512, 0], rtol=1e-5)


@pytest.mark.slow
def test_image_env_is_transposed_as_in_training():
    space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    with torch.no_grad():
        assert gradient_reach(make_model(Noise(space)), Noise(space))[1] == pytest.approx(0.8)


@pytest.mark.slow
def test_raw_env_is_seen_through_the_models_statistics():
    space = spaces.Box(7, 7.001, (1,))
    env = VecNormalize(make_vec_env(lambda: Noise(space)))
    env.obs_rms.mean[:], env.obs_rms.var[:] = 1, 4
    assert gradient_reach(make_model(env, Square), Noise(space))[0] == pytest.approx((7 - 1) / 2, rel=1e-3)


@pytest.mark.slow
def test_training_goes_on_as_if_nothing_had_been_measured():
    def train(measures):
        env, other = (VecNormalize(make_vec_env(Noise, 2, seed=0)) for _ in range(2))
        other.obs_rms = env.obs_rms
        model = make_model(env, "gru").learn(1)
        if measures:
            gradients = copy.deepcopy([weight.grad for weight in model.policy.parameters()])
            gradient_reach(model), gradient_reach(model, other)
            torch.testing.assert_close([weight.grad for weight in model.policy.parameters()], gradients)
            assert model.policy.training and other.training
        return model.learn(1, reset_num_timesteps=False).policy.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_training_env_is_refused_in_any_wrapping():
    env = Noise()
    model = make_model(env)
    for same in (env, model.get_env(), VecCheckNan(model.get_env())):
        with pytest.raises(ValueError, match="got the training env"):
            gradient_reach(model, same)
    assert env.actions == []


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(ValueError, match=r"Call learn.* or pass a separate env"):
        gradient_reach(make_model(Noise()))
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        gradient_reach(make_model(Noise()), Recall())
    with pytest.raises(TypeError, match="StatefulPPO model, but got RecurrentPPO"):
        gradient_reach(RecurrentPPO("MlpLstmPolicy", Noise()))


@pytest.mark.parametrize("plays", [False, True])
@pytest.mark.slow
def test_plot_marks_bptt_steps_and_the_episode_length(tmp_path, monkeypatch, plays):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: (figures.append(figure), save(figure, path)))
    model = make_model(Noise(length=11), bptt_steps=4).learn(1)
    reach = gradient_reach(model, Noise(length=11) if plays else None, plot=tmp_path / "reach.png")
    curve, bptt_mark, episode_mark = figures[0].axes[0].lines
    np.testing.assert_equal(curve.get_ydata(), reach[:4])
    assert (bptt_mark.get_xdata()[0], episode_mark.get_xdata()[0]) == (4, 11)
    assert (tmp_path / "reach.png").read_bytes().startswith(b"\x89PNG")
