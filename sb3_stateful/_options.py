"""The one place where options are converted and checked, for every algorithm and policy."""

import dataclasses
import difflib
import importlib
import inspect
import typing
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType, UnionType
from typing import Any, TypeVar

import torch
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule, get_device
from torch import nn

from sb3_stateful._values import (
    Rule,
    flag,
    is_none,
    list_of,
    number,
    optional,
    or_schedule,
    plain_number,
    positive_int,
    whole,
)

T = TypeVar("T")

MOST_REPEATS = 10_000
"""The limit of layers and of ticks. Each is a turn of a loop, so a check of memory would come too late."""


def _clip_schedule(rule: Rule) -> Rule:
    return lambda name, value: FloatSchedule(or_schedule(rule)(name, value))


def _train_freq(name: str, value: Any) -> TrainFreq:
    count, unit = value if isinstance(value, list | tuple) and len(value) == 2 else (value, "step")
    if unit not in ("step", "episode", *TrainFrequencyUnit):
        raise ValueError(f"The unit of {name} must be 'step' or 'episode', but got {unit!r}.")
    return TrainFreq(positive_int(name, count), TrainFrequencyUnit(unit))


def _groups(name: str, value: Any) -> bool | list[set[Any]]:
    """Each group becomes a set, because SB3 would save a list as JSON, which turns a tuple's name into a list."""
    if isinstance(value, str) or not isinstance(value, Collection) or getattr(value, "ndim", 1) == 0:
        return flag(name, value)
    if any(isinstance(group, str) or not isinstance(group, Collection) for group in value):
        raise ValueError(f"{name} must be True, False or a list of lists of agents, but got {value!r}.")
    return [set(group) for group in value]


def _net_arch(name: str, value: Any) -> list[int] | dict[str, list[int]]:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping):  # SB3's form before 1.8
        value = value[0]
    widths = list_of(positive_int)
    if isinstance(value, Mapping):
        return {network: widths(f"{name}[{network!r}]", layers) for network, layers in value.items()}
    return widths(name, value)


def _named_in(classes: Mapping[str, Any]) -> Rule:
    """A class, or its name in any case, as a YAML file would give it."""
    by_name = {name.lower(): cls for name, cls in classes.items() if isinstance(cls, type)}

    def rule(name: str, value: Any) -> Any:
        if not callable(cls := by_name.get(value.lower()) if isinstance(value, str) else value):
            raise ValueError(f"{name} must be a class or one of {sorted(by_name)}, but got {value!r}.")
        return cls

    return rule


def _dictionary(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, but got {value!r}.")
    return dict(value)


def _step_count(name: str, value: Any) -> float:
    """It may be infinite, or lie between two steps."""
    count = number(finite=False)(name, value)
    return int(count) if count.is_integer() else count


_SHARE, _NOT_NEGATIVE, _LIMIT = number(0, 1), number(0), number(0, finite=False)

ALGORITHM_OPTIONS: dict[str, Rule] = {
    "learning_rate": or_schedule(_NOT_NEGATIVE),
    "gamma": _SHARE,
    "max_grad_norm": number(0, above=True, finite=False),
    "n_steps": positive_int,
    "batch_size": optional(positive_int),
    "bptt_steps": optional(positive_int),
    "stats_window_size": optional(whole(0)),
    "policy_kwargs": lambda name, value: optional(_dictionary)(name, value) or {},
    "verbose": whole(),
    "tensorboard_log": optional(lambda _, folder: folder),
    "cuda_graphs": flag,
    "device": lambda _, value: get_device(value),
    "seed": optional(whole(0, 2**32 - 1)),
    "firing_rate_coef": lambda name, value: 0.0 if is_none(value) else number()(name, value),
    "target_firing_rate": optional(or_schedule(number(0, 1, above=True))),
    # On policy.
    "n_epochs": positive_int,
    "gae_lambda": _SHARE,
    "clip_range": _clip_schedule(_LIMIT),
    "clip_range_vf": optional(_clip_schedule(number(0, above=True, finite=False))),
    "normalize_advantage": flag,
    "ent_coef": number(),
    "vf_coef": _NOT_NEGATIVE,
    "use_sde": flag,
    "sde_sample_freq": whole(),
    "target_kl": optional(_LIMIT),
    "refresh_states": optional(flag),
    # Off policy.
    "buffer_size": positive_int,
    "learning_starts": _step_count,
    "tau": number(0, 1, above=True),
    "train_freq": _train_freq,
    "gradient_steps": whole(),
    "burn_in": whole(0),
    "logit_penalty": _NOT_NEGATIVE,
    "policy_delay": positive_int,
    "target_policy_noise": _NOT_NEGATIVE,
    "target_noise_clip": _LIMIT,
    "target_update_interval": positive_int,
    "target_entropy": lambda name, value: (
        value if isinstance(value, str) and value == "auto" else number()(name, value)
    ),
    "exploration_fraction": _NOT_NEGATIVE,
    "exploration_initial_eps": _SHARE,
    "exploration_final_eps": _SHARE,
    "double_q": flag,
    # Teams.
    "share_parameters": _groups,
    "centralized_critic": flag,
    "snapshot_share": _SHARE,
    "snapshot_interval": positive_int,
    "n_snapshots": positive_int,
    "fixed_agents": optional(_dictionary),
}

CALL_OPTIONS: dict[str, Rule] = {
    "total_timesteps": _step_count,
    "eval_freq": _step_count,
    "log_interval": optional(whole()),
    "n_eval_episodes": whole(0),
    "reward_threshold": optional(number(finite=False)),
} | dict.fromkeys(
    (
        *("reset_num_timesteps", "progress_bar", "use_masking", "force_reset", "exact_match", "truncate_last_traj"),
        *("deterministic", "render", "return_episode_rewards", "warn"),
    ),
    flag,
)

POLICY_FLAGS = (
    *("shared_lstm", "enable_critic_lstm", "share_features_extractor", "normalize_images", "ortho_init"),
    *("use_sde", "full_std", "use_expln", "squash_output", "skip_connection"),
    *("normalize_observations", "normalize_values"),
)
POLICY_OPTIONS: dict[str, Rule] = {
    "net_arch": optional(_net_arch),
    "activation_fn": _named_in({name: getattr(nn, name) for name in nn.modules.activation.__all__}),
    "optimizer_class": _named_in(vars(torch.optim)),
    "log_std_init": number(),
    "lstm_hidden_size": optional(positive_int),
    "n_lstm_layers": optional(whole(1, MOST_REPEATS)),
    "ticks": optional(whole(1, MOST_REPEATS)),
    "carry_state": optional(flag),
    "n_critics": positive_int,
    "clip_mean": number(finite=False),
    **dict.fromkeys(POLICY_FLAGS, flag),
    **{
        f"{part}_kwargs": optional(_dictionary)
        for part in ("core", "lstm", "encoder", "decoder", "features_extractor", "optimizer")
    },
}


def converted(options: Mapping[str, Any], rules: Mapping[str, Rule]) -> dict[str, Any]:
    """``options``, with each that has a rule put through it."""
    return {name: rules[name](name, value) if name in rules else value for name, value in options.items()}


def call_options(**options: Any) -> list[Any]:
    """The converted arguments of a call such as ``learn`` or ``evaluate_policy``, in the order given."""
    return list(converted(options, CALL_OPTIONS).values())


def as_declared(cls: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the arguments for a core, an extractor or an optimiser by the types that its signature declares.

    Ranges are the class's own to check.
    """
    parameters = inspect.signature(cls).parameters
    return {
        name: _as_types(name, value, _declared_types(parameters[name])) if name in parameters else value
        for name, value in options.items()
    }


def _declared_types(parameter: inspect.Parameter) -> set[Any]:
    def leaves(annotation: Any) -> set[Any]:
        is_compound = typing.get_origin(annotation) in (UnionType, typing.Union, Sequence, list, tuple)
        return set().union(*map(leaves, typing.get_args(annotation))) if is_compound else {annotation}

    declared = {kind for kind in leaves(parameter.annotation) if kind in (bool, int, float, str, type(None))}
    return declared | {type(parameter.default)}


def _as_types(name: str, value: Any, types: set[Any]) -> Any:
    if name in ("n_layers", "activation_fn") and not is_none(value):
        return POLICY_OPTIONS["n_lstm_layers" if name == "n_layers" else name](name, value)
    if str in types or not types & {bool, int, float}:
        return value
    if is_none(value):
        return None
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_as_types(name, part, types) for part in value)
    if not types & {int, float}:
        return flag(name, value)
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(real := plain_number(value), str):
        raise ValueError(f"{name} must be a number, but got {value!r}.")
    return int(real) if float not in types and isinstance(real, float) and real.is_integer() else real


def construct(cls: type[T], *args: Any, **options: Any) -> T:
    """``cls(*args, **options)`` with the options converted, and an error that lists the valid ones if one is not."""
    parameters = inspect.signature(cls).parameters.values()
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        reject_unknown(cls.__name__, options, option_names(cls)[len(args) :])
    return cls(*args, **as_declared(cls, options))


def choose(name: str, value: Any, named: Mapping[str, type[T]], base: type[T]) -> type[T]:
    """Resolve an option that is one of the names in ``named``, or a subclass of ``base``."""
    if isinstance(value, str) and value.lower() in named:
        return named[value.lower()]
    if isinstance(value, type) and issubclass(value, base):
        return value
    received = f"an instance of {type(value).__name__}" if isinstance(value, base) else repr(value)
    raise ValueError(
        f"{name} must be one of {list(named)} or a subclass of {base.__name__}, but got {received}. "
        f"Give the class itself, and its arguments in {name}_kwargs."
    )


def describe_unknown(owner: str, option: str, known: Collection[str]) -> str:
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(str(option), known, 1))
    return f"{owner} has no option {option!r}.{hint} Its options are {sorted(known)}."


def reject_unknown(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Raise if any of the options ``given`` is not ``known``, and suggest the nearest one."""
    for option in given:
        if option not in known:
            raise ValueError(describe_unknown(owner, option, known))


def warn_of_no_effect(name: str, reason: str) -> None:
    warnings.warn(f"{name} has no effect, because {reason}.", stacklevel=4)


def option_names(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that ``function``, or a class, takes by keyword."""
    parameters = inspect.signature(function).parameters.values()
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [parameter.name for parameter in parameters if parameter.kind in by_name]


@dataclasses.dataclass(frozen=True)
class ByPolicy:
    """A default that is SB3's for a policy without memory, and another for one with it."""

    without_memory: Any
    with_memory: Any

    def __repr__(self) -> str:
        return f"by_policy({self.without_memory!r}, {self.with_memory!r})"


by_policy: Callable[[Any, Any], Any] = ByPolicy


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``base`` with ``changes``. A dict within them replaces only the entries that it names."""
    result = dict(base)
    for name, value in changes.items():
        are_dicts = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        result[name] = merged(base[name], value) if are_dicts else value
    return result


def option_defaults(cls: type) -> dict[str, Any]:
    """The default of each argument of ``cls``, or of a base class to which it passes arguments on.

    Where it depends on the policy, this is the one without memory.
    """
    defaults: dict[str, Any] = {}
    for base in (base for base in cls.mro() if "__init__" in vars(base)):
        parameters = inspect.signature(vars(base)["__init__"]).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty} | defaults
        if "unknown" in parameters:  # Our algorithms collect under this name the arguments that they refuse.
            break
    return {name: value.without_memory if isinstance(value, ByPolicy) else value for name, value in defaults.items()}


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This feature needs {module.partition(".")[0]}. Run: pip install "sb3-stateful[{extra}]"'
        ) from error
