"""`target_fan_in`, in every algorithm."""

import io

import pytest
import torch
from gymnasium import spaces
from torch import nn

from sb3_stateful import StatefulPPO
from sb3_stateful.training.pruning import Pruning
from tests.algorithms import each_algorithm, noise_for, tiny

WIDE = spaces.Box(-1, 1, (10,))
DIRECT = {"encoder": "direct", "encoder_kwargs": None, "decoder": "membrane"}


def spiking(algorithm=StatefulPPO, **settings):
    return tiny(algorithm, noise_for(algorithm, WIDE), "spiking", DIRECT, **settings)


def fan_ins(model):
    layers = [part for part in model.policy.actor_core.modules() if isinstance(part, nn.Linear)]
    return [layer.weight.count_nonzero().item() / layer.out_features for layer in layers]


@each_algorithm
def test_each_layer_ends_with_its_own_number_of_inputs(algorithm):
    assert fan_ins(spiking(algorithm, target_fan_in=[2.5, None, "3"]).learn(48)) == [2.5, 8, 3]


def test_the_weakest_weights_go_on_a_cubic_schedule():
    policy = spiking().policy
    weight = policy.actor_core.core.layers[0].linear.weight
    by_size = weight.detach().abs().flatten().argsort(descending=True)
    for gone, n_kept in (0.1, 80), (0.3, 16 + 64 // 8), (0.5, 16), (0.0, 16):
        Pruning([policy], [2]).prune(1 - gone)
        assert weight.flatten().nonzero().flatten().tolist() == sorted(by_size[:n_kept].tolist())


def test_a_loaded_model_trains_on_with_the_same_weights_removed():
    (model := spiking(target_fan_in=2).learn(48)).save(file := io.BytesIO())
    loaded = StatefulPPO.load(io.BytesIO(file.getvalue()), model.get_env(), device="cpu").learn(64)
    before, after = (each.policy.actor_core.core.layers[0].linear.weight for each in (model, loaded))
    assert torch.equal(before == 0, after == 0) and not torch.equal(before, after)
    assert loaded.logger.name_to_value["train/replay_error"] < 1e-5


def test_an_mlps_actor_is_pruned_and_its_critic_is_not_and_a_layer_of_zeros_may_grow():
    model = StatefulPPO("MlpPolicy", noise_for(StatefulPPO, WIDE)(), n_steps=16, batch_size=16, target_fan_in=3)
    nn.init.zeros_(model.policy.action_net.weight)
    policy = model.learn(64).policy
    layers = policy.mlp_extractor.policy_net[0], policy.action_net, policy.mlp_extractor.value_net[0]
    assert [layer.weight.count_nonzero() for layer in layers] == [64 * 3, 3 * 3, 64 * 10]


@pytest.mark.parametrize(
    ("fan_in", "message"), [(0.25, "target_fan_in must be"), ([2, 2, 2, 2], "3 Linear layers: 10 to 8, 8 to 8, 8 to 3")]
)
def test_a_bad_fan_in_is_named(fan_in, message):
    with pytest.raises(ValueError, match=message):
        spiking(target_fan_in=fan_in)


@pytest.mark.parametrize(("recurrent", "expected"), [(True, [4, 8, 24, 8, 56]), (False, [4, 24, 56])])
def test_the_recommended_actor_for_box_actions_ends_sparse(recurrent, expected):
    options = {"core_kwargs": {"recurrent": recurrent}}
    env = noise_for(StatefulPPO, WIDE, prefers_box=True)
    model = StatefulPPO.recommended("SpikingPolicy", env, 2, n_steps=8, n_epochs=1, policy_kwargs=options)
    assert fan_ins(model.learn(32)) == expected
