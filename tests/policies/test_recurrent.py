import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_stateful import RecurrentPolicy, SpikingPolicy, StatefulPPO
from tests.cores.test_protocol import Elman
from tests.envs import Noise, Recall
from tests.grids import covering
from tests.training import logged, small_model, weights

POLICIES = [RecurrentPolicy, SpikingPolicy]
TINY_IMAGE, IMAGE = spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Box(0, 255, (36, 36, 1), np.uint8)
OBSERVATIONS = {
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "tiny image": TINY_IMAGE,
    "image": IMAGE,
    "discrete": spaces.Discrete(4, start=2),
    "multi-discrete": spaces.MultiDiscrete([2, 3], start=[1, -4]),
    "multi-binary": spaces.MultiBinary([2, 2]),
    "dict": spaces.Dict(tiny=TINY_IMAGE, image=IMAGE, count=spaces.Discrete(3, start=1), x=spaces.Box(0, 1, (2,))),
}
ACTIONS = {
    "matrix": (spaces.Box(-1, 1, (2, 3)), {}),
    "gsde": (spaces.Box(-1, 1, (2,)), {"use_sde": True, "sde_sample_freq": 3}),
    "squashed": (
        spaces.Box(10, 20, (2,)),
        {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": 1}},
    ),
    "discrete": (spaces.Discrete(3, start=5), {}),
    "multi-discrete": (spaces.MultiDiscrete([2, 4], start=[3, -1]), {}),
    "multi-binary": (spaces.MultiBinary(3), {}),
}
CRITICS = {
    "own": {},
    "shared": {"shared_lstm": True, "enable_critic_lstm": False},
    "none": {"enable_critic_lstm": False},
}


def assert_replays_and_trains(model):
    """With a learning rate of 0, every minibatch of either algorithm must reproduce the rollout."""
    model.lr_schedule = lambda _: 0
    model.learn(2 * model.n_steps * model.n_envs)
    assert abs(logged(model, "train/approx_kl")) < 1e-6
    assert logged(model, "train/clip_fraction") == 0
    assert logged(model, "train/replay_error") < 1e-5 if isinstance(model, StatefulPPO) else True
    before = copy.deepcopy(model.policy)
    model.lr_schedule = lambda _: 1e-3
    model.learn(1)
    assert weights(model).isfinite().all()
    for (name, old), new in zip(before.named_parameters(), model.policy.parameters(), strict=True):
        assert not old.equal(new), f"{name} did not train"


@pytest.mark.parametrize(("algorithm", "policy", "name"), covering([StatefulPPO, RecurrentPPO], POLICIES, OBSERVATIONS))
def test_every_observation_space_trains(policy, algorithm, name):
    env = partial(Noise, OBSERVATIONS[name], truncates=True)
    model = small_model(env, policy=policy, algorithm=algorithm, n_steps=8, n_epochs=1)
    assert_replays_and_trains(model)
    assert model.predict(OBSERVATIONS[name].sample())[0].shape == ()


@pytest.mark.parametrize(("algorithm", "policy", "name"), covering([StatefulPPO, RecurrentPPO], POLICIES, ACTIONS))
def test_every_action_space_trains_and_is_covered(policy, algorithm, name):
    space, options = ACTIONS[name]
    model = small_model(partial(Noise, None, space), policy=policy, algorithm=algorithm, n_epochs=1, **options)
    assert_replays_and_trains(model)
    taken = np.concatenate(model.env.get_attr("actions"))
    if isinstance(space, spaces.Box):
        margin = (space.high - space.low) / 3
        assert (taken.min(0) < space.low + margin).all() and (taken.max(0) > space.high - margin).all()
    else:
        assert set(taken.ravel()) == set(np.ravel([space.sample() for _ in range(100)]))
    assert space.contains(model.predict(np.zeros(3))[0])


@pytest.mark.parametrize("space", [spaces.MultiBinary([2, 3]), spaces.MultiDiscrete([[2, 3, 2], [4, 2, 3]])], ids=str)
def test_a_discrete_action_may_have_several_dimensions(space):
    model = small_model(partial(Noise, None, space))
    assert_replays_and_trains(model)
    assert space.contains(model.predict(np.zeros(3))[0])


@pytest.mark.parametrize(("algorithm", "policy", "critic"), covering([StatefulPPO, RecurrentPPO], POLICIES, CRITICS))
def test_every_critic_mode_replays_its_values(policy, algorithm, critic):
    model = small_model(policy=policy, algorithm=algorithm, policy_kwargs=CRITICS[critic], n_steps=8, n_epochs=1)
    model.lr_schedule = lambda _: 0
    buffer = model.learn(32).rollout_buffer
    assert logged(model, "train/value_loss") == pytest.approx(np.mean(buffer.advantages**2), rel=1e-4)
    assert_replays_and_trains(model)


@pytest.mark.parametrize("algorithm", [StatefulPPO, RecurrentPPO])
@pytest.mark.parametrize("policy", POLICIES)
class TestUnderBothAlgorithms:
    def test_a_mask_in_the_observation_is_honoured(self, policy, algorithm):
        model = small_model(
            partial(Recall, "observation"), policy=policy, algorithm=algorithm, n_steps=14, ent_coef=0.1
        )
        model.lr_schedule = lambda _: 0
        assert abs(logged(model.learn(56), "train/approx_kl")) < 1e-6
        obs = {"cue": np.zeros((6, 5)), "action_mask": np.eye(6)}
        assert model.predict(obs)[0].tolist() == list(range(6))

    def test_a_newer_format_is_refused(self, policy, algorithm, tmp_path):
        model = small_model(policy=policy, algorithm=algorithm)
        model.policy.format_version += 1
        model.save(tmp_path / "model")
        with pytest.raises(ValueError, match="upgrade sb3-stateful"):
            algorithm.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("algorithm", "core", "sizes"),
    covering([StatefulPPO, RecurrentPPO], ["lstm", "gru", "mlp", Elman], [(2, 2), (3, 5)]),
)
def test_layers_envs_and_units_are_never_confused(algorithm, core, sizes):
    n_envs, width = sizes
    options = {"core": core, "lstm_hidden_size": width, "n_lstm_layers": None if core is Elman else 2}
    assert_replays_and_trains(small_model(Noise, n_envs, RecurrentPolicy, algorithm, options, n_epochs=1))


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, layer=nn.Tanh):
        super().__init__(observation_space, 6)
        self.net = nn.Sequential(nn.Linear(3, 6), layer())

    def forward(self, observations):
        return self.net(observations)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.slow
def test_a_custom_extractor_trains(policy, shared):
    options = {"features_extractor_class": Extractor, "share_features_extractor": shared}
    assert_replays_and_trains(small_model(policy=policy, policy_kwargs=options))


@pytest.mark.parametrize("layer", [nn.Dropout, partial(nn.BatchNorm1d, 6)])
def test_a_layer_that_breaks_replay_is_named_and_shows_in_the_log(layer):
    options = {
        "features_extractor_class": Extractor,
        "features_extractor_kwargs": {"layer": layer},
        "ortho_init": False,
    }
    with pytest.warns(UserWarning, match=r"features_extractor\.net\.1"):
        model = small_model(policy_kwargs=options)
    assert logged(model.learn(32), "train/replay_error") > 1e-3


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_saved_alone_keeps_its_options(policy, tmp_path):
    options = {"n_lstm_layers": 2, "lstm_hidden_size": 5, "net_arch": [7], "activation_fn": "relu", **CRITICS["none"]}
    original = small_model(partial(Noise, None, spaces.Box(-1, 1, (2,))), policy=policy, policy_kwargs=options)
    original = original.learn(32).policy
    original.save(tmp_path / "policy")
    obs = np.random.uniform(-1, 1, (4, 3))
    expected = original.predict(obs, deterministic=True)
    np.testing.assert_equal(policy.load(tmp_path / "policy", "cpu").predict(obs, deterministic=True), expected)


@pytest.mark.parametrize("algorithm", [PPO, A2C, TD3, SAC, DQN])
@pytest.mark.parametrize("policy", POLICIES)
def test_an_algorithm_without_state_is_told_what_to_use(policy, algorithm):
    env = Noise(action_space=None if algorithm is DQN else spaces.Box(-1, 1, (1,)))
    with pytest.raises((ValueError, AttributeError), match=r"StatefulPPO.*PopSANPolicy"):
        algorithm(policy, env).learn(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"core": "lsmt"}, "core must be one of"),
        ({"core": Elman(3)}, "Give the class itself"),
        ({"core_kwarg": {}}, "Did you mean 'core_kwargs'"),
        ({"core_kwargs": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"core_kwargs": {"hidden_size": 9}}, "given twice"),
        ({"lstm_kwargs": {"bidirectional": True}}, "no option 'bidirectional'"),
        ({"lstm_hidden_size": 0}, "lstm_hidden_size must be greater than or equal to 1, but got 0"),
        ({"shared_lstm": True}, "enable_critic_lstm=False"),
        ({"activation_fn": "rel"}, "activation_fn must be"),
        ({"net_arch": {"actor": [8]}}, "net_arch"),
        ({"squash_output": True}, "use_sde"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        small_model(policy_kwargs=options)


@pytest.mark.parametrize(
    "spaces_",
    [
        (spaces.MultiDiscrete([[2, 2], [2, 2]]), None),
        (None, spaces.Dict(a=spaces.Text(2))),
    ],
)
def test_a_space_that_cannot_be_served_is_named_with_a_remedy(spaces_):
    with pytest.raises(ValueError, match=r"is not supported.*gymnasium\.wrappers"):
        small_model(partial(Noise, *spaces_))


class TestPredict:
    def test_an_lstm_state_is_h_and_c_with_the_env_on_axis_1(self):
        _, state = small_model(policy_kwargs={"n_lstm_layers": 2}).predict(np.zeros((5, 3)))
        assert [part.shape for part in state] == [(2, 5, 8)] * 2

    @pytest.mark.parametrize("policy", POLICIES)
    @pytest.mark.parametrize("convert", [list, np.int64, np.float32, np.bool_])
    def test_flags_reset_only_their_env(self, policy, convert):
        model, obs = small_model(policy=policy), np.random.uniform(-1, 1, (4, 3))
        _, first = model.predict(obs)
        _, second = model.predict(obs, first)
        _, mixed = model.predict(obs, first, convert([0, 0, 0, 1]))
        assert not np.allclose(first[0], second[0])
        np.testing.assert_equal(mixed, [np.hstack([b[:, :3], a[:, 3:]]) for a, b in zip(first, second, strict=True)])

    @pytest.mark.parametrize("flag", [True, 1, [1], np.ones(1)])
    def test_one_env_takes_a_bare_flag(self, flag):
        model, obs = small_model(), [0.5, 0, 1]
        _, first = model.predict(obs)
        np.testing.assert_equal(model.predict(obs, first, flag)[1], first)

    def test_bad_input_is_named(self):
        model, obs = small_model(), np.zeros((4, 3))
        with pytest.raises(ValueError, match=r"\(1, 4, 8\).*\(1, 1, 8\)"):
            model.predict(obs, model.predict(obs[0])[1])
        for flags in ([3], [0, 1, 2, 3]):
            with pytest.raises(ValueError, match="not the indices"):
                model.predict(obs, episode_start=flags)
        with pytest.raises(ValueError, match="Pass obs alone"):
            model.predict(Noise().reset())
        obs[2, 1] = np.nan
        with pytest.raises(ValueError, match="env 2 gave NaN"):
            model.predict(obs)

    @pytest.mark.parametrize(
        ("core", "carried", "n_warnings"), [("gru", False, 1), ("gru", True, 0), ("mlp", False, 0)]
    )
    def test_dropping_the_state_is_warned_of_once(self, core, carried, n_warnings):
        model, state = small_model(policy_kwargs={"core": core}), None
        with warnings.catch_warnings(record=True, action="always") as caught:
            for step in range(30):
                _, state = model.predict(np.zeros(3), state if carried and step % 2 else None)
        assert ["state=None" in str(warning.message) for warning in caught] == [True] * n_warnings

    def test_samples_follow_the_masked_probabilities(self):
        model = small_model(partial(Noise, None, spaces.Discrete(4)))
        model.policy.action_net.bias.data = torch.tensor([0.1, 0.3, 5, 0.6]).log()
        actions, _ = model.predict(np.zeros((20_000, 3)), action_masks=np.tile([1, 1, 0, 1], (20_000, 1)))
        np.testing.assert_allclose(np.bincount(actions) / 20_000, [0.1, 0.3, 0, 0.6], rtol=0.06)
