"""A user's snntorch network as a core."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

from sb3_stateful.cores.base import Core, State, Unrolled
from sb3_stateful.cores.snntorch_stack import chain, obstacle, scan_neuron, use_stable_surrogate
from sb3_stateful.cores.snntorch_state import Stepper, held_tensors, state_buffers
from sb3_stateful.cores.spiking import SPIKES

_WHOLE_SEQUENCE = "it takes a whole sequence at once"
_UNSTEPPABLE = {  # by name, since snntorch exports only some of them
    "LeakyParallel": (_WHOLE_SEQUENCE, "nn.Linear followed by snn.Leaky"),
    "LeakyKernel": (_WHOLE_SEQUENCE, "nn.Linear followed by snn.Leaky"),
    "LinearLeaky": (_WHOLE_SEQUENCE, "nn.Linear followed by snn.Leaky"),
    "StateLeaky": (_WHOLE_SEQUENCE, "snn.Leaky with reset_mechanism='none'"),
    "AssociativeLeaky": (_WHOLE_SEQUENCE, "snn.RLeaky or snn.SLSTM"),
    "DeltaLeaky": ("its state does not follow the batch as other neurons' does", "snn.Leaky"),
}


class SnnTorchCore(Core):
    """An snntorch network as a pure function of input and state, with snntorch's spikes and gradients.

    The network's ``forward`` runs one tick. If it returns a tuple, the first item is the output.
    ``init_hidden`` may be on or off, and every state starts at zero. ``stats`` holds the spikes of each
    neuron layer in the order that they run, as ``"spikes/layer_0"``, ``"spikes/layer_1"`` and so on.

    :param input_size: The number of features in each input. In a spiking policy it is the encoder's output size.
    :param net: A module, which is copied and never changed, or a function from ``input_size`` to a module.
    """

    net: nn.Module
    """The copy, which is what trains."""
    fused: bool
    """Whether the network runs on the fused kernels. If not, it takes the reference loop."""
    reason: str
    """Why it does or does not."""

    def __init__(self, input_size: int, net: nn.Module | Callable[[int], nn.Module]) -> None:
        super().__init__(input_size)
        self.net = _own_copy(net, self.input_size)
        _prepare(self.net)
        self._stepper = Stepper(self.net, self.input_size)
        self.output_size = self._stepper.output_size
        reason = obstacle(self.net, self._stepper.shapes)
        self.fused, self.reason = reason is None, reason or "it is a plain stack of Linear layers and known neurons"

    def extra_repr(self) -> str:
        return f"{'fused' if self.fused else 'reference loop'}, because {self.reason}"

    def initial_state(self, batch_size: int) -> State:
        like = self._stepper.like()
        return tuple(like.new_zeros(batch_size, *shape) for shape in self._stepper.shapes)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self._stepper.step(x, state)

    def unroll(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        if self.fused:
            x, state, spikes = self._scan(x, *self._checked(x, state, starts, self._stepper.shapes))
        else:
            with _recording_spikes(self.net) as calls:
                x, state, _ = super().unroll(x, state, starts)
            # A neuron that is called twice in a tick counts as twice as many neurons.
            spikes = [
                torch.stack(layer).unflatten(0, (len(x), -1)).transpose(1, 2).flatten(2) for layer in calls.values()
            ]
        return Unrolled(x, state, {f"{SPIKES}layer_{index}": layer for index, layer in enumerate(spikes)})

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State, list[Tensor]]:
        parts, spikes = list(state), []
        for _, layer in chain(self.net):
            if isinstance(layer, nn.Linear):
                x = layer(x)
            elif isinstance(layer, snn.SpikingNeuron):
                indices = {name: self._stepper.index[layer, name] for name in state_buffers(layer)}
                x, last = scan_neuron(layer, x, starts, {name: parts[index] for name, index in indices.items()})
                for name, index in indices.items():
                    parts[index] = last[name]
                spikes.append(x)
        return x, tuple(parts), spikes


def _own_copy(net: Any, input_size: int) -> nn.Module:
    """A copy that ``snntorch.SpikingNeuron.instances`` does not list, so nothing else resets it or keeps it alive."""
    if callable(net) and not isinstance(net, nn.Module):
        n_listed = len(snn.SpikingNeuron.instances)
        try:
            net = net(input_size)
        finally:
            del snn.SpikingNeuron.instances[n_listed:]
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be an nn.Module, or a function from the input size to one, but got {net!r}.")
    # A network that has run holds tensors of that run's graph, which deepcopy refuses.
    stale = {id(tensor): tensor.detach().clone() for tensor in held_tensors(net).values() if tensor.grad_fn}
    return copy.deepcopy(net, stale)


def _prepare(net: nn.Module) -> None:
    """Refuse what cannot be stepped, and make the copy's neurons fit to be."""
    for name, module in net.named_modules(prefix="net"):
        _check_steppable(name, module)
        if not isinstance(module, snn.SpikingNeuron):
            continue
        use_stable_surrogate(module)
        for buffer in state_buffers(module):
            setattr(module, buffer, getattr(module, buffer).new_zeros(0))
        if type(module) is snn.RSynaptic and not module.reset_delay:
            module.reset_delay = True  # the same result, except that snntorch then needs no explicit state
            warnings.warn(
                f"{name} is an RSynaptic with reset_delay=False, which snntorch ignores, so its reset is delayed "
                "here too. For an immediate one, use SpikingCore(alpha=..., recurrent=True, reset_delay=False).",
                stacklevel=3,
            )
    if not any(isinstance(module, snn.SpikingNeuron) for module in net.modules()):
        raise ValueError("net holds no snntorch neuron. Add one, such as snn.Leaky, or use another core.")
    for _, layer in chain(net):
        if isinstance(layer, snn.SpikingNeuron):  # a Sequential can pass on only the spikes
            layer.init_hidden, layer.output = True, False


def _check_steppable(name: str, module: nn.Module) -> None:
    kinds = (cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("snntorch."))
    problem = next((_UNSTEPPABLE[kind] for kind in kinds if kind in _UNSTEPPABLE), None)
    if isinstance(module, snn.SLSTM) and module.input_size != module.hidden_size:
        size = module.hidden_size
        problem = (
            "snntorch clears its state at every tick when input_size != hidden_size",
            f"nn.Linear({module.input_size}, {size}) followed by snn.SLSTM({size}, {size})",
        )
    if problem is not None:
        raise ValueError(
            f"{name} ({type(module).__name__}) cannot be run one tick at a time: {problem[0]}. Use {problem[1]}."
        )


@contextlib.contextmanager
def _recording_spikes(net: nn.Module) -> Iterator[dict[nn.Module, list[Tensor]]]:
    calls: dict[nn.Module, list[Tensor]] = {}
    with contextlib.ExitStack() as hooks:
        for module in net.modules():
            if isinstance(module, snn.SpikingNeuron):
                hooks.enter_context(module.register_forward_hook(functools.partial(_record, calls)))
        yield calls


def _record(calls: dict[nn.Module, list[Tensor]], neuron: nn.Module, _: Any, result: Any) -> None:
    calls.setdefault(neuron, []).append(result if isinstance(result, Tensor) else result[0])
