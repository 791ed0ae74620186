"""Options mean the same however they are written and wherever they are given, and none is ignored in silence."""

import io
import warnings

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_stateful import MADDPG, StatefulPPO
from sb3_stateful._options import ALGORITHM_OPTIONS, option_defaults
from sb3_stateful.cores import GRUCore
from sb3_stateful.networks.distributions import DiscreteDistribution
from sb3_stateful.networks.stacked import clip_each
from tests.algorithms import ALGORITHMS, each_algorithm, optimizers, tiny
from tests.envs import Noise
from tests.grids import covering
from tests.maddpg.games import Game
from tests.training import weights

SPELLINGS = {
    "NumPy": lambda value: np.array(value)[()],
    "text": lambda value: str(value).lower(),
    "float": lambda value: float(value),
}


def reloaded(model, **changes):
    model.save(file := io.BytesIO())
    return type(model).load(file, model.get_env(), device="cpu", **changes)


@pytest.mark.parametrize(
    ("algorithm", "spelling"),
    [(each, "text") for each in ALGORITHMS] + covering([StatefulPPO, MADDPG], ["NumPy", "float"]),
)
def test_every_number_and_flag_may_be_spelled_in_another_way(algorithm, spelling):
    """Text fails any option that is not converted, so every algorithm gets it."""
    spell = SPELLINGS[spelling]
    given = option_defaults(algorithm) | ALGORITHMS[algorithm] | {"seed": 3}
    given |= {"ent_coef": 0.01, "normalize_advantage": False} if "clip_range" in given else {}
    taken = option_defaults(algorithm).keys() & ALGORITHM_OPTIONS.keys()
    clean = {name: given[name] for name in taken - {"policy_kwargs"} if isinstance(given[name], int | float)}
    spelled = {name: spell(value) for name, value in clean.items()}
    expected = weights(tiny(algorithm, **clean).learn(16))
    assert torch.equal(weights(tiny(algorithm, **spelled).learn(spell(16))), expected)
    first, second = (weights(reloaded(tiny(algorithm), **each).learn(16)) for each in (clean, spelled))
    assert torch.equal(first, second)


@each_algorithm
def test_a_yaml_file_gives_what_its_numbers_do(algorithm):
    written = yaml.safe_load(
        """
        learning_rate: 1e-3
        n_steps: 4e0
        seed: 1.0
        policy_kwargs: {net_arch: [6.0], core: GRU, core_kwargs: {hidden_size: 1e1, bias: "no"}, activation_fn: relu}
        """
    )
    networks = {"net_arch": [6], "core_kwargs": {"hidden_size": 10, "bias": False}, "activation_fn": torch.nn.ReLU}
    expected = weights(tiny(algorithm, learning_rate=1e-3, n_steps=4, seed=1, policy_kwargs=networks).learn(16))
    assert torch.equal(weights(tiny(algorithm, **written).learn(16)), expected)


@each_algorithm
@pytest.mark.parametrize(("name", "value"), [("max_grad_norm", -1), ("gamma", "high"), ("n_steps", 2.5)])
def test_a_bad_value_is_named_wherever_it_is_given(algorithm, name, value):
    model = tiny(algorithm)
    routes = (lambda **bad: tiny(algorithm, **bad), lambda **bad: reloaded(model, **bad))
    for give in (*routes, lambda **_: setattr(model, name, value)):
        with pytest.raises(ValueError, match=f"{name} must be .* but got {value!r}"):
            give(**{name: value})


@each_algorithm
def test_a_bad_value_in_a_file_does_not_stop_it_from_opening(algorithm):
    model = tiny(algorithm)
    vars(model)["max_grad_norm"] = -1
    with pytest.warns(UserWarning, match="saved value is kept.*max_grad_norm"):
        assert torch.equal(weights(reloaded(model)), weights(model))


@each_algorithm
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hidden_size", {"policy_kwargs": {"core_kwargs": {"hidden_size": 10**6}}}),
        ("net_arch", {"policy_kwargs": {"net_arch": [10**6, 10**6]}}),
        ("n_steps", {"n_steps": 10**12}),
    ],
)
def test_a_size_that_cannot_fit_is_named_with_the_memory_that_it_needs(algorithm, name, settings):
    with pytest.raises(ValueError, match=rf"{name}=1000000.*at least [\d,.]+ GB"):
        tiny(algorithm, **settings)


@each_algorithm
def test_an_option_changed_between_calls_takes_effect_or_gets_a_warning(algorithm):
    model = tiny(algorithm).learn(16)
    model.learning_rate = "0.125"
    assert {each.param_groups[0]["lr"] for each in optimizers(model.learn(16))} == {0.125}
    with pytest.warns(UserWarning, match="Changing seed has no effect.*set_random_seed"):
        model.seed = 1
    with pytest.warns(UserWarning, match="Changing stats_window_size has no effect.*give it to load"):
        model.stats_window_size = 5
    assert reloaded(model, stats_window_size=3).ep_info_buffer.maxlen == 3
    with pytest.warns(UserWarning, match="no option 'gama'. Did you mean 'gamma'"):
        reloaded(model, gama=0.5)


def test_an_option_without_effect_gets_a_warning_and_no_error():
    with pytest.warns(UserWarning, match="burn_in has no effect"):
        tiny(MADDPG, core="mlp", burn_in=3)
    with pytest.warns(UserWarning, match="sde_sample_freq has no effect"):
        tiny(StatefulPPO, sde_sample_freq=4)


def test_the_settings_that_were_derived_follow_what_load_is_given():
    def settings(model):
        return model.bptt_steps, model.refresh_states

    for changes in ({"n_steps": 64, "batch_size": 64}, {"bptt_steps": 4}):
        assert settings(reloaded(tiny(StatefulPPO), **changes)) == settings(tiny(StatefulPPO, **changes)) != (8, False)
    assert settings(reloaded(tiny(StatefulPPO, bptt_steps=8), n_steps=64, batch_size=64)) == (8, True)


def test_a_cnn_policy_never_flattens_float_images_in_silence():
    env, small = Noise(spaces.Box(0, 1, (1, 36, 36))), {"lstm_hidden_size": 4, "ortho_init": False}
    with pytest.raises(ValueError, match="normalize_images=False"):
        StatefulPPO("CnnLstmPolicy", env, policy_kwargs=small)
    with warnings.catch_warnings(action="error"):
        model = StatefulPPO("CnnLstmPolicy", env, policy_kwargs=small | {"normalize_images": False})
    assert isinstance(model.policy.features_extractor, NatureCNN)


def test_axes_of_very_different_sizes_are_not_padded_to_the_largest():
    sizes = [2] * 200 + [5000]
    logits = torch.randn(3, sum(sizes))
    distribution = DiscreteDistribution(spaces.MultiDiscrete(sizes)).proba_distribution(logits)
    axes = [torch.distributions.Categorical(logits=axis) for axis in logits.split(sizes, 1)]
    actions = distribution.sample()
    expected = sum(axis.log_prob(chosen) for axis, chosen in zip(axes, actions.T, strict=True))
    torch.testing.assert_close(distribution.log_prob(actions), expected)
    torch.testing.assert_close(distribution.entropy(), sum(axis.entropy() for axis in axes))
    assert sum(group.logits.numel() for group in distribution.groups) <= 4 * logits.numel()


def test_refreshing_states_runs_no_more_rows_at_once_than_two_minibatches():
    model, rows = tiny(StatefulPPO, make_vec_env(Noise, 16), n_steps=16, batch_size=16, bptt_steps=8), []
    model.policy.value_net.register_forward_hook(lambda _, inputs, values: rows.append(len(values)))
    model.learn(1)
    assert max(rows) == 2 * model.batch_size


@each_algorithm
def test_the_rest_trains_while_one_network_is_frozen(algorithm):
    model = tiny(algorithm)
    frozen = list(next(each for each in model.policy.modules() if isinstance(each, GRUCore)).parameters())
    frozen = list(model.policy.actor.parameters()) if getattr(model.policy, "critic_target", None) else frozen
    before, values = weights(model), [each.requires_grad_(False).clone() for each in frozen]
    assert not torch.equal(weights(model.learn(32)), before) and all(map(torch.equal, frozen, values))


def test_a_core_without_a_gradient_does_not_shift_the_clipping_of_the_others():
    (actors,) = tiny(MADDPG, Game()).policy.actor
    _, second = actors.cores.networks
    actors.head.weights.grad = torch.zeros_like(actors.head.weights)
    actors.head.weights.grad[0] = 1e-4
    for weight in second.parameters():
        weight.grad = torch.ones_like(weight)
    clip_each([actors], 0.5)
    assert torch.nn.utils.get_total_norm([weight.grad for weight in second.parameters()]) == pytest.approx(0.5, 1e-4)
    assert (actors.head.weights.grad[0] == 1e-4).all()
