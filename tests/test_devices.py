"""Every core and policy away from the CPU: on the `meta` device always, and on a GPU where there is one."""

import copy
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import snntorch as snn
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_stateful import (
    PopSANPolicy,
    PopSANSACPolicy,
    PopSANTD3Policy,
    RecurrentPolicy,
    SpikingDQNPolicy,
    SpikingPolicy,
    StatefulPPO,
)
from sb3_stateful.cores import Core, SnnTorchCore, check_core
from sb3_stateful.kernels import backend
from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.networks.named_cores import CORES, build_core
from sb3_stateful.plans import graphs
from tests.devices import DEVICES, OneDevice
from tests.envs import Noise, Recall
from tests.grids import in_turns
from tests.kernels.cuda_cases import cuda_scan
from tests.training import assert_close, collect, small_model, weights

aten = torch.ops.aten
no_fallback = pytest.mark.filterwarnings("error:The fused .* scan")


class Averager(Core):
    """A user's core, whose initial state is made on the CPU."""

    def __init__(self, input_size):
        super().__init__(input_size)
        self.linear, self.output_size = nn.Linear(input_size, 4), 4

    def initial_state(self, batch_size):
        return (torch.ones(batch_size, 4),)

    def step(self, x, state):
        mean = 0.5 * (state[0] + self.linear(x))
        return mean, (mean,)


def snntorch_core(make_neuron):
    return {"core": SnnTorchCore, "core_kwargs": {"net": lambda size: nn.Sequential(nn.Linear(size, 6), make_neuron())}}


CORE_OPTIONS = {name: {"core": name, "core_kwargs": {"hidden_size": 6}} for name in CORES} | {
    "attention": {"core": "attention", "core_kwargs": {"hidden_size": 6, "n_heads": 2, "window": 3, "clock": True}},
    "recurrent spiking": {"core": "spiking", "core_kwargs": {"hidden_size": 6, "recurrent": True, "alpha": 0.5}},
    "fused snntorch": snntorch_core(lambda: snn.RLeaky(0.8, linear_features=6, threshold=0.3)),
    "other snntorch": snntorch_core(lambda: snn.Lapicque(0.5, threshold=0.3)),
    "own": {"core": Averager, "core_kwargs": {}},
}
BOX, IMAGE = spaces.Box(-2, 2, (2,)), spaces.Box(0, 255, (1, 36, 36), np.uint8)
RECURRENT, SPIKING = (
    (RecurrentPolicy, {"core": "mingru", "net_arch": []}),
    (SpikingPolicy, {"net_arch": [6], "enable_critic_lstm": False, "ticks": 2}),
)
ACTIONS = {
    "Discrete": spaces.Discrete(3, start=5),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(2),
    "Box": BOX,
}
OBSERVATIONS = spaces.Dict(image=IMAGE, one=spaces.Discrete(3, start=2), two=spaces.MultiDiscrete([2, 3]), box=BOX)

# Each is the policy and its options, the observation and action spaces, and the algorithm's options.
RUNS = {f"{name} core": ((RecurrentPolicy, options), None, None, {}) for name, options in CORE_OPTIONS.items()}
RUNS |= {
    f"{p[0].__name__}, {name}": (p, None, space, {})
    for p, (name, space) in in_turns([RECURRENT, SPIKING], ACTIONS.items())
}
RUNS |= {
    "Dict observations": ((RecurrentPolicy, RECURRENT[1] | {"critic_only_keys": ["box"]}), OBSERVATIONS, None, {}),
    "shared core": (
        (RecurrentPolicy, RECURRENT[1] | {"shared_lstm": True, "enable_critic_lstm": False}),
        None,
        None,
        {},
    ),
    "gSDE": ((RecurrentPolicy, RECURRENT[1] | {"squash_output": True}), None, BOX, {"use_sde": True}),
    "every loss term": (SPIKING, None, None, {"firing_rate_coef": 1, "clip_range_vf": 1, "refresh_states": True}),
    "other coding": ((SpikingPolicy, SPIKING[1] | {"encoder": "rate", "decoder": "membrane"}), None, BOX, {}),
    "no carried state": ((SpikingPolicy, SPIKING[1] | {"carry_state": False}), None, None, {}),
}
OFF_POLICY = {"learning_starts": 4, "batch_size": 4, "buffer_size": 16}
STOCK = [
    (RecurrentPPO, RecurrentPolicy, None, {"n_steps": 6, "batch_size": 6, "n_epochs": 1}),
    (RecurrentPPO, SpikingPolicy, BOX, {"n_steps": 6, "batch_size": 6, "n_epochs": 1}),
    (PPO, PopSANPolicy, None, {"n_steps": 6, "batch_size": 6, "n_epochs": 1}),
    (TD3, PopSANTD3Policy, BOX, OFF_POLICY),
    (SAC, PopSANSACPolicy, BOX, OFF_POLICY),
    (DQN, SpikingDQNPolicy, None, OFF_POLICY | {"train_freq": 1}),
]


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.ones(MaskLayout(self.action_space).width, bool)


def make_model(run, device, **options):
    (policy, policy_kwargs), observations, actions, run_options = RUNS[run]
    wrap = gym.Wrapper if actions is BOX else Masked
    # One episode is cut short inside a chunk, and neither the chunks nor the minibatches come out even.
    env = DummyVecEnv([lambda: wrap(Noise(observations, actions, length=3, truncates=True))])
    options = {"n_steps": 5, "bptt_steps": 2, "batch_size": 4, "n_epochs": 2, "ent_coef": 0.01} | run_options | options
    return StatefulPPO(policy, env, policy_kwargs=policy_kwargs, device=device, seed=0, **options)


class PretendGpu(OneDevice):
    """Lets `learn` run on `meta`. It answers each read with zeros, and lists what a GPU would be waited for."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket is aten._local_scalar_dense and args[0].is_meta:
            self.events.append("wait")
            return torch.zeros((), dtype=args[0].dtype).item()
        if func.overloadpacket is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            if args[0].is_meta or not kwargs.get("non_blocking"):
                self.events.append("wait")
            else:
                self.events.append("copy")
            if args[0].is_meta:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if func is aten.index.Tensor and (mask := args[1][0]) is not None and mask.is_meta and mask.dtype == torch.bool:
            self.events.append("wait")  # for the size of the result
            args = args[0], [torch.ones(mask.shape, dtype=torch.bool)]
        if func.overloadpacket is aten._fused_adam_:  # which has no meta kernel, so only its devices are checked
            self.events.append("step")
            return self.check(func, args, kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Meta tensors also take CUDA's route through the scans, up to the launch of a Triton kernel."""

    def launch(kernel, *args, **options):
        assert all(argument.is_meta for argument in args if isinstance(argument, torch.Tensor))

    def as_tensor(data, dtype=None, device=None, original=torch.as_tensor):
        return original(data, dtype=dtype).to(device)  # torch's own hides this copy from a dispatch mode

    pytest.importorskip("triton")
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(backend, "backend_for", lambda x: "cuda" if x.is_meta else "reference")
    monkeypatch.setattr(backend, "_on_cuda", lambda scan, *_: cuda_scan(scan.__name__))
    for module in ("gated", "spiking", "affine", "matrix"):
        monkeypatch.setattr(f"sb3_stateful.kernels.cuda.{module}.launch", launch)
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)  # zeros would fail it
    # Moving to CUDA keeps the parameters that the optimiser holds. Moving to meta does so only with this.
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    return PretendGpu()


@pytest.mark.parametrize(
    "stray",
    [
        lambda meta, cpu: meta @ cpu,
        lambda meta, cpu: meta.gather(0, cpu.long()),
        lambda meta, cpu: nn.functional.linear(meta, cpu),
        lambda meta, cpu: cpu[meta.long()],
        lambda meta, cpu: cpu.sum().add_(meta.sum()),
    ],
)
def test_the_guard_rejects_a_stray_tensor_and_allows_what_cuda_does(stray):
    meta, cpu = torch.zeros(2, 2, device="meta"), torch.zeros(2, 2)
    with OneDevice():
        assert (meta.copy_(cpu)[cpu.long()] * cpu.sum()).is_meta
        with pytest.raises(RuntimeError, match="mixed devices"):
            stray(meta, cpu)


def build(name):
    return build_core(input_size=3, **CORE_OPTIONS[name])


@pytest.mark.parametrize("route", ["reference", "cuda"])
@pytest.mark.parametrize("name", CORE_OPTIONS)
def test_a_core_leaves_no_tensor_on_the_cpu(name, route, request):
    if route == "cuda":
        request.getfixturevalue("pretend_gpu")
    core, x = build(name).to("meta"), torch.zeros(2, 2, 3, device="meta", requires_grad=True)
    with OneDevice():
        output, state, stats = core.unroll(x, core.initial_state(2), torch.eye(2, dtype=torch.bool))
        gradients = torch.autograd.grad(output.sum(), [x, *core.parameters()])
    assert all(tensor.is_meta for tensor in (output, *state, *stats.values(), *gradients))


def learn_and_predict(run, **options):
    model = make_model(run, "meta", **options).learn(5)
    model.predict(model.observation_space.sample(), action_masks=model.collector.masks(model.collector.record))
    assert all(state["exp_avg"].is_meta for state in model.policy.optimizer.state.values())
    return model


NOT_CAPTURED = ["fused snntorch core", "other snntorch core", "own core"]


@pytest.mark.filterwarnings("ignore:The spiking layer")
@pytest.mark.parametrize("run", [run for run in RUNS if run not in NOT_CAPTURED])
def test_what_a_cuda_graph_captures_neither_reads_nor_copies_from_the_host(run, pretend_gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_WARM_UP", 1)
    monkeypatch.setattr(graphs, "serves", lambda _: True)
    monkeypatch.setattr(graphs, "capture", lambda run, _: (lambda: None, run()))
    monkeypatch.setattr(graphs, "_require_equal", lambda *_: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # It does not know the meta device.
    with pretend_gpu, warnings.catch_warnings():
        warnings.filterwarnings("error", "cuda_graphs cannot")
        model = learn_and_predict(run, cuda_graphs=True, n_epochs=3)
    assert {key[0] for key, (_, graph) in model.policy.planner._graphs.items() if graph._replay} >= {
        "acting",
        "update",
        "step",
    }


def waits_between_steps(events):
    between = " ".join(events).split("step")[1:-1]
    assert len(between) == 3  # two epochs of two minibatches
    return "".join(between).count("wait")


@pytest.mark.filterwarnings("ignore:The spiking layer")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.slow
def test_learning_leaves_no_tensor_on_the_cpu_and_no_minibatch_waits(run, pretend_gpu):
    with pretend_gpu:
        learn_and_predict(run)
    assert waits_between_steps(pretend_gpu.events) == 0


@pytest.mark.slow
def test_target_kl_waits_once_per_minibatch(pretend_gpu):
    with pretend_gpu:
        make_model("mlp core", "meta", target_kl=0.1).learn(5)
    assert waits_between_steps(pretend_gpu.events) == 3


@pytest.mark.parametrize(("algorithm", "policy", "actions", "options"), STOCK)
def test_a_stock_algorithm_leaves_no_tensor_on_the_cpu(algorithm, policy, actions, options, pretend_gpu):
    with pretend_gpu:
        model = algorithm(policy, Noise(None, actions, 4), policy_kwargs={"net_arch": [6]}, device="meta", **options)
        model.learn(6)
    assert model._n_updates > 0 and model.policy.device.type == "meta"


@no_fallback
@pytest.mark.gpu
@pytest.mark.parametrize("name", CORE_OPTIONS)
def test_a_core_keeps_the_invariants_on_a_gpu_and_equals_the_cpu(name):
    core, x, starts = build(name), torch.randn(20, 4, 3), torch.rand(20, 4) < 0.2
    on_gpu = copy.deepcopy(core).cuda()
    check_core(on_gpu)
    actual, expected = (
        on_gpu.unroll(x.cuda(), core.initial_state(4), starts),
        core.unroll(x, core.initial_state(4), starts),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_device=False)


@no_fallback
@pytest.mark.gpu
@pytest.mark.parametrize("run", RUNS)
def test_an_update_on_a_gpu_replays_its_rollout_and_loads_on_the_cpu(run, tmp_path):
    model = make_model(run, "cuda").learn(10)
    # The CNN may round to TF32, as it does in SB3.
    assert model.logger.name_to_value["train/replay_error"] < (1e-2 if run == "Dict observations" else 1e-4)
    model.save(tmp_path / "model")
    loaded = StatefulPPO.load(tmp_path / "model", device="cpu")
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), check_device=False)


@no_fallback
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("policy", [RecurrentPolicy, SpikingPolicy])
def test_an_update_equals_the_cpus_reference_loop_on_the_same_rollout(policy, device, monkeypatch):
    options = {"optimizer_class": torch.optim.SGD, "lstm_hidden_size": 32}
    settings = {"n_epochs": 1, "batch_size": None, "bptt_steps": 8, "learning_rate": 0.1, "ent_coef": 0.01}
    model, twin = (
        small_model(Recall, 16, policy, policy_kwargs=options, device=d, **settings) for d in (device, "cpu")
    )
    twin.policy.load_state_dict(model.policy.state_dict())
    before, rollout = weights(twin), copy.copy(collect(model))
    rollout.device, rollout.states = twin.device, [state.map(torch.Tensor.cpu) for state in rollout.states]
    twin.rollout_buffer = rollout
    twin.set_logger(model.logger)
    model.train()
    monkeypatch.setattr(backend, "backend_for", lambda x: "reference")
    twin.train()
    assert_close(weights(model).cpu() - before, weights(twin) - before, 1e-3)


@no_fallback
@pytest.mark.gpu
@pytest.mark.parametrize(("algorithm", "policy", "actions", "options"), STOCK)
def test_a_stock_algorithm_trains_on_a_gpu(algorithm, policy, actions, options):
    model = algorithm(policy, Noise(None, actions, 4), device="cuda", seed=0, **options)
    before = copy.deepcopy(list(model.policy.actor_core.parameters()))
    after = list(model.learn(12).policy.actor_core.parameters())
    assert all(weight.isfinite().all() for weight in after) and not all(map(torch.equal, before, after))
