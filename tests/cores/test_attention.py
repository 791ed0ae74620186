import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_stateful import StatefulPPO, evaluate_policy
from sb3_stateful.cores import AttentionCore, Core, check_core
from sb3_stateful.diagnostics import gradient_reach, speed_report, spike_report
from tests.algorithms import tiny
from tests.cores.test_spiking import unroll
from tests.envs import Noise, Recall
from tests.training import assert_close, in_torch, weights


def with_biases(*args, **kwargs):
    core = AttentionCore(*args, **kwargs)
    for layer in core.layers:
        nn.init.normal_(layer.lag_bias, std=0.1)
    return core


@pytest.mark.parametrize(("n_layers", "n_heads", "window"), [(1, 1, 2), (2, 3, 4), (3, 2, 30)])
@pytest.mark.parametrize("clock", [False, True])
def test_it_holds_the_invariants(n_layers, n_heads, window, clock):
    check_core(with_biases(7, 6, n_layers, n_heads, window, clock))


@pytest.mark.parametrize("clock", [False, True])
def test_a_layer_is_torchs_transformer_layer_under_a_banded_mask(clock):
    core, x = with_biases(3, 8, n_heads=2, window=4, clock=clock), torch.randn(10, 1, 3)
    (ours,), theirs = core.layers, nn.TransformerEncoderLayer(8, 2, 8, dropout=0, norm_first=True)
    theirs.norm1, theirs.norm2, theirs.linear1, theirs.linear2 = ours.norm, ours.mlp[0], ours.mlp[1], ours.mlp[3]
    theirs.self_attn.out_proj = ours.merge
    theirs.self_attn.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight]).detach()
    theirs.self_attn.in_proj_bias.data[:8] = ours.query.bias.detach()
    mask = torch.full((2, 10, 10), -torch.inf)
    ticks = x[:, 0] @ ours.clock.weight.T + nn.init.normal_(ours.clock.bias) if clock else torch.zeros(10, 2)
    for query in range(10):
        for lag in range(min(4, query + 1)):
            mask[:, query, query - lag] = 10 * ours.lag_bias[:, lag] - ticks[query - lag + 1 : query + 1].sum(0).abs()
    assert_close(unroll(core, x).output, theirs(ours.embedding(x), mask))


def test_an_earlier_episode_does_not_even_round_the_clock():
    core, x, starts = AttentionCore(3, 8, window=6, clock=True), torch.randn(8, 1, 3), torch.arange(8)[:, None] == 3
    loud = torch.cat([1e7 * x[:3], x[3:]])
    assert torch.equal(*(core.unroll(each, core.initial_state(1), starts).output[3:] for each in (x, loud)))


@pytest.mark.slow
@pytest.mark.parametrize("clock", [False, True])
def test_only_with_a_clock_does_it_soon_learn_to_say_a_sequence_backwards(clock):
    core, head = AttentionCore(5, 16, window=24, clock=clock), nn.Linear(16, 4)
    optimizer = torch.optim.Adam([*core.parameters(), *head.parameters()], 5e-3)
    for _ in range(300):
        cards = torch.randint(4, (12, 8))
        shown = nn.functional.one_hot(torch.cat([cards, torch.full_like(cards, 4)]), 5).float()
        logits = head(unroll(core, shown).output[12:])
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.transpose(1, 2), cards.flip(0)).backward()
        optimizer.step()
    accuracy = (logits.argmax(2) == cards.flip(0)).float().mean()
    assert accuracy > 0.9 if clock else accuracy < 0.7


@pytest.mark.parametrize("n_layers", [1, 2])
def test_each_layer_reaches_one_window_further_back(n_layers):
    x = torch.randn(12, 1, 3, requires_grad=True)
    unroll(AttentionCore(3, 8, n_layers, window=4), x).output[-1].square().sum().backward()
    assert x.grad.any(2).flatten().tolist() == [t >= 11 - 3 * n_layers for t in range(12)]


def test_a_sequence_of_several_blocks_equals_the_loop():
    core, x, starts = with_biases(3, 4, 2, 2, 5), torch.randn(300, 2, 3), torch.rand(300, 2) < 0.05
    fused, loop = (run(core, x, core.initial_state(2), starts) for run in (AttentionCore.unroll, Core.unroll))
    torch.testing.assert_close(fused[:2], loop[:2], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("n_layers", [1, 2])
@pytest.mark.slow
def test_a_window_longer_than_the_rollout_replays_and_compiled_training_equals_torchs(n_layers):
    options = {"core_kwargs": {"hidden_size": 8, "window": 12, "n_layers": n_layers, "clock": True}}
    compiled, plain = (tiny(StatefulPPO, core="attention", policy_kwargs=options, bptt_steps=4) for _ in range(2))
    in_torch(plain)
    for model in (compiled, plain):
        model.set_random_seed(0)
        assert model.learn(64).logger.name_to_value["train/replay_error"] < 1e-5
    assert speed_report(compiled).compiled["update"] and not speed_report(plain).compiled["update"]
    assert_close(weights(compiled), weights(plain))


def test_gradient_reach_ends_with_the_window():
    model = tiny(StatefulPPO, lambda: Noise(length=20), "attention").learn(16)
    reach = gradient_reach(model)
    assert reach[:5].all() and not reach[5:].any()


@pytest.mark.slow
def test_it_learns_to_recall_a_cue_from_before_the_chunk():
    options = {"core": "attention", "core_kwargs": {"hidden_size": 16, "window": 8}, "enable_critic_lstm": False}
    settings = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-3, "bptt_steps": 1, "seed": 0}
    settings["ent_coef"] = 0.1  # Without it, a run now and then settles on three of the four cues.
    env = make_vec_env(Recall, 16, 0)
    model = StatefulPPO("RecurrentPolicy", env, policy_kwargs=options, refresh_states=False, **settings)
    assert evaluate_policy(model.learn(8000), env, 200)[0] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 10}, "multiple of n_heads"),
        ({"window": 1}, "window must be greater than or equal to 2, but got 1"),
        ({"n_heads": 0}, "n_heads"),
        ({"clock": "sometimes"}, "clock"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        AttentionCore(3, **options)


def test_it_is_refused_as_a_baseline_for_energy():
    with pytest.raises(ValueError, match="cannot be counted fairly"):
        spike_report(tiny(StatefulPPO, core="spiking"), Noise(), 1, baseline=tiny(StatefulPPO, core="attention"))
