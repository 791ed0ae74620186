import nir
import numpy as np
import pytest
import snntorch as snn
import torch
from gymnasium import spaces
from snntorch.import_nir import import_from_nir
from stable_baselines3 import TD3
from torch import nn

from sb3_stateful import PopSANTD3Policy, StatefulPPO
from sb3_stateful.cores import SnnTorchCore, SpikingCore
from sb3_stateful.export import export_nir
from tests.envs import Noise
from tests.test_docs import ROOT, blocks

EXPORTABLE = {"hidden_size": [16, 12], "recurrent": False, "reset_mechanism": "zero"}


def spiking(core_kwargs=None, **options):
    options["core_kwargs"] = EXPORTABLE | (core_kwargs or {})
    return StatefulPPO("SpikingPolicy", Noise(), policy_kwargs=options, n_steps=8, batch_size=8, seed=0)


def assert_snntorch_gives_the_same_spikes(model, last_layer, n_steps, path):
    export_nir(model, path)
    actor, x = model.policy.actor_core.cpu(), torch.randn(n_steps, 4, 3)
    stats = actor.unroll(x, actor.initial_state(4), torch.zeros(n_steps, 4)).stats
    encoded, expected = (stats[f"spikes/{name}"].transpose(1, 2).flatten(0, 1) for name in ("encoder", last_layer))
    network = import_from_nir(nir.read(path))
    actual = torch.stack([network(tick)[0] for tick in encoded])
    assert 0.02 < expected.mean() < 0.9
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "neuron",
    [{}, {"reset_delay": False}, {"alpha": (0.2, 0.6), "reset_delay": False, "threshold": 0.7, "learn_alpha": True}],
    ids=["leaky", "leaky_immediate_reset", "synaptic"],
)
def test_snntorch_imports_trained_layers_with_the_same_spikes(neuron, tmp_path):
    assert_snntorch_gives_the_same_spikes(spiking(neuron).learn(8), "decoder", 50, tmp_path / "actor.nir")


def test_the_graph_ends_before_a_membrane_decoder(tmp_path):
    assert_snntorch_gives_the_same_spikes(spiking(decoder="membrane", ticks=2), "layer_1", 25, tmp_path / "actor.nir")


def with_snntorch(last_neuron):
    def net(input_size):
        first = snn.Leaky(0.8, threshold=0.2, reset_mechanism="zero")
        return nn.Sequential(nn.Linear(input_size, 16), first, nn.Linear(16, 12, bias=False), last_neuron)

    options = {"core": SnnTorchCore, "core_kwargs": {"net": net}, "decoder": "membrane"}
    return StatefulPPO("SpikingPolicy", Noise(), policy_kwargs=options, seed=0)


def test_a_plain_snntorch_stack_exports_too(tmp_path):
    model = with_snntorch(snn.Synaptic(0.5, 0.7, threshold=0.2, reset_mechanism="zero", reset_delay=False))
    assert_snntorch_gives_the_same_spikes(model, "layer_1", 50, tmp_path / "actor.nir")
    with pytest.raises(ValueError, match=r"net\.3: reset_mechanism='subtract'"):
        export_nir(with_snntorch(snn.Leaky(0.8)), tmp_path / "actor")
    with pytest.raises(ValueError, match="state_quant"):
        export_nir(with_snntorch(snn.Leaky(0.8, state_quant=torch.round)), tmp_path / "actor")


def test_popsan_exports_as_it_is_and_says_that_it_starts_each_step_at_rest(tmp_path):
    model = TD3(PopSANTD3Policy, Noise(action_space=spaces.Box(-1, 1, (2,))), buffer_size=8, seed=0)
    assert_snntorch_gives_the_same_spikes(model, "decoder", 1, tmp_path / "actor.nir")
    assert nir.read(tmp_path / "actor.nir").metadata == {"dt": 1e-4, "ticks": 5, "carry_state": False}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"core_kwargs": {"recurrent": True}}, "core_kwargs: recurrent=True"),
        ({"core_kwargs": {"reset_mechanism": "subtract"}}, "reset_mechanism='subtract'"),
        ({"core_kwargs": {"reset_mechanism": "none"}}, "reset_mechanism='none'"),
        ({"core_kwargs": {"alpha": 0.5}}, "reset_delay=True"),
        ({"core_kwargs": {"learn_threshold": True}}, "learn_threshold=True"),
        ({"core_kwargs": {"beta": 1, "learn_beta": False}}, "beta=1"),
        ({"decoder_kwargs": {"reset_mechanism": "subtract"}}, "decoder_kwargs: reset_mechanism"),
    ],
)
def test_what_nir_would_change_is_refused_by_name(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_nir(spiking(**options).learn(8), tmp_path / "actor")
    assert not list(tmp_path.iterdir())


def test_a_core_that_does_not_spike_is_refused(tmp_path):
    with pytest.raises(ValueError, match="LSTMCore"):
        export_nir(StatefulPPO("MlpLstmPolicy", Noise()), tmp_path / "actor")


def test_a_subclass_with_equations_of_its_own_is_refused(tmp_path):
    class Amplified(SpikingCore):
        def step(self, x, state):
            return super().step(2 * x, state)

    with pytest.raises(RuntimeError, match="Amplified"):
        export_nir(spiking(core=Amplified), tmp_path / "actor")


def test_the_manuals_recipe_for_the_layers_alone_gives_the_policys_logits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = blocks(ROOT / "docs/export.md", "python")[-1].replace("20_000", "128")
    names = {"obs": np.float32([0.05, -0.4, 0.1, 0.6]), "StatefulPPO": StatefulPPO, "export_nir": export_nir}
    exec(recipe, names := names | {"nir": nir, "torch": torch, "import_from_nir": import_from_nir})
    expected = names["policy"].evaluate_sequence(names["obs"][None, None]).features[0]
    assert names["policy"].normalizer is not None and torch.allclose(names["logits"], expected)
