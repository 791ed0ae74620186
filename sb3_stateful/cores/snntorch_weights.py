"""Making the ``state_dict`` of snntorch's neurons fit for arithmetic, such as averaging two of them in place."""

from collections.abc import Iterator
from typing import Any

import snntorch as snn
from torch import Tensor, nn

from sb3_stateful.cores.snntorch_state import neurons_in

_RESET_CODE = "reset_mechanism_val"
"""An integer that names the reset mechanism. It is a setting, so an average of it means nothing."""
_SECOND_V = "recurrent.V"
"""The same tensor as a one-to-one neuron's ``V``, so an update in place would be applied to it twice."""


def make_state_dict_averageable(core: nn.Module) -> None:
    """Keep every key, but give each entry of a neuron a float tensor of its own.

    The hooks are on ``core``, so the network inside it still has snntorch's own ``state_dict``.
    """
    for neuron in neurons_in(core):
        for name, buffer in neuron.named_buffers(recurse=False):
            if name != _RESET_CODE and not buffer.is_floating_point():  # snn.Leaky(beta=1) holds an integer.
                buffer.data = buffer.float()
    core.register_state_dict_post_hook(_hand_out_copies)
    core.register_load_state_dict_pre_hook(_ignore_copies)


def _hand_out_copies(core: nn.Module, state_dict: dict[str, Tensor], prefix: str, _: Any) -> None:
    for path, _ in _neurons(core, prefix):
        state_dict[path + _RESET_CODE] = state_dict[path + _RESET_CODE].float()
        if path + _SECOND_V in state_dict:
            state_dict[path + _SECOND_V] = state_dict[path + _SECOND_V].clone()


def _ignore_copies(core: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for path, neuron in _neurons(core, prefix):
        state_dict[path + _RESET_CODE] = neuron.get_buffer(_RESET_CODE)
        if path + _SECOND_V in state_dict and path + "V" in state_dict:
            state_dict[path + _SECOND_V] = state_dict[path + "V"]


def _neurons(core: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Each neuron, with the prefix of its keys."""
    modules = core.named_modules(remove_duplicate=False)
    return ((f"{prefix}{name}.", module) for name, module in modules if isinstance(module, snn.SpikingNeuron))
