"""Which ``VecNormalize`` statistics go into an exported file."""

import warnings
from typing import Any, Literal

from gymnasium.spaces import flatdim
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful.envs.normalization import Normalizer, flat_normalizer, statistics_of, trained_statistics
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.networks.actor import Model, policy_of

Normalization = VecNormalize | Literal[False] | None


def check_normalization(vec_normalize: Any) -> None:
    if not (vec_normalize is None or vec_normalize is False or isinstance(vec_normalize, VecNormalize)):
        raise ValueError(
            f"vec_normalize must be a VecNormalize or False, but got {vec_normalize!r}. "
            "Pass model.get_vec_normalize_env(), or VecNormalize.load(path, env)."
        )


def is_team(model: Model) -> bool:
    return hasattr(policy_of(model), "team")


def normalizer_of(model: Model, vec_normalize: Normalization, space: Any) -> Normalizer | None:
    """The statistics that were given, or else the model's, for an observation of ``space`` once it is flattened."""
    policy = policy_of(model)
    if vec_normalize is None and policy is model:
        raise ValueError(
            "A policy does not know how its observations were normalised. Export the model itself, or give "
            "vec_normalize=<the wrapper it was trained under> or vec_normalize=False."
        )
    statistics = trained_statistics(model) if vec_normalize is None else statistics_of(vec_normalize or None)
    if statistics == {} and not is_team(model):
        raise ValueError(
            "This model was trained under VecNormalize, but its file lacks the statistics. Give "
            "vec_normalize=<that wrapper>, or vec_normalize=False to do without."
        )
    is_stock_off_policy = isinstance(model, OffPolicyAlgorithm) and not is_team(model)
    if vec_normalize is None and is_stock_off_policy and model.env is None:
        warnings.warn(
            f"A loaded {type(model).__name__} does not know whether it was trained under VecNormalize. If it was, give "
            "vec_normalize=<that wrapper>, and if not, vec_normalize=False.",
            stacklevel=4,
        )
    sizes = {key: flatdim(part) for key, part in parts_of(policy.observation_space).items()}
    if any(sizes.get(key) != each.mean.size for key, each in (statistics or {}).items()):
        shapes = [each.mean.shape for each in (statistics or {}).values()]
        raise ValueError(
            f"vec_normalize has statistics for observations of shapes {shapes}, but the model observes "
            f"{policy.observation_space}. Give the VecNormalize that the model was trained with."
        )
    return flat_normalizer(statistics, space, policy.team.n_features if is_team(model) else flatdim(space))
