"""A core behaves as a torch module. Each test runs over every core, and most over every module inside it."""

import copy
import pickletools

import cloudpickle
import pytest
import snntorch as snn
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune

from sb3_stateful import StatefulPPO
from sb3_stateful.cores import (
    Core,
    GRUCore,
    LRUCore,
    LSTMCore,
    MatrixCore,
    MinGRUCore,
    MLPCore,
    SnnTorchCore,
    SpikingCore,
    Unrolled,
    check_core,
)
from sb3_stateful.cores.chain import Chain
from sb3_stateful.cores.decoders import MembraneDecoder, PopulationDecoder
from sb3_stateful.cores.encoders import PopulationEncoder
from sb3_stateful.cores.plain import is_plain
from sb3_stateful.cores.spiking_actor import SpikingActor
from tests.cores.test_protocol import Elman, graph_modules
from tests.envs import Noise
from tests.grids import covering, in_turns
from tests.processes import run_script
from tests.training import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm.*deprecated", "ignore:.*[Bb]ackward hook", "ignore:The spiking layer"
)


class OwnUnroll(Elman):
    """A user's core whose `unroll` calls neither `step` nor the inherited loop."""

    def unroll(self, x, state, starts):
        (h,), outputs = state, []
        for x_now, start in zip(x, starts[..., None], strict=True):
            outputs.append(h := self.cell(x_now, torch.where(start, self.start, h)))
        return Unrolled(torch.stack(outputs), (h,), {})


def spiking_core(size):
    learned = {"learn_beta": True, "learn_alpha": True, "learn_threshold": True}
    return SpikingCore(size, 6, 2, recurrent=True, alpha=0.5, **learned)


def snntorch_net(size):
    neuron = snn.RLeaky(torch.full((6,), 0.8), linear_features=6, threshold=0.3, learn_beta=True)
    return nn.Sequential(nn.Linear(size, 6), neuron)


def actor(size, decoder, carry_state):
    return SpikingActor(PopulationEncoder(size, 2, 3), spiking_core(3 * size), decoder(6, 2), carry_state)


FUSED = {
    "lstm": lambda size: LSTMCore(size, 6, 2),
    "gru": lambda size: GRUCore(size, 6, 2),
    "mingru": lambda size: MinGRUCore(size, 6, 2),
    "lru": lambda size: LRUCore(size, 6, 2),
    "spiking": spiking_core,
    "snntorch": lambda size: SnnTorchCore(size, snntorch_net),
}
CORES = FUSED | {
    "matrix": lambda size: MatrixCore(size, 6, 1, 4, 2, changes=True),
    "mlp": lambda size: MLPCore(size, 6, 2),
    "actor": lambda size: actor(size, MembraneDecoder, True),
    "memoryless actor": lambda size: actor(size, PopulationDecoder, False),
    "chain": lambda size: Chain(size, nn.Linear(size, 4), GRUCore(4, 6), nn.Tanh(), 6),
    "own": Elman,
    "own unroll": OwnUnroll,
}
every_core = pytest.mark.parametrize("kind", CORES)
X = 2 * torch.randn(7, 4, 3, generator=torch.Generator().manual_seed(0))
STARTS = torch.eye(7, 4, dtype=torch.bool)


def build(kind):
    torch.manual_seed(0)
    return CORES[kind](3)


def at_rest(core, batch_size=4):
    return tuple(part.detach() for part in core.initial_state(batch_size))


def unroll(core, x=X):
    return core.unroll(x, at_rest(core), STARTS)


def step(core):
    return core.step(X[0], at_rest(core))


def callable_parts(kind):
    """The name of the core itself, and of each module in it but the lists, which torch never calls either."""
    return [name for name, module in build(kind).named_modules() if not isinstance(module, nn.ModuleList)]


def is_fused(core):
    return any(".kernels.cpu." in module for module in graph_modules(unroll(core).output))


def assert_same_results(actual, expected):
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=1e-4, atol=1e-5)


def wrap_forward(module, hook):
    forward = module.forward
    module.forward = lambda *args: hook(module) or forward(*args)


REGISTERS = [
    nn.Module.register_forward_pre_hook,
    nn.Module.register_forward_hook,
    nn.Module.register_full_backward_pre_hook,
    nn.Module.register_full_backward_hook,
    wrap_forward,
]


@pytest.mark.parametrize(("kind", "register", "run"), covering(CORES, REGISTERS, [unroll, step]))
def test_a_hook_on_any_part_runs_and_changes_no_result(kind, register, run):
    expected = run(build(kind))
    for name in callable_parts(kind):
        core, calls = build(kind), []
        register(core.get_submodule(name), lambda *_, calls=calls: calls.append(1))
        actual = run(core)
        (actual[0].sum() + sum(part.sum() for part in actual[1])).backward()
        # The decoder's fixed decay and threshold have no backward pass.
        is_constant = (
            "backward" in register.__name__ and name.startswith("decoder.") and name.endswith(("0.beta", "0.threshold"))
        )
        assert calls or is_constant, name
        assert_same_results(actual, expected)


@every_core
@pytest.mark.parametrize("when", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_global_hook_sees_every_part(kind, when):
    core, seen = build(kind), set()
    expected = unroll(core)
    with getattr(torch_module, f"register_module_{when}_hook")(lambda module, *_: seen.add(module)):
        actual = unroll(core, X.clone().requires_grad_())
        actual.output.sum().backward()
    # A registered full backward hook leaves this flag set, which would forbid the other kind for good.
    torch_module._global_is_full_backward_hook = None
    parts = {core.get_submodule(name) for name in callable_parts(kind)}
    assert seen >= {part for part in parts if "forward" in when or list(part.parameters())}
    assert_same_results(actual, expected)


@every_core
def test_a_cores_own_hooks_run_once_however_it_is_called_and_can_change_input_and_output(kind):
    plain, core = build(kind), build(kind)
    core.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))
    core.register_forward_hook(lambda _, args, result: (3 * result.output, *result[1:]))
    expected = 3 * unroll(plain, -X).output
    assert_close(unroll(core).output, expected)
    assert_close(core(X, at_rest(core), STARTS)[0], expected)
    assert_close(core.unroll(X, state=at_rest(core), starts=STARTS).output, expected)
    assert_close(step(core)[0], expected[0])
    if isinstance(core, SpikingActor):
        unrolled, activity = core.unroll_with_activity(X, at_rest(core), STARTS)
        assert_close(unrolled.output, expected)
        assert torch.equal(activity, unrolled.stats["spikes/layer_1"])
    check_core(core)


class Halve(nn.Module):
    def forward(self, weight):
        return weight / 2


def pruned(module, name):
    """Each of these changes a weight, and returns the parameter behind it and a function for its present value."""
    prune.random_unstructured(module, name, 0.5)
    source = getattr(module, f"{name}_orig")
    return source, lambda: source * getattr(module, f"{name}_mask")


def parametrised(module, name):
    parametrize.register_parametrization(module, name, Halve())
    source = module.parametrizations[name].original
    return source, lambda: source / 2


def weight_normed(module, name):
    nn.utils.weight_norm(module, name, dim=None)
    source, direction = getattr(module, f"{name}_g"), getattr(module, f"{name}_v")
    return source, lambda: source * direction / direction.norm()


# Pruning and weight_norm both work through a hook, so they take turns.
@pytest.mark.parametrize(("kind", "change"), in_turns(CORES, [parametrised]) + in_turns(CORES, [pruned, weight_normed]))
def test_a_weight_that_is_computed_from_another_follows_its_source(kind, change):
    for path, weight in build(kind).named_parameters():
        if not weight.any():
            continue
        core, plain = build(kind), build(kind)
        owner, _, name = path.rpartition(".")
        source, value = change(core.get_submodule(owner), name)
        for _ in range(2):
            with torch.no_grad():
                source.mul_(1.2)
                plain.get_parameter(path).copy_(value())
            actual, expected = unroll(core), unroll(plain)
            assert_same_results(actual, expected)
            (gradient,) = torch.autograd.grad(expected.output.sum(), plain.get_parameter(path))
            (by_chain_rule,) = torch.autograd.grad(value(), source, gradient)
            assert_same_results(torch.autograd.grad(actual.output.sum(), source), [by_chain_rule])


@pytest.mark.parametrize(("kind", "change"), in_turns(CORES, [pruned, parametrised, weight_normed]))
def test_a_core_with_computed_weights_can_be_copied_and_checked(kind, change):
    core = build(kind)
    for path, weight in list(core.named_parameters()):
        if weight.any():
            change(core.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2])
    expected, twin = unroll(core), copy.deepcopy(core)
    check_core(core)
    for parameter in core.parameters():
        nn.init.zeros_(parameter)
    assert_same_results(unroll(twin), expected)


@pytest.mark.parametrize("kind", [*FUSED, "own unroll"])
def test_a_pruned_model_trains_and_acts_on_the_weights_that_it_learned(kind):
    class Wrapper(Chain):
        def __init__(self, input_size):
            super().__init__(input_size, None, CORES[kind](input_size), None, 6)

    options = {"learning_rate": 1e-3, "n_steps": 16, "batch_size": 8, "n_epochs": 2, "policy_kwargs": {"core": Wrapper}}
    model = StatefulPPO("RecurrentPolicy", Noise(), seed=0, device="cpu", **options)
    core = model.policy.actor_core
    places = [
        (core.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]) for path, _ in core.named_parameters()
    ]
    weights = [pruned(*place) for place in places]
    before = [value().detach() for _, value in weights]
    assert model.learn(32).logger.name_to_value["train/replay_error"] < 1e-5
    for (_, value), old in zip(weights, before, strict=True):
        assert not torch.equal(value(), old)
    twin = copy.deepcopy(model.policy).actor_core
    for place in places:
        prune.remove(*place)
    assert_same_results(unroll(twin), unroll(core))


@pytest.mark.parametrize("kind", FUSED)
def test_a_core_is_fused_again_once_its_hooks_are_gone(kind):
    core = build(kind)
    with (core.net if kind == "snntorch" else core.layers)[1].register_forward_hook(lambda *_: None):
        assert not is_fused(core)
    assert is_fused(core)


@pytest.mark.parametrize("kind", FUSED)
def test_a_layer_whose_class_has_another_forward_is_called(kind):
    plain, core = build(kind), build(kind)
    layer = (core.net if kind == "snntorch" else core.layers)[0]

    class Negating(type(layer)):
        def forward(self, x, *state):
            return super().forward(-x, *state)

    layer.__class__ = Negating
    assert_same_results(unroll(core), unroll(plain, -X))


def test_recurrent_synapses_with_a_bias_are_heard():
    plain, core = build("spiking"), build("spiking")
    synapses = core.layers[0].recurrent = nn.Linear(6, 6)
    synapses.weight = plain.layers[0].recurrent.weight
    plain.layers[0].linear.bias.data += synapses.bias
    assert_same_results(unroll(core), unroll(plain))


@pytest.mark.parametrize("run", [unroll, step])
@pytest.mark.parametrize("part", ["recurrent", "alpha"])
def test_removing_a_part_that_has_state_is_refused(part, run):
    core = build("spiking")
    setattr(core.layers[0], part, None)
    with pytest.raises(ValueError, match="added or removed"):
        run(core)


@pytest.mark.parametrize("kind", FUSED)
@pytest.mark.parametrize("where", ["subclass", "mixin", "instance"])
def test_an_overridden_step_is_called_and_spikes_are_still_reported(kind, where):
    plain, core = build(kind), build(kind)
    cls = type(core)

    def negating(self, x, state):
        return cls.step(self, -x, state)

    if where == "instance":
        core.step = negating.__get__(core)
    elif where == "mixin":
        core.__class__ = type("Own", (type("Mixin", (), {"step": negating}), cls), {})
    else:
        core.__class__ = type("Own", (cls,), {"step": negating})
    assert_same_results(unroll(core), unroll(plain, -X))


def test_a_core_with_a_forward_of_its_own_runs_but_refuses_hooks():
    class Cell(Elman):
        def forward(self, x, state):
            return self.step(x, state)

    core = Cell(3)
    check_core(core)
    prune.identity(core, "start")
    with pytest.raises(TypeError, match=r"overrides forward.*another name"):
        unroll(core)
    with pytest.warns(UserWarning, match="override step"):
        type("Own", (GRUCore,), {"forward": Cell.forward})


@pytest.mark.slow
def test_a_class_that_is_saved_by_value_names_no_private_module_and_runs_its_hooks_elsewhere():
    class Local(Core):
        output_size = 3

        def step(self, x, state):
            return x, ()

    Local(3)
    saved = cloudpickle.dumps(Local)
    assert not any("cores.hooks" in str(argument) for _, argument, _ in pickletools.genops(saved))
    script = f"""
import pickle, torch
core = pickle.loads({saved!r})(3)
core.register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:]))
assert core.step(torch.zeros(2, 3), ())[0].all()
"""
    run_script(script)


def test_only_an_untouched_module_of_the_very_class_is_plain():
    assert is_plain(nn.Linear(2, 2), nn.GRUCell, nn.Linear) and not is_plain(nn.LazyLinear(2), nn.Linear)
    for change in (pruned, parametrised, weight_normed):
        change(layer := nn.Linear(2, 2), "weight")
        assert not is_plain(layer, nn.Linear)


@pytest.mark.parametrize(
    ("kind", "path", "shapes"),
    [
        ("lstm", "layers.1.weight_hh", r"\[24, 6\], but has \[2, 6\]"),
        ("gru", "layers.0.bias_hh", r"\[18\], but has \[2\]"),
        ("spiking", "layers.0.recurrent.weight", r"\[6, 6\], but has \[2, 6\]"),
        ("spiking", "layers.1.beta.logit", r"\[6\], but has \[2\]"),
        ("snntorch", "net.1.recurrent.weight", r"\[6, 6\], but has \[2, 6\]"),
        ("actor", "decoder.neurons.beta.logit", r"\[2\], but has \[1\]"),
    ],
)
def test_a_weight_of_the_wrong_shape_gets_an_error_with_both_shapes(kind, path, shapes):
    core = build(kind)
    weight = core.get_parameter(path)
    weight.data = weight.data[: 1 if kind == "actor" else 2]
    with pytest.raises(ValueError, match=shapes):
        unroll(core)


@pytest.mark.parametrize("kind", [kind for kind in CORES if kind != "own unroll"])
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_batch_of_zero_gives_an_empty_result(kind, steps, has_hooks):
    core = build(kind)
    for module in core.modules() if has_hooks else ():
        module.register_forward_hook(lambda *_: None)
    output, state, stats = core.unroll(torch.zeros(steps, 0, 3), core.initial_state(0), torch.zeros(steps, 0))
    full = unroll(core)
    assert output.shape == (steps, 0, core.output_size)
    assert [part.shape for part in state] == [part[:0].shape for part in full.state]
    assert [part.shape for part in stats.values()] == [part[:steps, :0].shape for part in full.stats.values()]
    assert core.step(torch.zeros(0, 3), state)[0].shape == (0, core.output_size)
    output.sum().backward()
    assert not any(weight.grad.any() for weight in core.parameters() if weight.grad is not None)


@pytest.mark.parametrize("kind", FUSED)
def test_a_second_derivative_is_refused_with_a_remedy_that_works(kind):
    core, x = build(kind), X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match=r"Core\.unroll\(core, x, state, starts\)"):
        torch.autograd.grad(unroll(core, x).output.sum(), x, create_graph=True)
    (gradient,) = torch.autograd.grad(Core.unroll(core, x, at_rest(core), STARTS).output.sum(), x, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), x)[0].any()


def odd_snntorch_net(size):
    """Its neurons hold integers and a tensor with two names, and read the reset mechanism's code at every tick."""
    options = {"reset_mechanism": "zero", "reset_delay": False}
    one_to_one = snn.RLeaky(0.8, all_to_all=False, V=torch.rand(6), threshold=0.3, **options)
    return nn.Sequential(nn.Linear(size, 6), snn.Leaky(1, threshold=1, **options), nn.Linear(6, 6), one_to_one)


AVERAGED = CORES | {
    "odd snntorch": lambda size: SnnTorchCore(size, odd_snntorch_net),
    "unfused snntorch": lambda size: SnnTorchCore(size, nn.Sequential(nn.Tanh(), odd_snntorch_net(size))),
}


@pytest.mark.parametrize(("kind", "share", "is_loaded_again"), covering(AVERAGED, [0.5, 0.9, 0.995], [False, True]))
def test_averaging_state_dicts_in_place_averages_the_parameters(kind, share, is_loaded_again):
    core, other = AVERAGED[kind](3), AVERAGED[kind](3)
    expected, ours, theirs = copy.deepcopy(core), core.state_dict(), other.state_dict()
    for _ in range(20):
        for key, value in ours.items():
            value.mul_(share).add_(theirs[key], alpha=1 - share)
    if is_loaded_again:
        core.load_state_dict(ours)
    for weight, target in zip(expected.parameters(), other.parameters(), strict=True):
        weight.data.lerp_(target.data, 1 - share**20)
    assert_same_results(unroll(core), unroll(expected))
    assert is_fused(core) == is_fused(other)


def test_snntorchs_own_state_dict_and_the_cores_load_into_each_other():
    net, core = odd_snntorch_net(3), SnnTorchCore(3, odd_snntorch_net)
    core.load_state_dict({f"net.{key}": value for key, value in net.state_dict().items()})
    assert_same_results(unroll(core), unroll(SnnTorchCore(3, net)))
    net.load_state_dict(core.net.state_dict())


@pytest.mark.parametrize("kind", ["snntorch", "actor", "memoryless actor", "chain", "own unroll"])
@pytest.mark.slow
def test_a_core_is_traced_for_any_batch_size(kind):
    """`export/test_programs.py` traces the other cores, and the actors hold the spiking one."""

    class Act(nn.Module):
        def forward(self, x, starts):
            return core.unroll(x, core.initial_state(x.shape[1]), starts).output

    core, batch = build(kind).requires_grad_(False), {1: torch.export.Dim("batch")}
    program = torch.export.export(Act(), (X[:1], STARTS[:1]), dynamic_shapes=(batch, batch), strict=False)
    inputs = torch.randn(1, 9, 3), torch.rand(1, 9) < 0.5
    assert_close(program.module()(*inputs), Act()(*inputs))
