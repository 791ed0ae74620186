import copy
import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import FiringRateCallback, SpikingPolicy, StatefulPPO, evaluate_policy
from sb3_stateful.cores import Decoder, Encoder, MLPCore
from tests.envs import Noise, Recall


def make_model(env=Noise, options=None, algorithm=StatefulPPO, **kwargs):
    env = make_vec_env(env, 4, seed=0) if callable(env) else env
    kwargs = {"n_steps": 16, "batch_size": 32, "n_epochs": 2, "seed": 0, "device": "cpu"} | kwargs
    return algorithm(SpikingPolicy, env, policy_kwargs=options, **kwargs)


def make_policy(space=None, **options):
    return SpikingPolicy(space or spaces.Box(-1, 1, (3,)), spaces.Discrete(2), lambda _: 1e-3, **options)


def seen_as(change, space):
    return lambda: gym.wrappers.TransformObservation(Recall(None, delay=2), change, space)


@pytest.mark.parametrize(
    "env",
    [
        seen_as(lambda obs: 1e6 * obs, spaces.Box(-np.inf, np.inf, (5,))),
        seen_as(lambda obs: int(obs @ np.arange(1, 6)), spaces.Discrete(200)),
    ],
    ids=["unbounded", "one-hot"],
)
@pytest.mark.slow
def test_the_defaults_learn_to_remember_any_kind_of_input(env):
    model = make_model(make_vec_env(env, 32, seed=0), batch_size=128, n_epochs=4, learning_rate=3e-3).learn(8192)
    assert evaluate_policy(model, make_vec_env(env, 20, seed=100), 100)[0] >= 0.95  # no memory gets 0.25


@pytest.mark.parametrize("encoder", ["population", "rate", "direct"])
@pytest.mark.parametrize("decoder", ["population", "membrane"])
def test_any_coding_replays_exactly_trains_every_parameter_and_reloads(encoder, decoder, tmp_path):
    model = make_model(options={"encoder": encoder, "decoder": decoder, "ticks": 2})
    before = [parameter.clone() for parameter in model.policy.parameters()]
    model.learn(64).save(tmp_path / "model")
    assert model.logger.name_to_value["train/replay_error"] < 1e-5
    assert not any(map(torch.equal, before, model.policy.parameters()))
    obs = np.random.uniform(-1, 1, (50, 3))
    loaded = StatefulPPO.load(tmp_path / "model", device="cpu", seed=1)
    np.testing.assert_equal(loaded.predict(obs, deterministic=True), model.predict(obs, deterministic=True))


class SignEncoder(Encoder):
    def __init__(self, input_size, ticks, gain):
        super().__init__(input_size, ticks)
        self.output_size, self.gain = input_size, gain

    def forward(self, x):
        return self.gain * torch.stack([x.sign()] * self.ticks, 1)


class MeanDecoder(Decoder):
    def __init__(self, input_size, output_size):
        super().__init__(input_size, output_size)
        self.neurons = MLPCore(input_size, output_size)

    def forward(self, activity):
        return activity.mean(1)


def test_an_encoder_and_a_decoder_may_be_the_users_classes():
    model = make_model(options={"encoder": SignEncoder, "encoder_kwargs": {"gain": 2}, "decoder": MeanDecoder})
    model.learn(64)
    states = [model.predict(np.array([x, -0.5, 0.5]))[1] for x in (0.1, 0.9, -0.1)]
    np.testing.assert_equal(states[0], states[1])
    assert not np.array_equal(states[0][0], states[2][0])


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({}, [128]),
        ({"net_arch": [16, 8]}, [16, 8]),
        ({"core_kwargs": {"n_layers": 2}}, [128, 128]),
        ({"net_arch": [16], "core_kwargs": {"n_layers": 2}}, [16, 16]),
        ({"net_arch": [16], "core_kwargs": {"hidden_size": 8, "n_layers": 3}}, [8, 8, 8]),
    ],
)
def test_the_widths_come_from_core_kwargs_and_then_net_arch(options, widths):
    assert [layer.linear.out_features for layer in make_policy(**options).actor_core.core.layers] == widths


def test_a_policy_can_be_copied_after_training_and_the_copy_trains():
    model = make_model().learn(64)
    original, model.policy = model.policy, copy.deepcopy(model.policy)
    weights = original.parameters_to_vector()
    np.testing.assert_equal(model.policy.parameters_to_vector(), weights)
    model.learn(64)
    np.testing.assert_equal(original.parameters_to_vector(), weights)
    assert not np.array_equal(model.policy.parameters_to_vector(), weights)


@pytest.mark.slow
def test_dropped_models_are_freed():
    layers = []
    for _ in range(5):
        policy = make_policy(net_arch=[8], lstm_hidden_size=8)
        policy.predict(np.zeros(3))
        layers.append(weakref.ref(policy.actor_core.core.layers[0]))
    del policy
    gc.collect()
    assert not any(layer() for layer in layers)


@pytest.mark.parametrize(("bias", "fault", "rate"), [(-100, "silent", 0), (100, "saturated", 1)])
@pytest.mark.parametrize("algorithm", [StatefulPPO, RecurrentPPO])
@pytest.mark.slow
def test_a_layer_that_never_or_always_fires_is_named_once(bias, fault, rate, algorithm):
    model = make_model(options={"net_arch": [16, 16]}, algorithm=algorithm)
    model.policy.actor_core.core.layers[0].linear.bias.data.fill_(bias)
    with pytest.warns(UserWarning, match=f"'layer_0' is {fault}") as caught:
        model.learn(128, None if algorithm is StatefulPPO else FiringRateCallback(32), log_interval=100)
    assert sum("'layer_0'" in str(warning.message) for warning in caught) == 1
    assert model.logger.name_to_value["firing_rate/layer_0"] == pytest.approx(rate)


@pytest.mark.filterwarnings("ignore:.*is silent")
@pytest.mark.slow
def test_the_penalty_lowers_the_firing_rate():
    plain, sparse = (
        make_model(firing_rate_coef=coef, learning_rate=3e-3, n_epochs=8).learn(192).logger.name_to_value
        for coef in (0, 10)
    )
    assert sparse["firing_rate/layer_0"] < plain["firing_rate/layer_0"] / 2


def far_from_zero():
    return Noise(spaces.Box(np.float32([-1, 100]), np.float32([1, 200])))


def test_input_that_misses_the_fields_gets_one_warning_with_both_remedies():
    with pytest.warns(UserWarning, match="Feature 1 was outside.*VecNormalize.*input_range") as caught:
        make_model(far_from_zero).learn(128)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_either_remedy_puts_the_input_on_the_fields():
    normalized = make_model(VecNormalize(make_vec_env(far_from_zero, 4))).learn(128)
    assert normalized.policy.actor_core.encoder.high.tolist() == [3, 3]  # not the space's raw bounds
    bounded = make_model(far_from_zero, {"encoder_kwargs": {"input_range": "space"}}).learn(128)
    assert bounded.policy.actor_core.encoder.high.tolist() == [1, 200]


def test_the_spaces_bounds_follow_the_order_of_a_dicts_features():
    space = spaces.Dict(speed=spaces.Box(-5, 5, (1,)), gear=spaces.Discrete(2))
    encoder = make_policy(space, encoder_kwargs={"input_range": "space"}).actor_core.encoder
    assert (encoder.low.tolist(), encoder.high.tolist()) == ([-5, 0, 0], [5, 1, 1])


def test_the_bounds_of_an_image_are_refused_because_its_pixels_are_scaled():
    space = spaces.Dict(view=spaces.Box(0, 255, (3, 2, 2), np.uint8))
    with pytest.raises(ValueError, match=r"image.*Give input_range=\(low, high\)"):
        make_policy(space, encoder_kwargs={"input_range": "space"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tick": 2}, "Did you mean 'ticks'"),
        ({"ticks": 0}, "ticks must be greater than or equal to 1, but got 0"),
        ({"encoder": "poisson"}, "encoder must be one of"),
        ({"core": "lstm"}, "core must be one of"),
        ({"core_kwargs": {"betas": 0.5}}, "Did you mean 'beta'"),
        ({"encoder_kwargs": {"range": (0, 1)}}, "Did you mean 'input_range'"),
        ({"decoder_kwargs": {"populations": 3}}, "Did you mean 'population_size'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        make_policy(**options)
