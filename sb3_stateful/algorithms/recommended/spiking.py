"""The recommended spiking actor: narrow, pruned, and made only of what NIR has."""

from gymnasium import spaces

from sb3_stateful._options import Kwargs
from sb3_stateful._values import flag, rule
from sb3_stateful.algorithms.recommended.task import Settings, Task
from sb3_stateful.cores import SpikingCore
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.masking.parts import sizes_of

_NEURONS = {
    "reset_mechanism": "zero",
    "reset_delay": False,
    "beta": (0.0, 0.7),
    "surrogate": "sigmoid",
    "surrogate_width": 0.25,
}
_WIDTH_FOR_BOX = 56
_WIDEST = 128
_LEAST_INPUTS = 4
_HIDDEN_FAN_IN = 24
_RECURRENT_FAN_IN = 8
_OF_OTHER_INPUTS = {"features_extractor_class", "encoder_kwargs"}


def spiking_settings(task: Task) -> Settings:
    """An actor whose core or widths the user has chosen is not pruned."""
    given = task.options
    options: Settings = {} if given.keys() & {"encoder", "encoder_kwargs"} else {"encoder": "direct"}
    if "decoder" not in given:
        options |= {"decoder": "membrane", "decoder_kwargs": {"beta": 0.2}}
    if given.get("core", "spiking") not in ("spiking", SpikingCore):
        return {"policy_kwargs": options}
    if _has_own_widths(given):
        return {"policy_kwargs": options | {"core_kwargs": _NEURONS}}
    options["core_kwargs"] = _NEURONS | {"hidden_size": _widths(task)}
    return {"policy_kwargs": options} | ({"target_fan_in": _fan_in(task)} if task.is_continuous else {})


def _has_own_widths(given: Settings) -> bool:
    net_arch = given.get("net_arch", {})
    has_layers = bool(_core_kwargs(given).keys() & {"hidden_size", "n_layers"})
    return has_layers or not isinstance(net_arch, dict) or "pi" in net_arch


def _widths(task: Task) -> list[int]:
    if task.is_continuous:
        return [_WIDTH_FOR_BOX] * 2
    # A symbol that is to be remembered needs neurons of its own.
    parts = parts_of(task.observation_space).values()
    for_inputs = sum(spaces.flatdim(part) * (4 if isinstance(part, spaces.Box) else 10) for part in parts)
    return [min(max(for_inputs, 8 * sum(sizes_of(task.action_space))), _WIDEST)]


def _fan_in(task: Task) -> list[float | None]:
    """A number that comes in costs as much as a dozen synapses from a neuron. One-hot inputs and spikes are cheap."""
    given = task.options
    parts = parts_of(task.observation_space).values()
    are_numbers = all(isinstance(part, spaces.Box) and len(part.shape) < 2 for part in parts)
    come_as_they_are = given.get("encoder", "direct") == "direct" and not given.keys() & _OF_OTHER_INPUTS
    of_inputs = max(spaces.flatdim(task.observation_space) // 3, _LEAST_INPUTS)
    recurrent = [_RECURRENT_FAN_IN] * flag("recurrent", _core_kwargs(given).get("recurrent", True))
    return [of_inputs if are_numbers and come_as_they_are else None, *recurrent, _HIDDEN_FAN_IN, *recurrent]


def _core_kwargs(given: Settings) -> Settings:
    return rule(Kwargs)("core_kwargs", given.get("core_kwargs"))
