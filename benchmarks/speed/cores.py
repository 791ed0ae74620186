"""One forward and backward pass over a sequence, with an episode start about every 25 steps."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.speed.timing import Bench, Job, print_header
from sb3_stateful.cores import Core, GRUCore, LRUCore, LSTMCore, MinGRUCore, SpikingCore

# Width, steps, batch size.
_SHAPES = [(64, 32, 8), (128, 128, 8), (256, 128, 1), (100, 50, 7), (200, 75, 3), (128, 32, 256)]


def _inputs(bench: Bench, steps: int, batch_size: int, n_features: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    return torch.randn(steps, batch_size, n_features, device=bench.device), torch.rand(steps, batch_size) < 1 / 25


def _job(module: nn.Module, forward: Callable[[], Tensor]) -> Job:
    def job() -> None:
        module.zero_grad()
        forward().sum().backward()

    return job


def _ours(core: Core, x: Tensor, starts: Tensor) -> Job:
    state = core.to(x.device).initial_state(x.shape[1])
    return _job(core, lambda: core.unroll(x, state, starts).output)


def _torch(kind: str, width: int, x: Tensor) -> Job:
    rnn = getattr(nn, kind)(x.shape[2], width).to(x.device)
    return _job(rnn, lambda: rnn(x)[0])


def _rsl_rl(kind: str, width: int, x: Tensor, starts: Tensor) -> Job:
    """Its storage splits and pads the input once per update, so that is left off the clock."""
    from rsl_rl.modules.rnn import RNN
    from rsl_rl.utils import split_and_pad_trajectories

    rnn = RNN(x.shape[2], width, type=kind).to(x.device)
    padded, masks = split_and_pad_trajectories(x, starts.roll(-1, 0).to(x.device))
    h = x.new_zeros(1, padded.shape[1], width)
    return _job(rnn, lambda: rnn(padded, masks, (h, h) if kind == "LSTM" else h))


def _torchrl(kind: str, width: int, x: Tensor, starts: Tensor) -> Job:
    """In recurrent mode, with its default back end."""
    from tensordict import TensorDict
    from torchrl import modules

    options = {"in_key": "x", "out_key": "y", "device": x.device, "default_recurrent_mode": True}
    rnn = getattr(modules, f"{kind}Module")(x.shape[2], width, **options)
    data = {"x": x.transpose(0, 1).contiguous(), "is_init": starts.T.unsqueeze(-1).contiguous().to(x.device)}
    batch = TensorDict(data, batch_size=starts.T.shape)
    return _job(rnn, lambda: rnn(batch.copy())["y"])


def recurrent(bench: Bench) -> None:
    print_header("8 inputs", "Ours", "rsl_rl", "TorchRL", "torch.nn, no resets")
    for kind, core_class in (("LSTM", LSTMCore), ("GRU", GRUCore)):
        for width, steps, batch_size in _SHAPES:
            x, starts = _inputs(bench, steps, batch_size, 8)
            peers = [partial(peer, kind, width, x, starts) for peer in (_rsl_rl, _torchrl)]
            candidates = [partial(_ours, core_class(8, width), x, starts), *peers, partial(_torch, kind, width, x)]
            bench.compare_calls(f"{kind} {width}, T={steps}, B={batch_size}", candidates)


def linear(bench: Bench) -> None:
    print_header("8 inputs", "LSTMCore", "MinGRUCore", "LRUCore")
    for width, steps, batch_size in _SHAPES:
        x, starts = _inputs(bench, steps, batch_size, 8)
        candidates = [partial(_ours, core_class(8, width), x, starts) for core_class in (LSTMCore, MinGRUCore, LRUCore)]
        bench.compare_calls(f"{width} wide, T={steps}, B={batch_size}", candidates)


def _snntorch(width: int, x: Tensor, starts: Tensor) -> Job:
    """A loop over time that passes the membranes along, and clears them where an episode starts."""
    import snntorch

    synapses = [nn.Linear(x.shape[2], width), nn.Linear(width, width)]
    neurons = [snntorch.Leaky(0.8), snntorch.Leaky(0.8)]
    keep = (~starts).unsqueeze(-1).to(x)

    def forward() -> Tensor:
        membranes = [x.new_zeros(x.shape[1], width)] * 2
        outputs = []
        for signal, keep_now in zip(x, keep, strict=True):
            for i in range(2):
                signal, membranes[i] = neurons[i](synapses[i](signal), membranes[i] * keep_now)
            outputs.append(signal)
        return torch.stack(outputs)

    return _job(nn.ModuleList(synapses + neurons).to(x.device), forward)


def _spikingjelly(width: int, x: Tensor) -> Job:
    """In multi-step mode, which cannot reset within a sequence and so is spared that."""
    from spikingjelly.activation_based import functional, neuron, surrogate

    lif = partial(neuron.LIFNode, 5.0, False, 1.0, None, surrogate.ATan(), detach_reset=True, step_mode="m")
    net = nn.Sequential(nn.Linear(x.shape[2], width), lif(), nn.Linear(width, width), lif()).to(x.device)
    return _job(net, lambda: functional.reset_net(net) or net(x))


def _linears(width: int, x: Tensor) -> Job:
    net = nn.Sequential(nn.Linear(x.shape[2], width), nn.Linear(width, width)).to(x.device)
    return _job(net, lambda: net(x))


def spiking(bench: Bench) -> None:
    print_header("Two layers, 40 inputs", "Ours", "snntorch", "spikingjelly", "The Linear layers alone")
    for width, steps, batch_size in [(128, 128, 8), (256, 5, 100)]:
        x, starts = _inputs(bench, steps, batch_size, 40)
        ours = partial(_ours, SpikingCore(40, width, 2, beta=0.8), x, starts)
        others = [partial(_snntorch, width, x, starts), partial(_spikingjelly, width, x), partial(_linears, width, x)]
        bench.compare_calls(f"{width} wide, T={steps}, B={batch_size}", [ours, *others])
