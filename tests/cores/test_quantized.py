import pytest
import torch

from sb3_stateful import StatefulPPO
from sb3_stateful.cores import SpikingCore, check_core
from sb3_stateful.cores.quantized import QuantizedLinear, quantized
from sb3_stateful.export import export_onnx
from tests.algorithms import tiny
from tests.cores.test_spiking import unroll


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_rounding_is_torchs_symmetric_quantisation_with_a_gradient_straight_through(bits):
    weight, top = torch.randn(30, 20, requires_grad=True), 2 ** (bits - 1) - 1
    step = weight.abs().max().item() / top
    rounded = quantized(weight, bits)
    torch.testing.assert_close(rounded, torch.fake_quantize_per_tensor_affine(weight, step, 0, -top, top))
    assert torch.autograd.grad(rounded.sum(), weight)[0].eq(1).all() and len(rounded.unique()) <= 2 * top + 1


def test_a_core_acts_as_a_plain_one_that_holds_the_rounded_weights():
    core, plain = SpikingCore(5, [16, 8], recurrent=True, weight_bits=3), SpikingCore(5, [16, 8], recurrent=True)
    check_core(core)
    x, weights = torch.randn(20, 4, 5), core.state_dict()
    plain.load_state_dict(weights)
    assert not torch.equal(unroll(core, x).output, unroll(plain, x).output)
    plain.load_state_dict({key: quantized(each, 3) if each.ndim == 2 else each for key, each in weights.items()})
    assert torch.equal(unroll(core, x).output, unroll(plain, x).output)


@pytest.mark.parametrize("decoder", ["membrane", "population"])
def test_the_decoder_is_quantised_too_and_the_update_replays_compiled(decoder):
    model = tiny(StatefulPPO, core="spiking", policy_kwargs={"core_kwargs": {"weight_bits": "4"}, "decoder": decoder})
    layers = [part for part in model.learn(64).policy.actor_core.modules() if isinstance(part, torch.nn.Linear)]
    assert [(type(layer), layer.weight_bits) for layer in layers] == [(QuantizedLinear, 4)] * 3
    assert model.logger.name_to_value["train/replay_error"] < 1e-5 and model.policy.planner.obstacles["update"] is None


@pytest.mark.parametrize("bits", [1, 17, 7.5, "eight"])
def test_a_bad_number_of_bits_is_named(bits):
    with pytest.raises(ValueError, match="weight_bits must be"):
        SpikingCore(3, weight_bits=bits)


@pytest.mark.slow
def test_a_quantised_population_readout_exports_to_onnx(tmp_path):
    export_onnx(
        tiny(StatefulPPO, core="adaptive", policy_kwargs={"ticks": 1}), tmp_path / "actor"
    )  # It is checked against predict.
    assert (tmp_path / "actor.onnx").exists()


def test_the_number_of_bits_cannot_be_set_later():
    with pytest.raises(AttributeError, match="weight_bits"):
        SpikingCore(3).weight_bits = 8
