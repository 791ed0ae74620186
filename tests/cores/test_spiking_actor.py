import pytest
import torch

from sb3_stateful.cores import SpikingCore, check_core
from sb3_stateful.cores.decoders import DECODERS
from sb3_stateful.cores.encoders import ENCODERS
from sb3_stateful.cores.spiking_actor import SpikingActor
from tests.devices import OneDevice


def make_actor(encoder="population", decoder="population", carry_state=True):
    encoder = ENCODERS[encoder](4, 2 if encoder == "events" else 3)
    core = SpikingCore(encoder.output_size, [12, 8], recurrent=True, learn_beta=True)
    return SpikingActor(encoder, core, DECODERS[decoder](8, 2), carry_state)


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("carry_state", [True, False])
class TestEveryActor:
    def test_keeps_the_invariants(self, encoder, decoder, carry_state):
        check_core(make_actor(encoder, decoder, carry_state))

    def test_follows_the_inputs_device(self, encoder, decoder, carry_state):
        actor = make_actor(encoder, decoder, carry_state).to("meta")
        with OneDevice():
            output = actor.unroll(torch.empty(1, 2, 4, device="meta"), actor.initial_state(2), torch.ones(1, 2)).output
            output.sum().backward()
        assert output.is_meta and all(parameter.grad.is_meta for parameter in actor.parameters())


@pytest.mark.parametrize("carry_state", [True, False])
def test_only_carried_membranes_remember_the_last_step(carry_state):
    actor, x = make_actor(carry_state=carry_state), torch.randn(2, 8, 4, requires_grad=True)
    actor.unroll(x, actor.initial_state(8), torch.zeros(2, 8)).output[1].sum().backward()
    assert x.grad[1].any() and x.grad[0].any() == carry_state


@pytest.mark.parametrize("carry_state", [True, False])
def test_stats_hold_each_layers_spikes_by_step_env_and_tick(carry_state):
    actor, x = make_actor(carry_state=carry_state), torch.randn(5, 2, 4)
    stats = actor.unroll(x, actor.initial_state(2), torch.zeros(5, 2)).stats
    widths = {"encoder": 40, "layer_0": 12, "layer_1": 8, "decoder": 20}
    assert [(k, v.shape) for k, v in stats.items()] == [(f"spikes/{k}", (5, 2, 3, n)) for k, n in widths.items()]
    assert torch.equal(stats["spikes/encoder"], actor.encoder(x).transpose(1, 2))
