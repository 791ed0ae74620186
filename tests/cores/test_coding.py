import numpy as np
import pytest
import torch

from sb3_stateful.cores.decoders import MembraneDecoder, PopulationDecoder
from sb3_stateful.cores.encoders import DirectEncoder, PopulationEncoder, RateEncoder


def test_the_population_encoder_is_popsans_accumulator():
    x = torch.rand(2, 50, 3) * 6 - 3
    intensity = torch.exp(-((x.unsqueeze(-1) - torch.linspace(-3, 3, 10)) ** 2) / (2 * 0.15)).flatten(2)
    charge, expected = torch.zeros_like(intensity), []
    for _ in range(5):
        charge += intensity
        expected.append((charge > 0.999).float())
        charge -= 0.999 * expected[-1]
    assert torch.equal(PopulationEncoder(3, 5, initial_charge=0)(x), torch.stack(expected, 1))


def test_the_gradient_passes_straight_through_the_spikes_to_the_fields():
    encoder, x = PopulationEncoder(1, 4, field_width=0.1), torch.full((1, 1, 1), 0.4)
    encoder(x).sum().backward()
    distance = (0.4 - torch.linspace(-3, 3, 10)) / 0.6
    intensity = torch.exp(-(distance**2) / 2)
    torch.testing.assert_close(encoder.mean.grad[0], 4 * intensity * distance / 0.6)
    torch.testing.assert_close(encoder.log_std.grad[0], 4 * intensity * distance**2)


@pytest.mark.parametrize("encoder_class", [PopulationEncoder, RateEncoder])
def test_another_range_gives_the_same_code_on_its_own_scale(encoder_class):
    default, other = encoder_class(2, 3), encoder_class(2, 3, input_range=([0, -50], np.array([6, 10])))
    other.load_state_dict(default.state_dict() | {"low": other.low, "high": other.high})
    x = torch.rand(1, 40, 2) * 6 - 3
    assert torch.equal(other(x * torch.tensor([1, 10]) + torch.tensor([3, -20])), default(x))


@pytest.mark.parametrize("encoder_class", [PopulationEncoder, RateEncoder])
def test_a_value_beyond_the_range_counts_as_its_end(encoder_class):
    encoder, x = encoder_class(2, 3), torch.tensor([[[-3.0, 3.0]]])
    assert encoder(x).any()
    assert torch.equal(encoder(x * 1e30), encoder(x))


def test_the_rate_encoder_fires_in_proportion_and_repeats_exactly():
    encoder, x = RateEncoder(1, 8, population_size=50, input_range=(0, 1)), torch.linspace(0, 1, 11).view(1, -1, 1)
    torch.testing.assert_close(encoder(x).mean((0, 1, 3)), x.flatten(), atol=0.01, rtol=0)
    assert torch.equal(encoder(x), encoder(x))


def test_the_direct_encoder_repeats_the_input_at_every_tick():
    x = torch.randn(2, 3, 4)
    assert torch.equal(DirectEncoder(4, 3)(x), torch.stack([x, x, x], 1))


def test_the_population_decoder_maps_each_populations_rates():
    decoder = PopulationDecoder(8, 2, population_size=2)
    decoder.weight.data, decoder.bias.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([10.0, 20.0])
    spikes = torch.tensor([[1.0, 0, 0, 1], [1, 1, 0, 0]]).view(1, 2, 1, 4)
    assert decoder(spikes).flatten().tolist() == [10 + 1 + 2 * 0.5, 20 + 4 * 0.5]


def test_the_membrane_decoder_reads_a_leaky_sum():
    decoder, spikes = MembraneDecoder(6, 2, beta=0.5), (torch.rand(3, 1, 6) < 0.5).float()
    voltage = decoder.neurons.unroll(spikes, decoder.neurons.initial_state(1), torch.zeros(3, 1)).output
    expected = torch.tensor([0.25, 0.5, 1]) @ decoder.neurons.linear(spikes[:, 0])
    torch.testing.assert_close(decoder(voltage.unsqueeze(0))[0, 0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_range": (1, -1)}, "low < high"),
        ({"input_range": (-np.inf, np.inf)}, "must be finite.*VecNormalize"),
        ({"input_range": ([0, 0, 0], 1)}, "one number or 2 of them"),
        ({"input_range": "bounds"}, "must be 'space' or"),
        ({"population_size": 1}, "at least 2"),
        ({"field_width": 0}, "field_width must be above 0"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        PopulationEncoder(2, 1, **options)
