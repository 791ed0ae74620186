"""A user's snntorch network as a core."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

from sb3_stateful._values import positive_ints
from sb3_stateful.cores.base import FusedCore, State, Unrolled
from sb3_stateful.cores.quantized import bit_count, quantize
from sb3_stateful.cores.snntorch_stack import SPATIAL, Stack, chain, use_stable_surrogate, with_stock_surrogates
from sb3_stateful.cores.snntorch_state import Stepper, held_tensors, neurons_in, state_buffers, state_parameters
from sb3_stateful.cores.snntorch_weights import make_state_dict_averageable

_WHOLE_SEQUENCE = "it takes a whole sequence at once"
# These classes are listed by name, since snntorch exports only some of them.
_UNSTEPPABLE = {
    "LeakyParallel": (_WHOLE_SEQUENCE, "nn.Linear followed by snn.Leaky"),
    "LeakyKernel": (_WHOLE_SEQUENCE, "nn.Linear followed by snn.Leaky"),
    "LinearLeaky": (_WHOLE_SEQUENCE, "nn.Linear followed by snn.Leaky"),
    "StateLeaky": (_WHOLE_SEQUENCE, "snn.Leaky with reset_mechanism='none'"),
    "AssociativeLeaky": (_WHOLE_SEQUENCE, "snn.RLeaky or snn.SLSTM"),
    "DeltaLeaky": ("its state does not follow the batch as other neurons' does", "snn.Leaky"),
}


class SnnTorchCore(FusedCore):
    """An snntorch network as a pure function of input and state, with snntorch's spikes and gradients.

    The network's ``forward`` runs one tick. If it returns a tuple, the first item is the output.
    ``init_hidden`` may be on or off, and every state starts at zero. ``stats`` holds the spikes of each
    neuron layer in the order that they run, as ``"spikes/layer_0"``, ``"spikes/layer_1"`` and so on.

    :param input_size: The number of features in each input. In a spiking policy it is the encoder's output size.
    :param net: A module, which is copied and never changed, or a function from ``input_size`` to a module.
    :param input_shape: The shape in which ``net`` gets those features, such as ``(C, H, W)``. For a network that starts
        with a convolution, a spiking policy fills in the observation's.
    :param weight_bits: As in :class:`SpikingCore`, for the Linear layers and convolutions of a network that is
        :attr:`fused`.
    """

    net: nn.Module
    """The copy, which is what trains."""

    def __init__(
        self,
        input_size: int,
        net: nn.Module | Callable[[int], nn.Module],
        input_shape: Sequence[int] | None = None,
        weight_bits: int | None = None,
    ) -> None:
        super().__init__(input_size)
        self.input_shape = tuple(positive_ints("input_shape", [input_size] if input_shape is None else input_shape))
        if math.prod(self.input_shape) != self.input_size:
            raise ValueError(f"input_shape={input_shape!r} must hold the {self.input_size} features of the input.")
        self.net = _own_copy(net, self.input_size)
        _prepare(self.net)
        self._weight_bits = bit_count("weight_bits", weight_bits)
        if self._weight_bits is not None:
            quantize(self.net, self._weight_bits)
        self._stepper = Stepper(self.net, self.input_shape)
        self.output_size = self._stepper.output_size
        self.state_shapes = self._stepper.shapes
        self._stack = Stack(self.net, self._stepper)
        make_state_dict_averageable(self)
        with with_stock_surrogates(self.net):
            if self._weight_bits is not None and not self.fused:  # Other code could read the weights unrounded.
                raise ValueError(f"weight_bits needs a plain stack of layers and neurons, but {self.reason}.")

    @property
    def weight_bits(self) -> int | None:
        return self._weight_bits

    @property
    def fused(self) -> bool:
        """Whether the network, as it is now, runs on the fused kernels. If not, it takes the reference loop."""
        return self._obstacle() is None

    @property
    def reason(self) -> str:
        """Why it does or does not."""
        return self._obstacle() or "it is a plain stack of known layers and neurons"

    def extra_repr(self) -> str:
        return f"{'fused' if self.fused else 'reference loop'}, because {self.reason}"

    def initial_state(self, batch_size: int) -> State:
        like = self._stepper.like()
        return tuple(like.new_zeros(batch_size, *shape) for shape in self.state_shapes)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        self._stepper.check_is_built_for(self.net)
        return self._stepper.step(x, state)

    def _obstacle(self) -> str | None:
        return "step or initial_state is overridden" if self._has_own_equations() else self._stack.obstacle(self.net)

    def _can_scan(self) -> bool:
        return self._stack.obstacle(self.net) is None

    def _scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        return self._stack.scan(x.unflatten(2, self.input_shape), state, starts)

    def spiking_layers(self) -> Iterable[nn.Module]:
        return neurons_in(self.net)


def needs_shaped_input(net: Any, input_size: int) -> bool:
    """Whether ``net`` hands a flat input straight to a layer that is made for images."""
    ranks: list[int] = []
    with torch.random.fork_rng([]), torch.no_grad():
        trial = _own_copy(net, input_size).cpu().float()
        for layer in trial.modules():
            if isinstance(layer, SPATIAL):
                layer.register_forward_pre_hook(lambda _, args: ranks.append(args[0].ndim))
        with contextlib.suppress(Exception):  # The core reports any other fault when it is built.
            trial(torch.zeros(2, input_size), *[None] * state_parameters(trial)[0])
    return ranks[:1] == [2]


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
            # This gives the same result, and snntorch then needs no explicit state.
            module.reset_delay = True
            warnings.warn(
                f"{name} is an RSynaptic with reset_delay=False, which snntorch ignores, so its reset is delayed "
                "here too. For an immediate one, use SpikingCore(alpha=..., recurrent=True, reset_delay=False).",
                stacklevel=3,
            )
    if not neurons_in(net):
        raise ValueError("net holds no snntorch neuron. Add one, such as snn.Leaky, or use another core.")
    for _, layer in chain(net):
        if isinstance(layer, snn.SpikingNeuron):  # A Sequential can pass on only the spikes.
            layer.init_hidden = True
            layer.output = False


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
