"""Files for snntorch, Norse and Sinabs, run in those simulators."""

import io

import nir
import numpy as np
import pytest
import snntorch as snn
from gymnasium import spaces
from torch import nn

from benchmarks.simulators import IMPORTERS, Episode
from sb3_stateful import StatefulPPO, StatefulSAC, StatefulTD3
from sb3_stateful.export import export_nir
from tests.envs import Noise
from tests.export.test_whole_nir import OFF_CENTRE, logits, samples, trained, with_net
from tests.policies.test_convolutional import sequential

FRAMES = spaces.Box(0, 255, (3, 8, 8), np.uint8)


def graph_for(model, target, **options):
    export_nir(model, file := io.BytesIO(), target=target, **options)
    return nir.read(file)


def assert_runs_as_we_do(model, target, space=OFF_CENTRE):
    pytest.importorskip(target)
    episode = Episode(graph_for(model, target), target)
    observations = samples(space)
    expected = logits(model, observations)
    np.testing.assert_allclose([episode.act(x) for x in observations], expected, atol=1e-4)
    assert expected.std(0).min() > 0.005


@pytest.mark.parametrize(
    ("neurons", "options"),
    [
        ({"recurrent": False}, {}),
        ({"weight_bits": 6}, {"ticks": 2}),
        ({"alpha": (0.1, 0.5), "threshold": 0.6, "learn_threshold": True}, {"decoder": "population"}),
    ],
    ids=["feed_forward", "recurrent", "synaptic"],
)
def test_each_simulator_gives_the_policys_logits(neurons, options):
    model = trained(neurons, normalize_observations=True, **options)
    for target in IMPORTERS:
        assert_runs_as_we_do(model, target)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(StatefulPPO, {}), (StatefulSAC, {}), (StatefulTD3, {}), (StatefulSAC, {"decoder": "population"})],
)
def test_the_recommended_actor_exports_as_it_stands(algorithm, options):
    env = Noise(action_space=spaces.Box(-1, 5, (2,)))
    model = algorithm.recommended("SpikingPolicy", env, policy_kwargs=options, seed=0)
    episode = Episode(graph_for(model, "snntorch"), "snntorch")
    state = None
    for x in samples(spaces.Box(-2, 2, (3,)), 20):
        action, state = model.predict(x, state, deterministic=True)
        values = episode.act(x)
        from_file = values.clip(-1, 5) if algorithm is StatefulPPO else -1 + 6 * (np.tanh(values) + 1) / 2
        np.testing.assert_allclose(from_file, action, atol=1e-4)


def strided():
    neurons = snn.Leaky(0.7, threshold=0.2, reset_mechanism="zero")
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), neurons, nn.Flatten())


@pytest.mark.parametrize("target", ["snntorch", "norse"])
def test_a_convolutional_actor_takes_raw_pixels(target):
    assert_runs_as_we_do(with_net(strided(), FRAMES), target, FRAMES)


def test_the_layers_alone_may_be_recurrent_for_a_target():
    graph = graph_for(trained(encoder="population"), "snntorch", whole=False)
    assert (graph.input_type["input"], graph.output_type["output"]) == (96, 12)


@pytest.mark.parametrize(
    ("make", "target", "message"),
    [
        (lambda: with_net(sequential(pool=nn.AvgPool2d, reset_mechanism="zero"), FRAMES), "norse", "Norse.*AvgPool2d"),
        (lambda: with_net(strided(), FRAMES), "Sinabs", "Sinabs.*Conv2d"),
        (
            lambda: trained(space=spaces.Box(1e9, 1e9 + 1, (3,), np.float64), normalize_observations=True),
            "snntorch",
            "float32",
        ),
        (lambda: trained({"reset_mechanism": "subtract"}), "norse", "reset_mechanism='zero'"),
        (trained, "lava", "target must be"),
    ],
)
def test_what_a_simulator_cannot_run_is_refused_by_name(make, target, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_nir(make(), tmp_path / "actor", target=target)
    assert not list(tmp_path.iterdir())


def quantized_snntorch():
    recurrent = snn.RLeaky(0.7, linear_features=8, threshold=0.3, reset_mechanism="zero", reset_delay=False)
    net = nn.Sequential(strided(), nn.Linear(36, 8), recurrent)
    return trained(space=FRAMES, core="snntorch", core_kwargs={"net": net, "weight_bits": 5})


@pytest.mark.parametrize(
    ("make", "target", "n_layers"),
    [
        (lambda: trained({"weight_bits": 5}, decoder="population"), None, 6),
        (lambda: trained({"weight_bits": 5}), "sinabs", 5),
        (quantized_snntorch, "snntorch", 4),
    ],
)
def test_a_layers_scale_gives_back_its_integers(make, target, n_layers):
    nodes = graph_for(make(), target, whole=True).nodes.values()
    layers = [node for node in nodes if node.metadata.get("weight_bits") == 5]
    assert len(layers) == n_layers
    for layer in layers:
        scale = np.float32(layer.metadata["weight_scale"])
        integers = (layer.weight / scale).round()
        assert np.abs(integers).max() == 15
        np.testing.assert_array_equal(integers * scale, layer.weight)


def test_a_quantised_snntorch_network_stays_fused_and_runs_in_snntorch():
    model = quantized_snntorch()
    assert model.policy.actor_core.core.fused and model.logger.name_to_value["train/replay_error"] < 1e-5
    assert_runs_as_we_do(model, "snntorch", FRAMES)
