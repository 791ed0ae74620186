"""What ``policy`` and ``policy_kwargs`` mean for a team's networks."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from sb3_stateful._options import positive_int, reject_unknown
from sb3_stateful.cores import Core
from sb3_stateful.cores.chain import Chain
from sb3_stateful.maddpg.features import Extractor, needs_extractor
from sb3_stateful.policies.named_cores import activation_class, build_core, merged_core_kwargs
from sb3_stateful.policies.set_up import make_optimizer
from sb3_stateful.policies.spiking_recipe import SPIKING_OPTIONS, WITH_MEMORY

_COMMON = (
    "net_arch",
    "activation_fn",
    "features_extractor_class",
    "features_extractor_kwargs",
    "optimizer_class",
    "optimizer_kwargs",
)
_MEMORY = ("lstm_hidden_size", "n_lstm_layers", "lstm_kwargs", "enable_critic_lstm")
_OPTIONS = {
    "MlpPolicy": _COMMON,
    "RecurrentPolicy": (*_COMMON, *_MEMORY, "core", "core_kwargs"),
    "SpikingPolicy": (*_COMMON, *_MEMORY, *SPIKING_OPTIONS, "carry_state"),
}
_DEFAULT_LAYERS = {"MlpPolicy": [64, 64], "RecurrentPolicy": [64], "SpikingPolicy": []}
_DEFAULT_CRITIC_LAYERS = [64, 64]


class Architecture:
    """Builds the parts of actors and critics. :class:`MADDPG` documents the options.

    :param name: ``"MlpPolicy"``, ``"RecurrentPolicy"`` or ``"SpikingPolicy"``.
    """

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        reject_unknown(f"Under MADDPG, {name}", options, _OPTIONS[name])
        self.name, self.options = name, options
        self.activation = activation_class(options.get("activation_fn", nn.SiLU))
        net_arch = options.get("net_arch")
        layers = (
            {} if net_arch is None else net_arch if isinstance(net_arch, dict) else {"pi": net_arch, "qf": net_arch}
        )
        reject_unknown("net_arch", layers, ("pi", "qf", "vf"))
        self.actor_layers = _widths(layers.get("pi", _DEFAULT_LAYERS[name]))
        self.critic_layers = _widths(layers.get("qf", layers.get("vf", _DEFAULT_CRITIC_LAYERS)))

        spiking, width = name == "SpikingPolicy", options.get("lstm_hidden_size")
        # SpikingPolicy's own core options describe its actor alone.
        self._core = "lstm" if spiking else options.get("core", "lstm")
        self._core_kwargs = merged_core_kwargs(
            None if spiking else options.get("core_kwargs"),
            options.get("lstm_kwargs"),
            hidden_size=64 if spiking and width is None else width,
            n_layers=options.get("n_lstm_layers"),
        )

    @property
    def head_layers(self) -> list[int] | None:
        """The actor's layers after its core, or ``None`` if the core itself gives the outputs."""
        return None if self.name == "SpikingPolicy" else self.actor_layers

    def has_actor_core(self, space: spaces.Space) -> bool:
        return self.name != "MlpPolicy" or needs_extractor(space, self.options)

    def actor_core(self, space: spaces.Space, n_outputs: int) -> Core:
        """Everything of an actor that cannot be stacked. It reads the agent's flattened observation."""
        extractor = Extractor(space, self.options) if needs_extractor(space, self.options) else None
        n_inputs = spaces.flatdim(space)
        n_features = n_inputs if extractor is None else extractor.features_dim
        core: Core | None = None
        if self.name == "SpikingPolicy":
            core = WITH_MEMORY.with_options(self.options).build(n_features, n_outputs, space, self.actor_layers)
        elif self.name == "RecurrentPolicy":
            core = build_core(self._core, n_features, self._core_kwargs)
        if extractor is None and core is not None:
            return core
        return Chain(n_inputs, extractor, core, None, n_features if core is None else core.output_size)

    def critic_core(self, input_size: int) -> Core:
        return build_core(self._core, input_size, self._core_kwargs)

    def optimizer(self, module: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
        optimizer_class = self.options.get("optimizer_class", torch.optim.Adam)
        options = self.options.get("optimizer_kwargs") or {}
        return make_optimizer(optimizer_class, module.parameters(), learning_rate, options)


def _widths(layers: Sequence[int]) -> list[int]:
    return [positive_int("Each width in net_arch", size) for size in layers]
