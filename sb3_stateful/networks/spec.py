"""What ``policy_kwargs`` mean, for every policy under every algorithm."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from torch import nn

from sb3_stateful._options import as_declared, merged, reject_unknown, warn_of_no_effect
from sb3_stateful._values import is_none, plain_number
from sb3_stateful.cores import Core
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.masking.layout import is_mask_key
from sb3_stateful.networks.features import Extraction, Pixels, channels_first
from sb3_stateful.networks.named_cores import build_core, default_core_kwargs
from sb3_stateful.networks.normalizer import ObservationNormalizer
from sb3_stateful.networks.options import PolicyOptions, Role
from sb3_stateful.networks.sets import SetExtractor, sets_in
from sb3_stateful.networks.spiking import SpikingRecipe, is_events

_FOR_EVENTS = {"features_extractor_class": FlattenExtractor, "normalize_images": False, "normalize_observations": False}


class NetworkSpec:
    """A policy's options, checked and over its role's defaults, and the parts of networks that they describe.

    :param known: The options that the policy takes. ``owner`` names it in the error for any other.
    :param spiking: The defaults of a spiking actor, if the policy has one. ``core`` and ``core_kwargs`` then describe
        that actor alone, and the critic's core is an LSTM.
    """

    def __init__(
        self, owner: str, given: Mapping[str, Any], known: Collection[str], role: Role, spiking: SpikingRecipe | None
    ) -> None:
        reject_unknown(owner, given, known)
        self.given = PolicyOptions.read(owner, {name: x for name, x in given.items() if not is_none(x)}).given
        self._critic = "qf" if role.critic == "q" else "vf"
        defaults = dict(role.defaults)
        core_defaults = defaults.pop("core_kwargs", {})
        self._default_layers = self._by_network(defaults.pop("net_arch", {}))
        if spiking is not None and is_events(self.given.get("encoder")):
            defaults |= _FOR_EVENTS
        self.options = options = PolicyOptions.read(owner, merged(defaults, self.given))
        self._refuse_what_cannot_work(role)
        self._layers = None if options.net_arch is None else self._by_network(options.net_arch)
        self.spiking = None if spiking is None else spiking.with_options(options.given)
        self._core = "lstm" if spiking else options.core
        self._core_kwargs = default_core_kwargs(self._core, core_defaults) | _core_kwargs(options, bool(spiking))

    def _refuse_what_cannot_work(self, role: Role) -> None:
        options = self.options
        for name, reason in role.refused().items():
            if value := self.given.get(name):
                shown = name if isinstance(value, dict) else f"{name}={value!r}"
                raise ValueError(f"This algorithm does not take {shown}, because {reason}.")
        if isinstance(options.net_arch, dict):
            reject_unknown("net_arch", options.net_arch, ("pi", "vf", "qf") if role.critic else ("pi",))
        if options.entities and options.features_extractor_class is not None:
            raise ValueError(
                "entities chooses the features extractor. Leave out features_extractor_class, or entities."
            )
        if options.shared_lstm and options.enable_critic_lstm:
            raise ValueError("shared_lstm=True needs enable_critic_lstm=False: the critic can use only one core.")
        if options.squash_output and not options.use_sde:
            raise ValueError("squash_output=True needs gSDE. Pass use_sde=True to the algorithm.")
        if "lr" in (options.optimizer_kwargs or {}):
            warn_of_no_effect("optimizer_kwargs['lr']", "the algorithm's learning_rate replaces it")

    def _by_network(self, net_arch: Any) -> dict[str, list[int]]:
        """A critic's layers may go under either of SB3's names."""
        if not isinstance(net_arch, dict):
            return {"actor": net_arch, "critic": net_arch}
        other = "vf" if self._critic == "qf" else "qf"
        if {"vf", "qf"} <= net_arch.keys():
            warn_of_no_effect(f"net_arch[{other!r}]", f"net_arch[{self._critic!r}] gives the critic's layers")
        names = [("pi", "actor"), (other, "critic"), (self._critic, "critic")]
        return {network: net_arch[name] for name, network in names if name in net_arch}

    def layers(self, network: str, extraction: Extraction) -> list[int]:
        """The hidden widths of the ``"actor"`` or the ``"critic"``. With no word of them at all, they are SB3's."""
        if self._layers is None and not self._default_layers:
            return [] if extraction.extractor_class is NatureCNN else [64, 64]
        return (self._default_layers | (self._layers or {})).get(network, [])

    def extraction(self, space: spaces.Space, for_actor: bool = False, is_state: bool = False) -> Extraction:
        """How features come from ``space``. A spiking actor that convolves an image itself gets the pixels."""
        options = self.options
        sets = {} if is_state else sets_in(space, options.entities)
        if sets and (for_actor or not options.critic_extractor_class):
            kwargs = options.features_extractor_kwargs | {"entities": sets}
            return Extraction.of(space, SetExtractor, kwargs, options.normalize_images)
        if is_state or (options.critic_extractor_class and not for_actor):
            return Extraction.of(space, options.critic_extractor_class, {}, options.normalize_images)
        is_free = for_actor and options.features_extractor_class is None
        if is_free and self.spiking is not None and self.spiking.reads_images(channels_first(space)):
            return Extraction.of(space, Pixels, {}, options.normalize_images)
        chosen = options.features_extractor_class, options.features_extractor_kwargs
        return Extraction.of(space, *chosen, options.normalize_images)

    def check_keys(self, observed: list[spaces.Space]) -> None:
        """In a game, the agents may have different keys, and each that an option names must be someone's."""
        keys = [key for space in observed for key in parts_of(space)]
        if self.options.entities and not any(keys):
            raise ValueError("entities names keys, so the observation must be a Dict. Put the rows under a key of one.")
        for name in ("critic_only_keys", "normalize_observations", "entities"):
            if isinstance(named := getattr(self.options, name), list | dict) and not set(named) <= set(keys):
                raise ValueError(
                    f"{name} names {list(named)}, but the observation's keys are {list(filter(None, keys))}."
                )

    def normalizes(self, key: Any, space: spaces.Space) -> bool:
        """Whether that part of an observation gets running statistics."""
        if key is not None and key in self.options.entities.values():
            return False
        if isinstance(chosen := self.options.normalize_observations, list):
            return key in chosen
        is_scaled = self.options.normalize_images and is_image_space(space)
        return bool(chosen) and isinstance(space, spaces.Box) and not is_mask_key(key) and not is_scaled

    def normalizer(self, tracked: Mapping[Any, np.ndarray], *args: Any, **kwargs: Any) -> ObservationNormalizer:
        return ObservationNormalizer(tracked, self.options.normalize_observations == "continuous", *args, **kwargs)

    def core(self, input_size: int) -> Core:
        """A critic's core, or that of an actor that does not spike."""
        return build_core(self._core, input_size, self._core_kwargs)

    def actor_core(self, input_size: int, n_outputs: int, extraction: Extraction) -> Core:
        """A spiking actor gives the ``n_outputs`` itself. Any other core needs layers after it."""
        if self.spiking is None:
            return self.core(input_size)
        return self.spiking.build(input_size, n_outputs, extraction.shown, (self._layers or {}).get("actor", ()))

    def optimizer(
        self, parameters: Iterable[nn.Parameter], learning_rate: float, adam_defaults: Mapping[str, Any]
    ) -> torch.optim.Optimizer:
        """Adam is fused unless its options rule that out: one call then replaces a dozen per parameter."""
        cls = self.options.optimizer_class
        given = self.options.optimizer_kwargs
        options = adam_defaults if given is None and cls is torch.optim.Adam else as_declared(cls, given or {})
        is_fused = cls in (torch.optim.Adam, torch.optim.AdamW) and not {"foreach", "differentiable"} & options.keys()
        return cls(parameters, **{"lr": learning_rate, **({"fused": True} if is_fused else {}), **options})


def _core_kwargs(options: PolicyOptions, is_spiking: bool) -> dict[str, Any]:
    """``core_kwargs`` with the options that sb3-contrib has for its LSTM."""
    kwargs = {} if is_spiking else dict(options.core_kwargs)
    sizes = {"hidden_size": options.lstm_hidden_size, "n_layers": options.n_lstm_layers}
    for name, value in (options.lstm_kwargs | sizes).items():
        if value is not None and plain_number(kwargs.setdefault(name, value)) != plain_number(value):
            raise ValueError(
                f"The core's {name} is given twice: {kwargs[name]!r} in core_kwargs, and {value!r} under "
                "sb3-contrib's name for it. Keep one."
            )
    return kwargs
