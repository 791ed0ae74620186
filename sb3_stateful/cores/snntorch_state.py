"""Running a module that keeps its state on itself as a pure function.

One trial tick shows which tensors the module replaces. From then on each call writes the state there,
runs the module, reads the new state, and puts back what was there before.
"""

import contextlib
import dis
import inspect
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful.cores.base import State
from sb3_stateful.cores.check import module_contents

Slot = tuple[nn.Module, str]
"""An attribute of a module."""

_ABSENT = object()
# One probe can miss a network's memory: a reset wipes a charge that is above the threshold or that the input lifts
# above it, quantisation rounds a small charge away, and an input can close a gate.
_CHARGES = (0.3, -0.3, 1e-3, 1e3, -1e3)
_INPUT_LEVELS = (1.0, 0.0)
_ONE_TICK = (
    "Its forward must run one tick on x, [B, ...], with no loop over time, and return [B, ...]. If it "
    "takes state, as in forward(x, mem1, mem2), it must accept None for each part and return (output, mem1, mem2)."
)
_TIME_LOOP = """\
net's forward has a loop. If that is over time, as in snntorch's tutorials, keep only its body: the policy's ticks \
option repeats it, and membranes are reset when an episode starts. For example:

    def forward(self, x, mem1, mem2):
        spk1, mem1 = self.lif1(self.fc1(x), mem1)
        spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
        return spk2, mem1, mem2

The fault was: """
_NOT_AN_IMAGE = (
    "net has a convolution. For that to get images, the observation must be one Box, and not a Dict, with a channel "
    "axis that comes first. Only a uint8 image from 0 to 255 may have it last. The fault was: "
)
_BATCH_NORM_TT = (
    "{name} is snntorch's BatchNormTT, which has a layer for each tick of a fixed sequence. An episode has no such "
    "sequence, and batch statistics would keep PPO from replaying its actions. Use nn.LayerNorm or nn.GroupNorm. "
    "The fault was: "
)


def state_buffers(neuron: nn.Module) -> list[str]:
    """snntorch keeps a neuron's state, and nothing else, in buffers that ``state_dict`` leaves out."""
    return [name for name in neuron._buffers if name in neuron._non_persistent_buffers_set]


def neurons_in(net: nn.Module) -> list[nn.Module]:
    return [module for module in net.modules() if isinstance(module, snn.SpikingNeuron)]


def held_tensors(net: nn.Module) -> dict[Slot, Tensor]:
    """Every buffer and tensor attribute."""
    return {
        (module, name): value
        for module in net.modules()
        for name, value in (vars(module) | module._buffers).items()
        if isinstance(value, Tensor)
    }


class Stepper:
    """Steps ``net``, whose state may be in its neurons, in its own attributes, or in its arguments."""

    def __init__(self, net: nn.Module, input_shape: tuple[int, ...]) -> None:
        self._net = net
        self._input_shape = input_shape
        self._neurons = neurons_in(net)
        modes = {module: module.training for module in net.modules()}
        net.eval()  # In training mode, the trials would change batch norm's statistics.
        try:
            with torch.no_grad():
                self._find_state()
                self._check_state()
        except ValueError as error:
            raise ValueError(f"{_likely_cause(net)}{error}") from error.__cause__
        for module, mode in modes.items():
            module.training = mode

    def check_is_built_for(self, net: nn.Module) -> None:
        """Raise if ``net`` may keep state that the trials did not see, which would then never be reset."""
        if net is not self._net or neurons_in(net) != self._neurons:
            raise ValueError(
                "net, or one of its neurons, was replaced after the core was built, so the core does not know where "
                "its state is. Build a new one with SnnTorchCore(core.input_size, core.net)."
            )

    def like(self) -> Tensor:
        """A tensor with the network's device and dtype."""
        tensors = (tensor for group in (self._net.parameters(), self._net.buffers()) for tensor in group)
        return next(tensor for tensor in tensors if tensor.is_floating_point())

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        state = tuple(part.clone() for part in state)  # The network may write to its state in place.
        arguments = tree_map(state.__getitem__, self._arguments)
        with _restoring(self._written):
            for (module, name), index in self.index.items():
                setattr(module, name, state[index])
            output, *returned = _as_list(self._net(x.reshape(x.shape[0], *self._input_shape), *arguments))
            parts = dict(zip(tree_leaves(self._arguments), tree_leaves(returned[: len(arguments)]), strict=True))
            parts |= {index: getattr(*slot) for slot, index in self.index.items()}
        return output.reshape(x.shape[0], self.output_size), tuple(parts[index] for index in range(len(state)))

    def _find_state(self) -> None:
        # Only what follows the batch size is state, and one trial could match that by chance.
        _, written_for_3 = self._trial(3)
        returned, written = self._trial(2)
        self._written = list(written)
        state = {
            slot: tensor
            for slot, tensor in written.items()
            if tensor.shape[:1] == (2,) and written_for_3.get(slot, tensor).shape[:1] == (3,) and not _is_cache(slot)
        }
        arguments = tree_leaves(returned[1:])
        if not all(isinstance(part, Tensor) and part.shape[:1] == (2,) for part in arguments):
            raise ValueError(f"net does not return the state that it takes. {_ONE_TICK}")
        # A tensor that is kept in two places is one part of the state.
        parts = {id(tensor): tensor for tensor in (*state.values(), *arguments)}
        order = list(parts)
        self.index = {slot: order.index(id(tensor)) for slot, tensor in state.items()}
        self._arguments = tree_map(lambda tensor: order.index(id(tensor)), returned[1:])
        self.shapes = [tuple(part.shape[1:]) for part in parts.values()]
        self.output_size = returned[0][0].numel()

    def _trial(self, batch_size: int) -> tuple[list[Any], dict[Slot, Tensor]]:
        """Run one tick and undo it. Return the output and any state arguments, then the tensors left on the net."""
        n_required, n_optional = state_parameters(self._net)
        x = self._input(batch_size)
        before = held_tensors(self._net)
        was = {module: vars(module) | module._buffers for module in self._net.modules()}
        try:
            returned = _as_list(self._net(x, *[None] * n_required))
        except Exception as error:
            raise ValueError(
                f"net failed on an input of shape {list(x.shape)}: {error}. In a spiking policy that input is the "
                "encoder's output: give as net a function from that size to the module, or feed net the "
                "features themselves with encoder='direct'. Those of an image of 36 x 36 or more are a CNN's, unless "
                f"features_extractor_class is FlattenExtractor. {_ONE_TICK}"
            ) from error
        written = {slot: tensor for slot, tensor in held_tensors(self._net).items() if tensor is not before.get(slot)}
        for module, name in written:
            _put(module, name, was[module].get(name, _ABSENT))

        if not isinstance(returned[0], Tensor) or returned[0].shape[:1] != (batch_size,):
            received = list(returned[0].shape) if isinstance(returned[0], Tensor) else type(returned[0]).__name__
            raise ValueError(f"net returned {received} for an input of shape {list(x.shape)}. {_ONE_TICK}")
        if n_required <= len(returned) - 1 <= n_required + n_optional:
            return returned, written
        if n_required:
            raise ValueError(f"net takes {n_required} parts of state, but returns {len(returned) - 1}. {_ONE_TICK}")
        return returned[:1], written

    def _check_state(self) -> None:
        names = {module: name for name, module in self._net.named_modules(prefix="net")}
        in_neurons = {index for (module, _), index in self.index.items() if isinstance(module, snn.SpikingNeuron)}
        for (module, name), index in self.index.items():
            start = getattr(module, name, None)
            if index not in in_neurons and start is not None and torch.as_tensor(start).any():
                raise ValueError(
                    f"{names[module]}.{name} is state and is not zero, but every episode starts from zeros. "
                    "Clear it, or write a Core with an initial_state of its own."
                )

        before = module_contents(self._net)
        has_memory = any(self._charge_shows(charge, level) for level in _INPUT_LEVELS for charge in _CHARGES)
        after = module_contents(self._net)
        if changed := sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name)):
            raise ValueError(
                f"net changes {changed[0].replace('self', 'net', 1)} at each tick, and that cannot be reset for one "
                "env. Keep state in neurons, in tensor attributes with the batch axis first, or in arguments."
            )
        if not has_memory:
            warnings.warn(
                "net has no memory: a tick does not depend on the one before. If its forward calls reset_mem() or "
                "init_leaky(), remove that; the state is reset for you when an episode starts.",
                stacklevel=4,
            )

    def _charge_shows(self, charge: float, input_level: float) -> bool:
        """Whether a tick's output or new state differs between a state of zeros and one filled with ``charge``."""
        x = input_level * self._input(2)
        from_rest, from_charged = (
            tree_leaves(self.step(x, tuple(x.new_full((2, *shape), value) for shape in self.shapes)))
            for value in (0.0, charge)
        )
        pairs = zip(from_rest, from_charged, strict=True)
        return not all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)

    def _input(self, batch_size: int) -> Tensor:
        like = self.like()
        return torch.ones(batch_size, *self._input_shape, dtype=like.dtype, device=like.device)


def _likely_cause(net: nn.Module) -> str:
    """The start of an error, if ``net`` has one of the forms that snntorch's users often bring."""
    for name, module in net.named_modules(prefix="net"):
        norms = [isinstance(part, nn.modules.batchnorm._BatchNorm) and part.bias is None for part in module.children()]
        if isinstance(module, nn.ModuleList) and norms and all(norms):
            return _BATCH_NORM_TT.format(name=name)
    forward = type(net).forward
    has_loop = any(each.opname == "FOR_ITER" for each in dis.get_instructions(forward))
    if has_loop and forward is not nn.Sequential.forward:
        return _TIME_LOOP
    return _NOT_AN_IMAGE if any(isinstance(module, nn.Conv2d) for module in net.modules()) else ""


def state_parameters(net: nn.Module) -> tuple[int, int]:
    """How many arguments ``forward`` needs after the input, and how many more default to ``None``."""
    if isinstance(net, snn.SpikingNeuron):
        return 0, 0
    _, *parameters = inspect.signature(net.forward).parameters.values()
    defaults = [parameter.default for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    return sum(default is inspect.Parameter.empty for default in defaults), sum(d is None for d in defaults)


def _is_cache(slot: Slot) -> bool:
    """Whether snntorch writes this attribute at every tick before it reads it."""
    module, name = slot
    return isinstance(module, snn.SpikingNeuron) and name in ("reset", "spk") and name not in module._buffers


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _put(module: nn.Module, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(module).pop(name, None)
    else:
        setattr(module, name, value)


@contextlib.contextmanager
def _restoring(slots: Iterable[Slot]) -> Iterator[None]:
    before = {slot: getattr(*slot, _ABSENT) for slot in slots}
    try:
        yield
    finally:
        for slot, value in before.items():
            _put(*slot, value)
