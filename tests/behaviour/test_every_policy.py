"""Every class of policy under every algorithm, for one agent and in a game."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_stateful import (
    MADDPG,
    MAPPO,
    FeedForwardPolicy,
    PopSANPolicy,
    RecurrentPolicy,
    SpikingPolicy,
    StatefulDQN,
    StatefulPPO,
    StatefulSAC,
    StatefulTD3,
)
from tests.algorithms import ALGORITHMS, noise_for
from tests.cases.tasks import TEAMS, crowd, small

SIZES = {
    FeedForwardPolicy: {},
    RecurrentPolicy: {"core": "gru", "core_kwargs": {"hidden_size": 4}},
    SpikingPolicy: {
        "encoder": "direct",
        "decoder": "membrane",
        "lstm_hidden_size": 4,
        "core_kwargs": {"threshold": 0.2},
    },
}
PLACES = [(algorithm, False) for algorithm in ALGORITHMS] + [(algorithm, True) for algorithm in TEAMS]
each_place = pytest.mark.parametrize(("algorithm", "in_game"), PLACES)
each_class = pytest.mark.parametrize("base", SIZES)


def classes_in_turn(first, places=PLACES):
    """Every place, with one class each. Tests that start at different classes cover all the pairs between them."""
    classes = list(SIZES)
    cases = [(*place, classes[index % len(classes)]) for index, place in enumerate(places, first)]
    return pytest.mark.parametrize(("algorithm", "in_game", "base"), cases)


KEYED = spaces.Dict(seen=spaces.Box(5, 6, (3,)), secret=spaces.Box(-1, 1, (2,)))


def built(algorithm, in_game, policy, observations=None, **options):
    make = crowd((1, -1), observations) if in_game else noise_for(algorithm, observations)
    sizes = next((SIZES[cls] for cls in policy.mro() if cls in SIZES), {})
    return small(algorithm, make, policy, sizes | options)


def episode(model, n_steps=4):
    """Observations of the first agent, `[T, 1, ...]`."""
    space = model.policy.groups[0].observation_space
    steps = [space.sample() for _ in range(n_steps)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([step[key] for step in steps])[:, None] for key in space}
    return np.array(steps)[:, None]


def evaluated(model, *args, **kwargs):
    return model.policy.evaluate_sequence(*args, **kwargs, **{} if model.game.is_solo else {"agent": model.agents[0]})


def predicted(model, observations):
    """The first agent's deterministic actions, step by step."""
    actions, state, agent = [], None, model.agents[0]
    for t in range(4):
        now = {k: x[t, 0] for k, x in observations.items()} if isinstance(observations, dict) else observations[t, 0]
        chosen, state = model.predict_agents({agent: now}, state=state, deterministic=True)
        actions.append(chosen[agent])
    return np.array(actions)


def assert_predicts_the_mode(model, observations):
    mode = evaluated(model, observations).distribution.mode().detach().numpy()[:, 0]
    space = model.policy.groups[0].action_space
    mode = mode.clip(space.low, space.high) if isinstance(space, spaces.Box) else mode
    np.testing.assert_allclose(predicted(model, observations), mode, atol=1e-5)


@each_class
@each_place
def test_the_named_class_is_built_trained_evaluated_and_saved(algorithm, in_game, base):
    model = built(algorithm, in_game, base, KEYED, normalize_observations=True)
    assert [type(policy) for policy in model.policy.groups] == [base] * (1 + in_game)
    before = [each.detach().clone() for each in model.policy.groups[-1].actor_network.layers[-1].parameters()]
    model.learn(48)
    after = model.policy.groups[-1].actor_network.layers[-1].parameters()
    assert not any(map(torch.equal, before, after))
    normalizer = model.policy.normalizer or model.policy.groups[0].normalizer
    assert max(float(part.mean.max()) for part in normalizer.parts) == pytest.approx(5.5, abs=0.3)
    assert_predicts_the_mode(model, observations := episode(model))
    model.save(file := io.BytesIO())
    file.seek(0)
    np.testing.assert_array_equal(predicted(algorithm.load(file), observations), predicted(model, observations))


@each_class
@each_place
def test_evaluating_a_sequence_in_two_parts_is_evaluating_it_once(algorithm, in_game, base):
    model = built(algorithm, in_game, base)
    observations = episode(model)
    actions = evaluated(model, observations).distribution.sample().detach()
    whole = evaluated(model, observations, actions)
    rest = evaluated(model, observations[2:], actions[2:], evaluated(model, observations[:2], actions[:2]).state)
    assert (whole.values is None) == in_game  # A centralised critic needs the other agents.
    for name in "features", "values", "log_prob":
        if getattr(whole, name) is not None:
            torch.testing.assert_close(getattr(rest, name), getattr(whole, name)[2:], atol=1e-5, rtol=1e-4)
    assert whole.features.requires_grad or base is FeedForwardPolicy


@classes_in_turn(0)
def test_an_override_of_unroll_is_obeyed_in_training_and_by_predict(algorithm, in_game, base):
    class Blind(base):
        def unroll(self, obs, state, starts, masks):
            return super().unroll(obs * 0 + 0.5, state, starts, masks)

    model = built(algorithm, in_game, Blind, normalize_observations=False)
    model.policy.groups[0].pi_features_extractor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    seen = []
    predicted(model.learn(32), episode(model))
    assert len(seen) > 20 and all((rows == 0.5).all() for rows in seen)


class Doubling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layer = nn.Linear(3, 6)

    def forward(self, observations):
        return 2 * self.layer(observations)


class NeverFirst:
    """Goes before any head. It rules out the first choice, or pushes continuous actions to their upper limit."""

    def forward(self, outputs, *others):
        shift = torch.zeros(self.n_outputs)
        shift[: self.actions.size] = 50 if self.actions.layout is None else -50
        return super().forward(outputs + shift, *others)


@classes_in_turn(1)
def test_a_head_and_an_encoder_that_are_written_once_reach_every_algorithm(algorithm, in_game, base):
    class Own(base):
        def make_head(self):
            head = type("OwnHead", (NeverFirst, type(super().make_head())), {})
            return head(self.action_space, self.spec.options)

    model = built(algorithm, in_game, Own, features_extractor_class=Doubling)
    layers = [each.layer for each in model.policy.groups[0].modules() if isinstance(each, Doubling)]
    layers = [layer for layer in layers if layer.weight.requires_grad]
    before = [layer.weight.detach().clone() for layer in layers]
    actions = predicted(model.learn(48), episode(model))
    assert (actions == 3).all() if algorithm in (StatefulSAC, StatefulTD3) else actions.all()
    assert len(layers) > (algorithm is not StatefulDQN and (in_game or hasattr(model, "replay_buffer")))
    assert not torch.equal(before[-1], layers[-1].weight)


@classes_in_turn(2)
def test_extra_loss_trains_a_layer_of_each_group(algorithm, in_game, base):
    def extra_loss(batch, output):
        assert batch.observations.shape == (*batch.weights.shape, 3) and output.values.shape == batch.weights.shape
        assert batch.actions.shape[:2] == output.features.shape[:2] == batch.episode_starts.shape
        return ((batch.policy.offset - 1).square() * batch.weights).sum()

    model = built(algorithm, in_game, base)
    model.extra_loss = extra_loss
    for policy in model.policy.groups:
        policy.offset = nn.Parameter(torch.zeros(()))
    assert all(policy.offset > 0 for policy in model.learn(32).policy.groups)


@classes_in_turn(0, [place for place in PLACES if place[0] is not StatefulDQN])
def test_only_critics_see_critic_only_keys(algorithm, in_game, base):
    model = built(algorithm, in_game, base, KEYED, critic_only_keys=["secret"]).learn(32)
    observations = episode(model)
    first, second = (evaluated(model, observations | {"secret": sign * observations["secret"]}) for sign in (1, -1))
    assert first.features.equal(second.features)
    assert in_game or not first.values.equal(second.values)
    np.testing.assert_array_equal(predicted(model, {"seen": observations["seen"]}), predicted(model, observations))


OPTIONS = [
    {"shared_lstm": True, "enable_critic_lstm": False},
    {"enable_critic_lstm": False, "skip_connection": True, "ortho_init": True},
    {"share_features_extractor": True, "features_extractor_class": Doubling},
    {"net_arch": {"pi": [], "vf": []}, "activation_fn": nn.PReLU, "optimizer_class": "rmsprop"},
    {"net_arch": {"qf": [3]}, "normalize_images": False, "core": "mlp"},
    {"n_critics": 3},
    {"log_std_init": -1},
    {"normalize_values": True},
]
ON_POLICY = StatefulPPO, MAPPO
REFUSED = {
    "shared_lstm": lambda algorithm, in_game: algorithm is StatefulDQN or (algorithm is MAPPO and in_game),
    "share_features_extractor": lambda algorithm, _: algorithm is StatefulDQN,
    "n_critics": lambda algorithm, _: algorithm in (*ON_POLICY, StatefulDQN),
    "log_std_init": lambda algorithm, _: algorithm not in (*ON_POLICY, StatefulSAC),
    "normalize_values": lambda algorithm, _: algorithm not in ON_POLICY,
    "net_arch": lambda algorithm, _: algorithm is StatefulDQN,
}


@pytest.mark.filterwarnings("ignore:share_features_extractor has no effect")
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
@pytest.mark.parametrize(("algorithm", "in_game"), [*PLACES[:1], *PLACES[3:6], (MAPPO, True), (MADDPG, True)])
def test_an_option_works_or_is_refused_by_name(algorithm, in_game, options):
    name = next(iter(options))
    if name in REFUSED and REFUSED[name](algorithm, in_game):
        with pytest.raises(ValueError, match=name):
            built(algorithm, in_game, RecurrentPolicy, **options)
    else:
        model = built(algorithm, in_game, RecurrentPolicy, **options).learn(32)
        assert_predicts_the_mode(model, episode(model))


@each_place
def test_the_popsan_policy_is_its_network_under_our_algorithms_too(algorithm, in_game):
    model = built(algorithm, in_game, PopSANPolicy).learn(16)
    actor = model.policy.groups[0].actor_core
    assert (actor.ticks, actor.carry_state) == (5, False) and model._n_updates
