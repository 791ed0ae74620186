import copy
import gc
import weakref

import numpy as np
import pytest
import snntorch as snn
import snntorch.utils
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3
from torch import nn

from sb3_stateful import (
    PopSANPolicy,
    PopSANSACPolicy,
    PopSANTD3Policy,
    SpikingDQNPolicy,
    SpikingPolicy,
    StatefulPPO,
    kernels,
)
from sb3_stateful.cores import Core, SnnTorchCore, check_core
from tests.envs import Noise


def stack(input_size=4, init_hidden=True):
    """Two layers of unequal width, the second in a nested container."""
    first = [nn.Linear(input_size, 8), snn.Leaky(0.9, 0.3, init_hidden=init_hidden, learn_beta=True)]
    second = snn.RSynaptic(0.5, 0.8, linear_features=5, threshold=0.2, init_hidden=init_hidden, output=True)
    return nn.Sequential(*first, nn.Sequential(nn.Linear(8, 5), second))


class Custom(nn.Module):
    """The layers of `stack`, for subclasses that each pass the state in another way."""

    def __init__(self, input_size=4, init_hidden=False):
        super().__init__()
        self.fc1, self.lif1, (fc2, lif2) = stack(input_size, init_hidden)
        self.block = nn.ModuleDict({"fc": fc2, "lif": lif2})


class Hidden(Custom):
    def __init__(self, input_size=4):
        super().__init__(input_size, init_hidden=True)

    def forward(self, x):
        return self.block.lif(self.block.fc(self.lif1(self.fc1(x))))


class Implicit(Custom):
    def forward(self, x):
        return self.block.lif(self.block.fc(self.lif1(self.fc1(x))[0]))[0]


class InAttributes(Custom):
    def __init__(self):
        super().__init__()
        self.mem, self.spk, self.syn, self.mem2 = self.lif1.init_leaky(), None, None, None

    def forward(self, x):
        spikes, self.mem = self.lif1(self.fc1(x), self.mem)
        self.spk, self.syn, self.mem2 = self.block.lif(self.block.fc(spikes), self.spk, self.syn, self.mem2)
        return self.spk


class InArguments(Custom):
    def forward(self, x, mem, second):
        spikes, mem = self.lif1(self.fc1(x), mem)
        second = self.block.lif(self.block.fc(spikes), *second or ())
        return second[0], mem, second


class InOptionalArguments(InArguments):
    def forward(self, x, mem=None, second=None):
        if mem is None:
            mem, second = self.lif1.reset_mem(), self.block.lif.reset_mem()
        return super().forward(x, mem, second)


class Wrapped(nn.Module):
    """A Leaky layer with the given `forward`."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.fc, self.lif, self.run = nn.Linear(4, 4), snn.Leaky(0.9, 0.3, init_hidden=True), forward
        vars(self).update(attributes)

    def forward(self, x):
        return self.run(self, x)


STYLES = {
    "sequential": stack,
    "sequential without init_hidden": lambda: stack(init_hidden=False),
    "init_hidden": Hidden,
    "implicit state": Implicit,
    "state in attributes": InAttributes,
    "state in arguments": InArguments,
    "state in optional arguments": InOptionalArguments,
}


def unroll(core, x, starts=None):
    starts = torch.zeros(x.shape[:2], dtype=torch.bool) if starts is None else starts
    return core.unroll(x, core.initial_state(x.shape[1]), starts)


def run_natively(net, x):
    return torch.stack([net(x_now)[0] for x_now in x])


def with_seed(make):
    torch.manual_seed(3)
    return make()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
def test_every_style_gives_snntorchs_spikes_and_keeps_the_invariants(style):
    core, native = SnnTorchCore(4, with_seed(STYLES[style])), with_seed(stack)
    x = torch.randn(10, 3, 4)
    output, state, stats = unroll(core, x)

    assert torch.equal(output, run_natively(native, x)) and 0 < output.mean() < 1
    assert sorted(part.shape[1] for part in state) == [5, 5, 5, 8]
    assert {name: layer.shape[2] for name, layer in stats.items()} == {"spikes/layer_0": 8, "spikes/layer_1": 5}
    assert torch.equal(stats["spikes/layer_1"], output) and stats["spikes/layer_0"].requires_grad
    check_core(core)


def test_a_trace_that_the_network_keeps_itself_is_state_too():
    def low_pass(net, x):
        net.trace = 0.5 * net.trace + net.lif(net.fc(x))
        return net.trace

    net, x = Wrapped(low_pass, trace=0), torch.randn(10, 3, 4)
    core = SnnTorchCore(4, net)
    assert torch.equal(unroll(core, x).output, torch.stack([net(x_now) for x_now in x]))
    check_core(core)


def test_a_bare_neuron_and_a_lazy_layer_work():
    assert SnnTorchCore(4, snn.Leaky(0.5)).fused
    core = SnnTorchCore(7, nn.Sequential(nn.LazyLinear(3), snn.Leaky(0.5, 0.2)))
    assert core.fused and core.net[0].weight.shape == (3, 7)
    check_core(core)


@pytest.mark.parametrize("make", [stack, Hidden])
def test_a_deep_copy_backpropagates_through_two_minibatches_after_a_rollout(make):
    core = copy.deepcopy(SnnTorchCore(4, copy.deepcopy(make())))
    with torch.no_grad():
        unroll(core, torch.randn(1, 4, 4))
    x, gradients = torch.randn(5, 8, 4), []
    for _ in range(2):
        gradients.append(torch.autograd.grad(unroll(core, x).output.sum(), list(core.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert all(gradient.any() for gradient in gradients[0])


@pytest.mark.parametrize("make", [stack, Hidden])
def test_a_core_and_the_network_that_it_was_made_from_do_not_affect_each_other(make):
    net, x = with_seed(make), torch.randn(8, 3, 4)
    expected = run_natively(with_seed(make), x)
    head = run_natively(net, x[:4])  # The net now holds voltages and a graph, and is copied like that.
    core = SnnTorchCore(4, net)
    first = unroll(core, x[:4])
    assert torch.equal(torch.cat([head, run_natively(net, x[4:])]), expected)

    snntorch.utils.reset(net)
    nn.init.zeros_(next(net.parameters()))
    second = core.unroll(x[4:], first.state, torch.zeros(4, 3))
    assert torch.equal(torch.cat([first.output, second.output]), expected)


def test_the_users_neurons_keep_their_settings():
    net = stack(init_hidden=False)
    before = dict(vars(net[1]))
    SnnTorchCore(4, lambda input_size: net)
    assert vars(net[1]) == before and any(listed is net[1] for listed in snn.SpikingNeuron.instances)


@pytest.mark.parametrize("make", [stack, Hidden])
def test_nested_neurons_and_last_spikes_are_reset_when_an_episode_starts(make):
    core, x = SnnTorchCore(4, with_seed(make)), torch.randn(10, 2, 4) + 1
    nn.init.constant_(dict(core.named_parameters())[f"net.{'2.0' if core.fused else 'block.fc'}.bias"], 0.5)
    starts = torch.zeros(10, 2, dtype=torch.bool)
    starts[5, 1] = True
    restarted, fresh, carried = unroll(core, x, starts), unroll(core, x[5:]), unroll(core, x)
    assert carried.output[4, 1].any()
    torch.testing.assert_close([part[1] for part in restarted.state], [part[1] for part in fresh.state])
    torch.testing.assert_close([part[0] for part in restarted.state], [part[0] for part in carried.state])


@pytest.mark.slow
def test_dropped_models_are_freed():
    n_listed, neurons = len(snn.SpikingNeuron.instances), []
    for _ in range(100):
        core = SnnTorchCore(4, stack)
        unroll(core, torch.randn(2, 1, 4))
        neurons.append(weakref.ref(core.net[1]))
    del core
    gc.collect()
    assert not any(neuron() for neuron in neurons) and len(snn.SpikingNeuron.instances) == n_listed


@pytest.mark.parametrize("run", [SnnTorchCore.unroll, Core.unroll])
@pytest.mark.parametrize("name", ["atan", "fast_sigmoid", "sigmoid"])
def test_the_gradient_is_finite_far_from_the_threshold(name, run):
    core = SnnTorchCore(4, snn.Leaky(0.5, spike_grad=getattr(snn.surrogate, name)()))
    x = torch.tensor([[[-1e4, -4.0, 1.0, 1e4]]], requires_grad=True)
    run(core, x, core.initial_state(1), torch.ones(1, 1)).output.sum().backward()
    assert x.grad.isfinite().all() and x.grad[0, 0, 2] > 0


def test_a_plain_stack_takes_one_scan_per_layer(monkeypatch):
    scans, scan = [], kernels.spiking
    monkeypatch.setattr(kernels, "spiking", lambda drive, *args: scans.append(drive.shape) or scan(drive, *args))
    core = SnnTorchCore(4, stack)
    unroll(core, torch.randn(9, 2, 4))
    assert scans == [(9, 2, 8), (9, 2, 5)] and "fused, because it is a plain stack" in repr(core)


def hooked():
    net = stack()
    net[1].register_forward_hook(lambda *_: None)
    return net


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("graded_spikes_factor", torch.tensor(2.0)),
        ("state_quant", torch.round),
        ("spike_grad", lambda excess: (excess > 0.5).float()),
        ("inhibition", True),
    ],
)
def test_a_neuron_option_that_is_set_later_keeps_its_meaning(option, value):
    net, x = stack(), torch.randn(10, 3, 4)
    core = SnnTorchCore(4, net)
    before = unroll(core, x).stats["spikes/layer_0"]
    for neuron in (net[1], core.net[1]):
        setattr(neuron, option, value)
    after = unroll(core, x).stats["spikes/layer_0"]
    assert torch.equal(after, torch.stack([net[:2](x_now) for x_now in x])) and not torch.equal(after, before)


def test_a_network_is_fused_again_once_its_hook_is_removed():
    core = SnnTorchCore(4, stack)
    with core.net[1].register_forward_pre_hook(lambda *_: None):
        assert not core.fused and "net.1 has hooks" in core.reason
    assert core.fused


def test_a_neuron_that_is_replaced_later_is_refused():
    core = SnnTorchCore(4, stack)
    core.net[1] = snn.Leaky(0.5, init_hidden=True)
    with pytest.raises(ValueError, match="replaced after the core was built"):
        unroll(core, torch.randn(2, 3, 4))
    check_core(SnnTorchCore(core.input_size, core.net))


def shared_neuron():
    neuron = snn.Leaky(0.5, 0.3)
    return nn.Sequential(neuron, nn.Linear(4, 4), neuron)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Hidden, "net (Hidden) has a forward of its own"),
        (lambda: nn.Sequential(nn.LayerNorm(4), stack()), "net.0 (LayerNorm) is neither"),
        (lambda: nn.Sequential(snn.Lapicque(0.5)), "net.0 (Lapicque) is not a Leaky"),
        (lambda: snn.Leaky(0.5, spike_grad=snn.surrogate.heaviside()), "a surrogate other than"),
        (hooked, "net.1 has hooks"),
        (shared_neuron, "net.0 (Leaky) is used twice"),
    ],
)
def test_the_reason_for_the_reference_loop_names_the_layer(make, reason):
    core = SnnTorchCore(4, make())
    assert not core.fused and reason in core.reason and reason in repr(core)
    check_core(core)


@pytest.mark.parametrize(
    "make",
    [
        lambda: snn.LeakyParallel(4, 4),
        lambda: snn.StateLeaky(0.5, 4),
        lambda: snn.LinearLeaky(0.5, 4, 4),
        lambda: snn.AssociativeLeaky(4, 2, 2, 4),
        lambda: snn.DeltaLeaky(beta=0.5),
        lambda: snn.SLSTM(4, 6),
    ],
)
def test_a_neuron_that_cannot_be_stepped_is_named_with_an_alternative(make):
    neuron = make()
    with pytest.raises(ValueError, match=rf"net\.1 \({type(neuron).__name__}\) cannot be run .* Use .*snn\."):
        SnnTorchCore(4, nn.Sequential(nn.Linear(4, 4), neuron))


def records(net, x):
    net.history.append(net.lif(x))
    return net.history[-1]


def adapts(net, x):
    net.level = 0.9 * net.level + net.lif(x - net.level)
    return net.level


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stack(input_size=3), r"failed on an input of shape \[3, 4\].*a function from that size"),
        (lambda: Wrapped(lambda net, x: torch.stack([net.lif(x) for _ in range(3)])), "no loop over time"),
        (lambda: Wrapped(records, history=[]), r"net changes net\.history"),
        (lambda: Wrapped(adapts, level=torch.ones(4)), r"net\.level is state and is not zero"),
        (lambda: nn.Linear(4, 4), "no snntorch neuron"),
    ],
)
def test_a_network_that_cannot_be_a_core_is_refused_with_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        SnnTorchCore(4, make())


def test_a_forward_that_clears_its_neurons_gets_a_warning():
    with pytest.warns(UserWarning, match="no memory"):
        SnnTorchCore(4, Wrapped(lambda net, x: (net.lif.reset_mem(), net.lif(x))[1]))


def delays(net, x):
    earlier, net.last = net.last, x + 0
    net.lif.reset_mem()
    return net.lif(x) + earlier


def forgets_on_a_spike(net, x):
    net.lif.reset_mem()
    net.trace = (1 - x) * net.trace + x
    return net.lif(net.trace)


@pytest.mark.filterwarnings("error:net has no memory")
@pytest.mark.parametrize(
    "make",
    [
        lambda: snn.Leaky(0.9, threshold=0.2, reset_mechanism="zero"),
        lambda: snn.Leaky(0.9, threshold=1e-4, reset_mechanism="zero"),
        lambda: snn.Leaky(0.9, threshold=-0.5, reset_mechanism="zero"),
        lambda: snn.Leaky(0.9, threshold=0.2, reset_mechanism="zero", reset_delay=False),
        lambda: snn.Lapicque(0.5, threshold=0.2, reset_mechanism="zero"),
        lambda: snn.Leaky(0.9, threshold=8, state_quant=torch.round),
        lambda: Wrapped(delays, last=torch.zeros(4)),
        lambda: Wrapped(forgets_on_a_spike, trace=torch.zeros(4)),
    ],
    ids=["low", "tiny", "negative", "immediate", "Lapicque", "quantised", "delay line", "gated"],
)
def test_a_memory_that_a_reset_or_rounding_can_hide_gets_no_warning(make):
    SnnTorchCore(4, make())


def test_an_rsynaptic_without_a_delay_warns_and_does_what_snntorch_does():
    neuron, x = snn.RSynaptic(0.5, 0.8, linear_features=4, reset_delay=False), torch.randn(8, 3, 4) + 0.5
    with pytest.warns(UserWarning, match="snntorch ignores"):
        core = SnnTorchCore(4, neuron)
    state = torch.zeros(3, 3, 4).unbind()
    expected = [(state := neuron(x_now, *state))[0] for x_now in x]
    assert torch.equal(unroll(core, x).output, torch.stack(expected))


BOX, OFF_POLICY = spaces.Box(-1, 1, (2,)), {"learning_starts": 8, "batch_size": 8, "buffer_size": 32}


@pytest.mark.parametrize("make_net", [lambda: stack(30), lambda: lambda size: Hidden(size)], ids=["module", "function"])
@pytest.mark.parametrize(
    ("algorithm", "policy", "actions", "options"),
    [
        (StatefulPPO, SpikingPolicy, None, {"n_steps": 8, "batch_size": 4, "n_epochs": 2}),
        (PPO, PopSANPolicy, BOX, {"n_steps": 8, "batch_size": 4, "n_epochs": 2}),
        (TD3, PopSANTD3Policy, BOX, OFF_POLICY),
        (SAC, PopSANSACPolicy, BOX, OFF_POLICY),
        (DQN, SpikingDQNPolicy, None, OFF_POLICY),
    ],
)
@pytest.mark.slow
def test_a_policy_trains_copies_saves_and_loads(algorithm, policy, actions, options, make_net, tmp_path):
    policy_kwargs = {"core": SnnTorchCore, "core_kwargs": {"net": make_net()}, "ticks": 2}
    policy_kwargs["encoder_kwargs"] = {"population_size": 10}
    model = algorithm(policy, Noise(action_space=actions), policy_kwargs=policy_kwargs, seed=0, **options)
    before = copy.deepcopy(list(model.policy.actor_core.core.parameters()))
    model.learn(16)
    assert not any(map(torch.equal, before, model.policy.actor_core.core.parameters()))

    model.save(tmp_path / "model.zip")
    model.policy.save(tmp_path / "policy.pt")
    obs = np.random.uniform(-1, 1, (16, 3))
    for other in (
        algorithm.load(tmp_path / "model.zip", custom_objects={"policy_kwargs": model.policy_kwargs}).policy,
        policy.load(tmp_path / "policy.pt", trusted=True),
        copy.deepcopy(model.policy),
    ):
        torch.testing.assert_close(other.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
        assert other.actor_core.core.reason == model.policy.actor_core.core.reason
        np.testing.assert_equal(other.predict(obs, deterministic=True), model.predict(obs, deterministic=True))


@pytest.mark.slow
def test_a_policy_starts_from_the_users_weights_replays_exactly_and_logs_each_layer():
    net = Hidden(3)
    model = StatefulPPO(
        SpikingPolicy,
        Noise(),
        n_steps=16,
        policy_kwargs={"core": SnnTorchCore, "core_kwargs": {"net": net}, "encoder": "direct"},
    )
    torch.testing.assert_close(model.policy.actor_core.core.net.state_dict(), net.state_dict(), check_device=False)
    logged = model.learn(16).logger.name_to_value
    assert logged["train/replay_error"] < 1e-6
    assert 0 < logged["firing_rate/layer_0"] < 1 and 0 < logged["firing_rate/layer_1"] < 1


def test_a_policy_can_be_copied_although_the_users_network_holds_a_graph():
    net = stack(3)
    net(torch.randn(2, 3))
    options = {"core": SnnTorchCore, "core_kwargs": {"net": net}, "encoder": "direct"}
    policy = StatefulPPO(SpikingPolicy, Noise(), policy_kwargs=options).policy
    assert copy.deepcopy(policy).actor_core.core.net is not policy.actor_core.core.net
