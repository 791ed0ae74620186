"""The options that all spiking policies share, and their two sets of defaults."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_stateful._options import as_declared, choose, construct, warn_of_no_effect
from sb3_stateful._values import is_none, plain_number
from sb3_stateful.cores import Core, Decoder, Encoder, SnnTorchCore, SpikingCore
from sb3_stateful.cores.decoders import DECODERS, MembraneDecoder, PopulationDecoder
from sb3_stateful.cores.encoders import ENCODERS, EventEncoder, PopulationEncoder
from sb3_stateful.cores.snntorch_core import needs_shaped_input
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.networks.named_cores import build_core

_CORES: dict[str, type[Core]] = {"spiking": SpikingCore, "snntorch": SnnTorchCore}
_LAYER_OPTIONS = ("hidden_size", "n_layers", "recurrent", "adaptation")

SPIKING_OPTIONS = ("core", "core_kwargs", "encoder", "encoder_kwargs", "decoder", "decoder_kwargs", "ticks")


@dataclasses.dataclass(frozen=True)
class SpikingRecipe:
    """How to build a :class:`SpikingActor`. :class:`SpikingPolicy` documents the users' options."""

    default_ticks: int
    carry_state: bool
    most_populations: float
    """With more features than this, the default encoder is the direct one."""
    layer_defaults: dict[str, Any]
    population_encoder_defaults: dict[str, Any]
    population_decoder_defaults: dict[str, Any]
    core: str | type[Core] = "spiking"
    core_kwargs: dict[str, Any] | None = None
    encoder: str | type[Encoder] | None = None
    encoder_kwargs: dict[str, Any] | None = None
    decoder: str | type[Decoder] = "population"
    decoder_kwargs: dict[str, Any] | None = None
    ticks: int | None = None
    net_arch: Any = None

    def with_options(self, options: dict[str, Any]) -> Self:
        """Apply those of a policy's ``options`` that are about the spiking actor and are not ``None``."""
        names = (*SPIKING_OPTIONS, "carry_state", "net_arch")
        return dataclasses.replace(self, **{k: options[k] for k in names if options.get(k) is not None})

    def reads_images(self, space: spaces.Space) -> bool:
        """Whether the core is an snntorch network that takes the observation in its own shape, and not flat."""
        kwargs = self.core_kwargs or {}
        shape = space.shape or ()
        if (
            len(shape) < 2
            or not issubclass(choose("core", self.core, _CORES, Core), SnnTorchCore)
            or "net" not in kwargs
        ):
            return False
        return kwargs.get("input_shape") is not None or needs_shaped_input(kwargs["net"], spaces.flatdim(space))

    def build(self, input_size: int, output_size: int, space: spaces.Space, widths: Sequence[int] = ()) -> SpikingActor:
        """
        :param space: The observation space, for ``input_range="space"``.
        :param widths: The actor's part of ``net_arch``. ``core_kwargs`` takes precedence over it.
        """
        has_events = is_events(self.encoder)
        ticks = self._ticks_of_events(input_size, space) if has_events else self.ticks or self.default_ticks
        at_a_tick = spaces.Box(0, 1, (space.shape or ())[1:]) if has_events else space
        reads_images = self.reads_images(at_a_tick)
        if reads_images and (input_size != spaces.flatdim(space) or self.encoder in ("population", "rate")):
            raise ValueError(
                "net starts with a convolution, so it must get the image itself. Leave out encoder and "
                "features_extractor_class, or start net with nn.Unflatten."
            )
        encoder = self._build_encoder(int(input_size), ticks, space, reads_images)
        core_class = choose("core", self.core, _CORES, Core)
        core_kwargs = dict(self.core_kwargs or {})
        neuron = self.layer_defaults
        if reads_images:
            core_kwargs["input_shape"] = core_kwargs.get("input_shape") or at_a_tick.shape
        if issubclass(core_class, SpikingCore):
            core_kwargs = as_declared(core_class, core_kwargs)
            if widths and "hidden_size" in core_kwargs and isinstance(self.net_arch, dict):
                warn_of_no_effect("net_arch['pi']", "core_kwargs gives the widths of the spiking layers")
            widths = list(widths) or neuron["hidden_size"]
            repeated = "n_layers" in core_kwargs and len(set(widths)) == 1
            neuron = core_kwargs = neuron | {"hidden_size": widths[0] if repeated else widths} | core_kwargs
        elif "weight_bits" in core_kwargs:
            neuron = neuron | {"weight_bits": core_kwargs["weight_bits"]}
        core = build_core(core_class, encoder.output_size, core_kwargs)

        decoder_class = choose("decoder", self.decoder, DECODERS, Decoder)
        decoder_kwargs = self.decoder_kwargs or {}
        if decoder_class is PopulationDecoder:  # Its neurons are of the same kind as those of the layers.
            inherited = {k: v for k, v in neuron.items() if k not in _LAYER_OPTIONS}
            inherited = {k: _for_any_width(k, v) for k, v in inherited.items()}
            decoder_kwargs = inherited | self.population_decoder_defaults | as_declared(SpikingCore, decoder_kwargs)
        elif decoder_class is MembraneDecoder:
            decoder_kwargs = {"weight_bits": neuron.get("weight_bits")} | decoder_kwargs
        decoder = construct(decoder_class, core.output_size, int(output_size), **decoder_kwargs)
        return SpikingActor(encoder, core, decoder, bool(self.carry_state))

    def _ticks_of_events(self, input_size: int, space: spaces.Space) -> int:
        shape = space.shape or ()
        if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(shape) < 2:
            raise ValueError(
                f"encoder='events' needs a Box or a MultiBinary observation of shape [ticks, ...], but got {space}."
            )
        if input_size != spaces.flatdim(space):
            raise ValueError("encoder='events' must get the observation itself. Leave out features_extractor_class.")
        if self.ticks not in (None, shape[0]):
            raise ValueError(
                f"ticks={self.ticks}, but with encoder='events' the observation's first axis gives {shape[0]}. "
                "Leave out ticks."
            )
        return shape[0]

    def _build_encoder(self, input_size: int, ticks: int, space: spaces.Space, reads_images: bool) -> Encoder:
        kwargs = dict(self.encoder_kwargs or {})
        default = "direct" if reads_images or (input_size > self.most_populations and not kwargs) else "population"
        encoder_class = choose("encoder", default if self.encoder is None else self.encoder, ENCODERS, Encoder)
        if encoder_class is PopulationEncoder:
            kwargs = self.population_encoder_defaults | kwargs
        if isinstance(kwargs.get("input_range"), str) and kwargs["input_range"] == "space":
            flat = spaces.flatten_space(space)
            has_image = any(map(is_image_space, space.values() if isinstance(space, spaces.Dict) else [space]))
            if not isinstance(flat, spaces.Box) or flat.shape != (input_size,) or has_image:
                raise ValueError(
                    "input_range='space' needs the features to be the flattened observation, which those of "
                    "an image or a custom extractor are not. Give input_range=(low, high)."
                )
            kwargs["input_range"] = (flat.low, flat.high)
        elif isinstance(ends := kwargs.get("input_range"), list | tuple):
            kwargs["input_range"] = [plain_number(end) for end in ends]
        return construct(encoder_class, input_size, ticks, **kwargs)


def is_events(encoder: Any) -> bool:
    """Whether that value of the option ``encoder`` takes the observation's first axis for time."""
    return not is_none(encoder) and issubclass(choose("encoder", encoder, ENCODERS, Encoder), EventEncoder)


def _for_any_width(name: str, value: Any) -> Any:
    """Where a neuron's option has a value for each neuron, their mean."""
    if name not in ("beta", "alpha", "threshold") or value is None:
        return value
    values = torch.as_tensor(value, dtype=torch.float64)
    return values.mean().item() if values.numel() > (1 if name == "threshold" else 2) else value


WITH_MEMORY = SpikingRecipe(
    default_ticks=1,
    carry_state=True,
    # A population fires for a 0 too. Past this many features those spikes drown a one-hot input's single 1.
    most_populations=24,
    # One tick gives a field one bit, so fine steps of the input need many fields that overlap.
    population_encoder_defaults={"population_size": 32, "field_width": 0.12},
    # Slow output neurons would blur each action into the next.
    population_decoder_defaults={"beta": 0.2},
    layer_defaults={
        "hidden_size": [128],
        "recurrent": True,
        "beta": (0.1, 0.8),
        "learn_beta": True,
        # A gradient that ignores the reset credits a charge that a spike has spent, and memory is learned far later.
        "detach_reset": False,
    },
)

# Tang et al., arXiv 2010.09635.
POPSAN = SpikingRecipe(
    default_ticks=5,
    carry_state=False,
    most_populations=math.inf,
    population_encoder_defaults={"initial_charge": 0.0},
    population_decoder_defaults={},
    layer_defaults={
        "hidden_size": [256, 256],
        "alpha": 0.5,
        "beta": 0.75,
        "threshold": 0.5,
        "reset_mechanism": "zero",
        "reset_delay": False,
        "surrogate": "rectangular",
    },
)
