"""The graph from observation to action values, played by simulators that share no code with the package."""

import io

import nir
import numpy as np
import pytest
import snntorch as snn
import torch
from gymnasium import spaces
from snntorch.import_nir import import_from_nir
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.nn.utils import prune

from examples.to_a_chip import Simulator
from sb3_stateful import MADDPG, PopSANPolicy, StatefulPPO
from sb3_stateful.export import export_nir
from tests.algorithms import OFF_POLICY, ON_POLICY
from tests.envs import Noise
from tests.policies.test_convolutional import sequential

NEURONS = {"hidden_size": [16, 12], "reset_mechanism": "zero", "reset_delay": False}
OFF_CENTRE = spaces.Box(np.float32([-1, 40, 0]), np.float32([3, 50, 0.1]))


def trained(neurons=None, space=OFF_CENTRE, algorithm=StatefulPPO, wrap=lambda env: env, **options):
    options = {"encoder": "direct", "decoder": "membrane", "core_kwargs": NEURONS | (neurons or {})} | options
    env, settings = wrap(make_vec_env(lambda: Noise(space), 2)), ON_POLICY if algorithm is StatefulPPO else OFF_POLICY
    return algorithm("SpikingPolicy", env, policy_kwargs=options, seed=0, device="cpu", **settings).learn(32)


def graph_of(model, **options):
    export_nir(model, file := io.BytesIO(), whole=True, **options)
    return nir.read(file)


def logits(model, observations):
    output = model.policy.evaluate_sequence(
        torch.utils._pytree.tree_map(lambda *x: np.array(x)[:, None], *observations)
    )
    return output.features[:, 0].detach().numpy()


def samples(space, n=40):
    space.seed(1)
    return [space.sample() for _ in range(n)]


@pytest.mark.parametrize(
    ("neurons", "options"),
    [
        ({"weight_bits": 8}, {}),
        ({"learn_threshold": True}, {"ticks": 3}),
        ({"recurrent": False, "reset_delay": True}, {"ticks": 4, "carry_state": False}),
        ({"weight_bits": 4}, {"decoder": "population"}),
    ],
)
@pytest.mark.parametrize("space", [OFF_CENTRE, spaces.Dict(x=OFF_CENTRE, card=spaces.Discrete(4))], ids=["box", "dict"])
def test_nirs_equations_give_the_policys_logits(space, neurons, options):
    model, observations = trained(neurons, space, normalize_observations=True, **options), samples(space)
    simulator, expected = Simulator(graph_of(model)), logits(model, observations)
    np.testing.assert_allclose([simulator.act(spaces.flatten(space, x)) for x in observations], expected, atol=1e-4)
    assert expected.std(0).min() > 0.01


def test_every_matrix_of_synapses_holds_8_bit_integers_times_one_step():
    nodes = graph_of(trained({"weight_bits": 8})).nodes.values()
    steps = [node.weight * (127 / np.abs(node.weight).max()) for node in nodes if hasattr(node, "weight")]
    assert len(steps) == 5 and all(np.allclose(each, each.round(), atol=1e-3) for each in steps)


@pytest.mark.parametrize("algorithm", [StatefulPPO, MADDPG])
def test_vec_normalizes_statistics_go_inside_with_a_warning_of_its_clipping(algorithm):
    model, observations = trained(algorithm=algorithm, wrap=VecNormalize), samples(OFF_CENTRE)
    with pytest.warns(UserWarning, match="NIR cannot clip"):
        raw = Simulator(graph_of(model))
    bare, state = Simulator(graph_of(model, vec_normalize=False)), None
    for x in observations:
        action, state = model.predict(seen := model.get_vec_normalize_env().normalize_obs(x), state, deterministic=True)
        np.testing.assert_allclose(values := raw.act(x), bare.act(seen), atol=1e-4)
        assert values.argmax() == action


def test_snntorch_runs_a_whole_feed_forward_actor():
    model, observations = (
        trained({"recurrent": False}, decoder="population", normalize_observations=True),
        samples(OFF_CENTRE),
    )
    network = import_from_nir(graph_of(model))
    actual = [network(torch.tensor(x)[None])[0][0].detach() for x in observations]
    np.testing.assert_allclose(actual, logits(model, observations), atol=1e-4)


def with_net(net, space=OFF_CENTRE, **options):
    return trained(space=space, core="snntorch", core_kwargs={"net": net}, **options)


def test_snntorch_runs_a_convolutional_actor():
    frames, zero = spaces.Box(0, 1, (3, 8, 8)), {"reset_mechanism": "zero"}
    net = sequential(pool=nn.AvgPool2d, **zero)
    model = with_net(net, frames, decoder="population", decoder_kwargs=zero)
    graph, observations = graph_of(model), samples(frames)
    kinds = ["conv2d", "avgpool2d", "lif", "flatten", "affine", "lif_1", "affine_1", "lif_2", "affine_2", "output"]
    assert Simulator(graph).order[1:] == kinds
    network = import_from_nir(graph)  # It flattens as NIR does, so it takes no batch axis.
    actual = [network(torch.tensor(x))[0].detach() for x in observations]
    np.testing.assert_allclose(actual, logits(model, observations), atol=1e-4)


def test_an_images_scale_is_a_node():
    model = with_net(sequential(pool=nn.AvgPool2d, reset_mechanism="zero"), spaces.Box(0, 255, (8, 8, 3), np.uint8))
    np.testing.assert_allclose(graph_of(model).nodes["scale"].scale, np.full((3, 8, 8), 1 / 255), rtol=1e-5)


def test_snntorchs_recurrent_neurons_become_a_cycle():
    neurons = snn.RLeaky(0.7, linear_features=8, threshold=0.3, reset_mechanism="zero", reset_delay=False)
    model = with_net(nn.Sequential(nn.Linear(3, 8), neurons), normalize_observations=True)
    simulator, observations = Simulator(graph_of(model)), samples(OFF_CENTRE)
    np.testing.assert_allclose([simulator.act(x) for x in observations], logits(model, observations), atol=1e-4)


@pytest.mark.parametrize("whole", [False, True])
def test_a_custom_surrogate_is_no_obstacle(whole):
    surrogate = snn.surrogate.custom_surrogate(lambda excess, gradient, spikes: gradient / (1 + excess.abs()))
    net = nn.Sequential(nn.Linear(3, 8), snn.Leaky(0.7, spike_grad=surrogate, reset_mechanism="zero"))
    export_nir(with_net(net), file := io.BytesIO(), whole=whole)
    np.testing.assert_allclose(nir.read(file).nodes["lif"].r, np.full(8, 1 / 0.3), rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: StatefulPPO("SpikingPolicy", Noise()),
            r"(?s)encoder='direct'.*core_kwargs: .*='zero'.*reset_delay=False",
        ),
        (lambda: trained({"adaptation": "threshold"}), "adaptation=None"),
        (lambda: trained(decoder="population", ticks=2), "decoder='membrane'"),
        (lambda: PPO(PopSANPolicy, Noise()), r"(?s)encoder='direct'.*decoder='membrane'"),
        (lambda: with_net(sequential(reset_mechanism="zero"), spaces.Box(0, 1, (3, 8, 8))), r"net\.1: Max.*AvgPool2d"),
        (
            lambda: trained(space=spaces.Box(0, 255, (1, 36, 36), np.uint8), features_extractor_class=NatureCNN),
            "features_extractor_class",
        ),
        (lambda: StatefulPPO("MlpLstmPolicy", Noise()), "LSTMCore"),
    ],
)
def test_what_nir_cannot_express_is_refused_with_the_setting_to_use(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_nir(make(), tmp_path / "actor", whole=True)
    assert not list(tmp_path.iterdir())


def test_a_pruned_layer_is_written_with_its_latest_weights():
    layer = (model := trained()).policy.actor_core.core.layers[0].recurrent
    prune.l1_unstructured(layer, "weight", 0.5)
    written = graph_of(model.learn(16)).nodes["lif_recurrent"].weight
    np.testing.assert_array_equal(written, (layer.weight_orig * layer.weight_mask).detach())
