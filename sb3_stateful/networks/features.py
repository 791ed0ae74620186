"""From observations to features, for every space that SB3 takes."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space, is_image_space_channels_first
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from sb3_stateful._options import as_declared, warn_of_no_effect
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.plans.memory import needs_usual_layout

Observation = Tensor | dict[str, Tensor]

SMALLEST_CNN_SIDE = 36  # NatureCNN's three convolutions leave nothing of a smaller image.
_NEED_USUAL_LAYOUT: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def default_extractor(space: spaces.Space, normalize_images: bool = True) -> type[BaseFeaturesExtractor]:
    """A CNN for an image that is large enough for one, one extractor per key for a Dict, or else flattening."""
    if isinstance(space, spaces.Dict):
        return DictExtractor
    is_image = is_image_space(space, normalized_image=not normalize_images)
    return NatureCNN if is_image and min((space.shape or ())[1:]) >= SMALLEST_CNN_SIDE else FlattenExtractor


def has_only_small_images(observed: list[spaces.Space]) -> bool:
    images = [channels_first(part) for space in observed for part in parts_of(space).values() if is_image_space(part)]
    return bool(images) and NatureCNN not in map(default_extractor, images)


class Extraction(NamedTuple):
    """How observations of one space become features."""

    space: Any
    extractor_class: Any
    kwargs: dict[str, Any]
    normalize_images: bool
    only_flattens: bool

    @classmethod
    def of(cls, space: spaces.Space, chosen: Any, kwargs: dict[str, Any], normalize_images: bool) -> "Extraction":
        """:param chosen: The user's class of extractor, or ``None`` for the one that suits the space."""
        extractor = chosen or default_extractor(channels_first(space), normalize_images)
        kwargs = as_declared(extractor, kwargs)
        if not normalize_images and issubclass(extractor, NatureCNN | CombinedExtractor | DictExtractor):
            kwargs["normalized_image"] = True
        kinds = {default_extractor(part, normalize_images) for part in parts_of(channels_first(space)).values()}
        only_flattens = extractor is FlattenExtractor or (chosen is None and NatureCNN not in kinds)
        if only_flattens and kwargs.keys() - {"normalized_image"}:
            warn_of_no_effect("features_extractor_kwargs", f"an observation of {space} is only flattened")
        return cls(space, extractor, kwargs, normalize_images, only_flattens)

    @property
    def shown(self) -> spaces.Space:
        """The space as the extractor gets it. Any that does more than flatten gets images with their channels first."""
        return self.space if self.only_flattens else channels_first(self.space)

    def build(self) -> BaseFeaturesExtractor:
        if self.only_flattens:
            return DictExtractor(self.space, 0) if isinstance(self.space, spaces.Dict) else FlattenExtractor(self.space)
        return self.extractor_class(self.shown, **self.kwargs)

    def laid_out(self, obs: Any, extractor: nn.Module) -> Any:
        """The same values, with each image in the order of memory in which ``extractor`` will get it.

        Images are best moved while they are bytes. The CPU's convolutions want each pixel's channels side by side.
        """

        def lay_out(part: Tensor, space: spaces.Space) -> Tensor:
            return part if _is_channels_last(space) else _in_layout_for(extractor, part)

        return obs if self.only_flattens else _map_parts(lay_out, obs, self.space)

    def features(self, extractor: nn.Module, obs: Any) -> Tensor:
        """Give ``extractor`` preprocessed observations as it takes them: floats, of its own keys alone."""

        def arrange(part: Tensor, space: spaces.Space) -> Tensor:
            if self.only_flattens:
                return part.float()
            return _in_layout_for(extractor, part.float().movedim(3, 1) if _is_channels_last(space) else part.float())

        try:
            return extractor(_map_parts(arrange, obs, self.space))
        except RuntimeError as error:  # The layout changes no value, but code that calls view may need the usual one.
            if not needs_usual_layout(error) or extractor in _NEED_USUAL_LAYOUT:
                raise
        _NEED_USUAL_LAYOUT.add(extractor)
        return self.features(extractor, obs)


def _map_parts(function: Callable[[Tensor, spaces.Space], Tensor], obs: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _map_parts(function, obs[key], part) for key, part in space.items()}
    return function(obs, space)


def _in_layout_for(extractor: nn.Module, part: Tensor) -> Tensor:
    if part.ndim != 4 or torch.compiler.is_compiling():
        return part
    if extractor in _NEED_USUAL_LAYOUT:
        return part.clone(memory_format=torch.contiguous_format)  # With one channel, contiguous() would do nothing.
    return part.to(memory_format=torch.channels_last) if part.is_cpu else part


def _is_channels_last(space: Any) -> bool:
    return is_image_space(space) and not is_image_space_channels_first(space)


def channels_first(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, channels_first(part)) for key, part in space.items()])
    return spaces.Box(0, 255, np.roll(space.shape or (), 1).tolist(), np.uint8) if _is_channels_last(space) else space


class Pixels(FlattenExtractor):
    """Flattens an image with its channels first, for a core that gives it its shape back."""


class DictExtractor(BaseFeaturesExtractor):
    """SB3's ``CombinedExtractor``, with its arguments and weight names, but small images are flattened.

    :param cnn_output_dim: With 0, all images are.
    """

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        parts = observation_space.spaces
        images = [key for key in parts if default_extractor(parts[key], not normalized_image) is NatureCNN]
        images = images if cnn_output_dim else []
        sizes = (cnn_output_dim if key in images else get_flattened_obs_dim(parts[key]) for key in parts)
        super().__init__(observation_space, int(sum(sizes)))
        self.extractors = nn.ModuleDict(
            {key: NatureCNN(parts[key], cnn_output_dim, normalized_image) for key in images}
        )
        self._keys = list(parts)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return torch.cat(
            [
                self.extractors[key](part) if key in self.extractors else part.reshape(part.shape[0], -1)
                for key, part in ((key, observations[key]) for key in self._keys)
            ],
            dim=1,
        )


def preprocess(obs: Any, space: spaces.Space, normalize_images: bool) -> Any:
    """SB3's preprocessing, which here also takes discrete spaces that do not start at 0.

    Of a dict, only the keys in ``space`` are kept. A Box keeps its dtype, so that a normaliser sees every bit.
    """
    if isinstance(space, spaces.Dict):
        return {key: preprocess(obs[key], part, normalize_images) for key, part in space.spaces.items()}
    if space.shape == () and isinstance(space, spaces.Box):
        obs = obs.reshape(-1, 1)
    if isinstance(space, spaces.Discrete):
        return one_hot(obs, int(space.start), int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        axes = zip(obs.unbind(1), space.start.tolist(), space.nvec.tolist(), strict=True)
        return torch.cat([one_hot(*axis) for axis in axes], 1)
    if not (normalize_images and is_image_space(space)):
        return obs
    is_one_pass = obs.dtype is torch.uint8 and not torch.compiler.is_compiling()
    return (obs if is_one_pass else obs.float()) / 255


def one_hot(choices: Tensor, start: int, size: int) -> Tensor:
    """torch's own reads the values in Python, which a plan cannot repeat. This checks their range all the same."""
    zeros = torch.zeros(*choices.shape, size, dtype=torch.float32, device=choices.device)
    return zeros.scatter_(-1, (choices.long() - start if start else choices.long()).unsqueeze(-1), 1.0)
