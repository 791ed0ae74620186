"""An algorithm's arguments as one typed object, whose fields are also the model's attributes."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag
from stable_baselines3.common.utils import get_device

from sb3_stateful._options import KwargsByAgent, Options, warn_of_no_effect
from sb3_stateful._values import Bound, Flag, Maybe, Natural, Number, Scheduled, Share, Whole

LearningRate = Scheduled[Annotated[Number, Field(ge=0)]]
GradientLimit = Annotated[Bound, Field(gt=0)]
_FanIn = Annotated[Number, Field(ge=1)]
_ByLayer = Annotated[_FanIn, Tag("one")] | Annotated[list[Maybe[_FanIn]], Tag("list")]


def _kind_of(value: Any) -> str:
    return "list" if np.iterable(value) and not isinstance(value, str) else "one"


def _as_sets(groups: Any) -> Any:
    """Each group becomes a set, which a file pickles. JSON would turn an agent's name that is a tuple into a list."""
    if isinstance(groups, str) or not isinstance(groups, Collection) or getattr(groups, "ndim", 1) == 0:
        return groups
    if any(isinstance(group, str) or not isinstance(group, Collection) for group in groups):
        raise ValueError("must be True, False or a list of lists of agents")
    return [set(group) for group in groups]


Groups = Annotated[Flag | list[set[Any]], BeforeValidator(_as_sets)]

# The options that only take effect while the model is built, and how to change each afterwards.
_OF_THE_NETWORKS = ("policy_kwargs", "centralized_critic", "use_sde", "share_parameters")
_FIXED = dict.fromkeys(_OF_THE_NETWORKS, "build a new model") | {"seed": "call set_random_seed"}
_FIXED |= dict.fromkeys(("buffer_size", "device", "stats_window_size"), "give it to load")


class Config(Options):
    """What every algorithm takes. The algorithms describe the fields."""

    positional: ClassVar[Sequence[str]]
    """The arguments that may be given by position, after the policy and the env, in SB3's order."""
    without_memory: ClassVar[dict[str, Any]] = {}
    """The defaults that differ for a :class:`FeedForwardPolicy`."""

    firing_rate_coef: Annotated[Maybe[Number], AfterValidator(lambda weight: weight or 0.0)] = 0.0
    target_firing_rate: Maybe[Scheduled[Annotated[Share, Field(gt=0)]]] = None
    target_fan_in: Maybe[Annotated[_ByLayer, Discriminator(_kind_of)]] = None
    cuda_graphs: Flag = False
    stats_window_size: Maybe[Natural] = 100
    tensorboard_log: Maybe[Any] = None
    policy_kwargs: KwargsByAgent = {}
    verbose: Whole = 0
    seed: Maybe[Annotated[Natural, Field(lt=2**32)]] = None
    device: Annotated[Any, AfterValidator(get_device)] = "auto"

    @classmethod
    def signature(cls) -> inspect.Signature:
        """That of the algorithm's constructor."""
        by_name = (name for name, field in cls.model_fields.items() if name not in cls.positional and field.repr)
        kind = inspect.Parameter
        parameters = [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in ("self", "policy", "env")]
        defaults = {name: None if field.default == {} else field.default for name, field in cls.model_fields.items()}
        defaults["_init_setup_model"] = True
        parameters += [kind(name, kind.POSITIONAL_OR_KEYWORD, default=defaults[name]) for name in cls.positional]
        parameters += [kind(name, kind.KEYWORD_ONLY, default=defaults[name]) for name in by_name]
        return inspect.Signature(parameters)


class GameOptions(Options):
    share_parameters: Groups = False
    fixed_agents: Maybe[dict[Any, Any]] = None


class Option:
    """A field of a model's ``config``, as an attribute of the model.

    :param read: From the model and the field to the value in use, where that is derived.
    """

    def __init__(self, read: Callable[[Any, Any], Any] | None = None, name: str = "") -> None:
        self._read = read
        self._name = name

    def __set_name__(self, _: type, name: str) -> None:
        self._name = self._name or name

    def __get__(self, model: Any, _: type | None = None) -> Any:
        if model is None:
            return self
        value = getattr(model.config, self._name)
        return value if self._read is None else self._read(model, value)

    def __set__(self, model: Any, value: Any) -> None:
        name = self._name
        before = model.config.model_copy()
        setattr(model.config, name, value)
        if "policy" not in vars(model):
            return
        try:
            if name in _FIXED and getattr(model.config, name) != getattr(before, name):
                warn_of_no_effect(f"Changing {name}", f"the model is already built. To change it, {_FIXED[name]}")
            model._option_changed(name)
        except Exception:
            model.config = before
            raise
        if name in _OF_THE_NETWORKS:  # A file must describe the networks that it holds.
            model.config = before
