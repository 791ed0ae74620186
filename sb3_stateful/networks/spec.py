"""What ``policy_kwargs`` mean, for every policy under every algorithm."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from sb3_stateful._options import POLICY_OPTIONS, as_declared, converted, reject_unknown, warn_of_no_effect
from sb3_stateful._values import plain_number
from sb3_stateful.cores import Core
from sb3_stateful.networks.features import Pixels, extractor_options
from sb3_stateful.networks.named_cores import build_core
from sb3_stateful.networks.spiking import SpikingRecipe


class NetworkSpec:
    """A policy's options, converted and checked, and the parts of networks that they describe.

    :param known: The options that the policy takes. ``owner`` names it in the error for any other.
    :param spiking: The defaults of a spiking actor, if the policy has one. ``core`` and ``core_kwargs`` then describe
        that actor alone, and the critic's core is an LSTM.
    """

    def __init__(
        self, owner: str, options: Mapping[str, Any], known: Collection[str], spiking: SpikingRecipe | None = None
    ) -> None:
        reject_unknown(owner, options, known)
        self.options = options = converted(options, POLICY_OPTIONS)
        self.spiking = None if spiking is None else spiking.with_options(options)
        self._core = "lstm" if spiking else options.get("core", "lstm")
        self._core_kwargs = _core_kwargs(options, {} if spiking else options.get("core_kwargs") or {})
        if spiking and options.get("skip_connection"):
            raise ValueError("A spiking actor has no layers after its core for skip_connection to feed. Leave it out.")
        if "lr" in (options.get("optimizer_kwargs") or {}):
            warn_of_no_effect("optimizer_kwargs['lr']", "the algorithm's learning_rate replaces it")

    def layers(self, *names: str, default: Sequence[int] = ()) -> list[int]:
        """The widths that ``net_arch`` gives the first of these networks that it names."""
        net_arch = self.options.get("net_arch")
        if isinstance(net_arch, dict):
            return next((net_arch[name] for name in names if name in net_arch), list(default))
        return list(default if net_arch is None else net_arch)

    def check_networks(self, *names: str) -> None:
        """Raise if ``net_arch`` names a network that is not one of these."""
        if isinstance(net_arch := self.options.get("net_arch"), dict):
            reject_unknown("net_arch", net_arch, names)

    def for_sb3(self, space: spaces.Space, names: Collection[str]) -> dict[str, Any]:
        """The options that one of SB3's policies takes, by ``names``, with the features extractor for ``space``."""
        options = {name: value for name, value in self.options.items() if name in names}
        if options.get("optimizer_kwargs"):
            options["optimizer_kwargs"] = self._optimizer()[1]
        return extractor_options(space, options)

    def actor_extractor(self, space: spaces.Space) -> dict[str, Any]:
        """The options that hand the pixels to a spiking network that convolves them itself, if the actor has one."""
        is_chosen = self.options.get("features_extractor_class") is not None
        if is_chosen or self.spiking is None or not self.spiking.reads_images(space):
            return {}
        return {"features_extractor_class": Pixels, "features_extractor_kwargs": {}}

    def core(self, input_size: int) -> Core:
        """A critic's core, or that of an actor that does not spike."""
        return build_core(self._core, input_size, self._core_kwargs)

    def actor_core(self, input_size: int, n_outputs: int, space: spaces.Space) -> Core:
        """A spiking actor gives the ``n_outputs`` itself. Any other core needs a head."""
        if self.spiking is None:
            return self.core(input_size)
        return self.spiking.build(input_size, n_outputs, space, self.layers("pi"))

    def optimizer(
        self, parameters: Iterable[nn.Parameter], learning_rate: float, defaults: Mapping[str, Any] | None = None
    ) -> torch.optim.Optimizer:
        """Adam is fused unless its options rule that out: one call then replaces a dozen per parameter."""
        optimizer_class, options = self._optimizer()
        is_adam = optimizer_class in (torch.optim.Adam, torch.optim.AdamW)
        fused = {"fused": True} if is_adam and not {"foreach", "differentiable"} & options.keys() else {}
        return optimizer_class(parameters, **{"lr": learning_rate, **fused, **(defaults or {}), **options})

    def _optimizer(self) -> tuple[Any, dict[str, Any]]:
        optimizer_class = self.options.get("optimizer_class", torch.optim.Adam)
        return optimizer_class, as_declared(optimizer_class, self.options.get("optimizer_kwargs") or {})


def _core_kwargs(options: Mapping[str, Any], core_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """``core_kwargs`` with the options that have a second name, from when the core was always an LSTM."""
    merged = dict(core_kwargs)
    sizes = {"hidden_size": options.get("lstm_hidden_size"), "n_layers": options.get("n_lstm_layers")}
    for name, value in ((options.get("lstm_kwargs") or {}) | sizes).items():
        if value is not None and plain_number(merged.setdefault(name, value)) != plain_number(value):
            raise ValueError(
                f"The core's {name} is given twice: {merged[name]!r} in core_kwargs, and {value!r} under "
                "sb3-contrib's name for it. Keep one."
            )
    return merged
