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

from sb3_stateful import MADDPG, StatefulDQN, StatefulPPO
from sb3_stateful.cores import GRUCore
from sb3_stateful.networks.distributions import Choices, grouped
from tests.algorithms import ALGORITHMS, each_algorithm, optimizers, tiny
from tests.envs import Noise
from tests.grids import in_turns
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
    [(each, "text") for each in ALGORITHMS] + in_turns([StatefulPPO, MADDPG], ["NumPy", "float"]),
)
def test_every_number_and_flag_may_be_spelled_in_another_way(algorithm, spelling):
    """Text fails any option that is not converted, so every algorithm gets it."""
    spell = SPELLINGS[spelling]
    given = dict(algorithm.Config()) | ALGORITHMS[algorithm] | {"seed": 3}
    given |= {"ent_coef": 0.01, "normalize_advantage": False} if "clip_range" in given else {}
    clean = {name: value for name, value in given.items() if isinstance(value, int | float)}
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
    vars(model.config)["max_grad_norm"] = -1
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
    with pytest.raises(ValueError, match=r"no option 'gama'. Did you mean 'gamma'"):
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


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulDQN])
def test_a_cnn_policy_never_flattens_in_silence(algorithm):
    env = Noise(spaces.Box(0, 1, (1, 36, 36)))
    small = {"lstm_hidden_size": 4, "ortho_init": False}
    with pytest.raises(ValueError, match="normalize_images=False"):
        algorithm("CnnLstmPolicy", env, policy_kwargs=small)
    with pytest.warns(UserWarning, match="this CNN policy flattens it"):
        algorithm("CnnPolicy", Noise())
    settings = {"buffer_size": 10} if algorithm is StatefulDQN else {}
    with warnings.catch_warnings(action="error"):
        model = algorithm("CnnLstmPolicy", env, policy_kwargs=small | {"normalize_images": False}, **settings)
    assert isinstance(model.policy.features_extractor, NatureCNN)


def test_axes_of_very_different_sizes_are_not_padded_to_the_largest():
    sizes = [2] * 200 + [5000]
    logits = torch.randn(3, sum(sizes))
    distribution = Choices(logits, None, grouped(sizes), has_axes=True)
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
    frozen = list(model.policy.actor.parameters()) if model.policy.critics else frozen
    before, values = weights(model), [each.requires_grad_(False).clone() for each in frozen]
    assert not torch.equal(weights(model.learn(32)), before) and all(map(torch.equal, frozen, values))


def test_an_agent_that_is_frozen_leaves_the_others_to_learn_as_they_would():
    def learned(freezes):
        model = tiny(MADDPG, Game(), learning_starts=12).learn(12)
        if freezes:
            model.policy.of("a").requires_grad_(False)
        model.train(1)
        return [model.policy.of(agent).parameters_to_vector() for agent in "ab"]

    (free_a, free_b), (frozen_a, frozen_b) = learned(False), learned(True)
    np.testing.assert_allclose(frozen_b, free_b, atol=1e-6)
    assert not np.array_equal(frozen_a, free_a)
