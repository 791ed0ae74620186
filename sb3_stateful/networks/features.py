"""From observations to features, for every space that SB3 takes."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from torch import Tensor, nn

from sb3_stateful._options import as_declared
from sb3_stateful.envs.spaces import check_observation_space

Observation = Tensor | dict[str, Tensor]

SMALLEST_CNN_SIDE = 36  # NatureCNN's three convolutions leave nothing of a smaller image.


def default_extractor(space: spaces.Space, normalize_images: bool = True) -> type[BaseFeaturesExtractor]:
    """A CNN for an image that is large enough for one, one extractor per key for a Dict, or else flattening."""
    if isinstance(space, spaces.Dict):
        return DictExtractor
    is_image = is_image_space(space, normalized_image=not normalize_images)
    return NatureCNN if is_image and min((space.shape or ())[1:]) >= SMALLEST_CNN_SIDE else FlattenExtractor


def extractor_options(space: spaces.Space, options: dict[str, Any]) -> dict[str, Any]:
    """A policy's ``options``, with the features extractor filled in from the space if it is not given."""
    check_observation_space(space)
    normalize_images = options.get("normalize_images", True)
    extractor = options.get("features_extractor_class") or default_extractor(space, normalize_images)
    kwargs = as_declared(extractor, options.get("features_extractor_kwargs") or {})
    if extractor is DictExtractor and not normalize_images:
        kwargs["normalized_image"] = True
    return options | {"features_extractor_class": extractor, "features_extractor_kwargs": kwargs}


class Pixels(FlattenExtractor):
    """Flattens an image with its channels first, for a core that gives it its shape back."""


class DictExtractor(BaseFeaturesExtractor):
    """SB3's ``CombinedExtractor``, with its arguments and weight names, but small images are flattened."""

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        parts = observation_space.spaces
        images = [key for key in parts if default_extractor(parts[key], not normalized_image) is NatureCNN]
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

    Of a dict, only the keys in ``space`` are kept.
    """
    if isinstance(space, spaces.Dict):
        return {key: preprocess(obs[key], part, normalize_images) for key, part in space.spaces.items()}
    if space.shape == () and isinstance(space, spaces.Box):
        obs = obs.reshape(-1, 1)
    if isinstance(space, spaces.Discrete):
        return _one_hot(obs, int(space.start), int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        axes = zip(obs.unbind(1), space.start.tolist(), space.nvec.tolist(), strict=True)
        return torch.cat([_one_hot(*axis) for axis in axes], 1)
    return preprocess_obs(obs, space, normalize_images)


def _one_hot(choices: Tensor, start: int, size: int) -> Tensor:
    """torch's own reads the values in Python, which a plan cannot repeat. This checks their range all the same."""
    zeros = torch.zeros(*choices.shape, size, dtype=torch.float32, device=choices.device)
    return zeros.scatter_(-1, (choices.long() - start if start else choices.long()).unsqueeze(-1), 1.0)
