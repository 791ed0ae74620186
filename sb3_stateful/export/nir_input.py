"""The way from an observation to a direct encoder's output, as one scale and shift."""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_stateful._options import import_extra
from sb3_stateful.cores.chain import Chain
from sb3_stateful.envs.normalization import Normalizer
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.export.nir_nodes import Stage, linear_node, refusal
from sb3_stateful.networks.actor import Actor
from sb3_stateful.networks.features import Pixels
from sb3_stateful.networks.normalizer import RunningScale

_FAR = 2.0**20  # A probe this far from zero loses none of the scale to rounding.


def input_stages(actor: Actor, normalizer: Normalizer | None, is_team: bool, shape: tuple[int, ...]) -> list[Stage]:
    """:param normalizer: A team's applies to the features, and a single agent's to the flattened observation.
    :param shape: The shape in which the first layer takes its input.
    """
    scale, shift = _preprocessing(actor)
    if normalizer is not None:
        mean, std, limit = normalizer
        if np.isfinite(limit).any():
            warnings.warn(
                "NIR cannot clip, so the file differs from predict for an observation that VecNormalize clips, at "
                f"{limit.min():g} deviations. To be exact, train with clip_obs=np.inf, or normalize_observations=True.",
                stacklevel=3,
            )
        scale, shift = scale / std, (shift - mean) / std if is_team else shift - scale * mean / std
    core = actor.core
    # A team keeps its statistics and its extractor in chains, and all that Pixels does is reorder.
    while isinstance(core, Chain):
        if isinstance(core.before, RunningScale):
            factor, mean = core.before.scale.numpy(), core.before.mean.numpy()
            scale, shift = scale * factor, (shift - mean) * factor
        elif not isinstance(core.before, nn.Identity):
            if not isinstance(extractor := getattr(core.before, "net", None), Pixels):
                raise _no_node_for(type(extractor).__name__)
            scale, shift = core.before(torch.tensor(np.stack([scale, shift]))).numpy()
        core = core.core  # type: ignore[assignment]
    if not shift.any():
        return [] if (scale == 1).all() else [Stage(import_extra("nir", "nir").Scale(scale.reshape(shape)))]
    if len(shape) > 1:
        raise refusal("the observation", "no node shifts an image; train without normalising it.")
    return [Stage(linear_node(np.diag(scale), shift))]


def _preprocessing(actor: Actor) -> tuple[np.ndarray, np.ndarray]:
    """What the policy does to each entry of the flattened observation, which is found by trying."""
    space = copy.deepcopy(actor.observation_space)
    space.seed(0)
    parts, sample = parts_of(space), space.sample()
    is_box = np.concatenate([np.full(spaces.flatdim(part), isinstance(part, spaces.Box)) for part in parts.values()])

    def features(fill: float | None) -> np.ndarray:
        def batch(part: spaces.Space, value: Any) -> Tensor:
            is_filled = fill is not None and isinstance(part, spaces.Box)
            return torch.tensor(np.full(part.shape or (), fill, np.float32) if is_filled else np.array(value))[None]

        by_key = {key: batch(part, sample if key is None else sample[key]) for key, part in parts.items()}
        return actor.features(by_key.get(None, by_key))[0].numpy()

    at_zero = features(0)
    if at_zero.shape == is_box.shape:
        scale, shift = np.where(is_box, (features(_FAR) - at_zero) / _FAR, 1), np.where(is_box, at_zero, 0)
        if np.allclose(features(None), scale * spaces.flatten(space, sample) + shift, rtol=1e-3, atol=1e-3):
            return scale.astype(np.float32), shift.astype(np.float32)
    raise _no_node_for("this one")


def _no_node_for(extractor: str) -> ValueError:
    return refusal(
        "features_extractor_class",
        f"{extractor} does more than flatten; train with FlattenExtractor, or with a convolutional snntorch network.",
    )
