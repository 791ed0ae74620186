"""Taking SB3's and sb3-contrib's policy classes and weights to mean the same networks built from our parts."""

import re
import warnings
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib.common.maskable import policies as maskable
from sb3_contrib.common.recurrent import policies as contrib
from stable_baselines3.common import policies as sb3
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from torch import Tensor, nn

from sb3_stateful._values import flag
from sb3_stateful.compat.recurrent_ppo import RecurrentPPOInterface
from sb3_stateful.networks.features import SMALLEST_CNN_SIDE, default_extractor

# Each has the classes for vectors, for images and for Dicts.
_RECURRENT = (
    contrib.RecurrentActorCriticPolicy,
    contrib.RecurrentActorCriticCnnPolicy,
    contrib.RecurrentMultiInputActorCriticPolicy,
)
_STOCK = (sb3.ActorCriticPolicy, sb3.ActorCriticCnnPolicy, sb3.MultiInputActorCriticPolicy)
MASKABLE = (
    maskable.MaskableActorCriticPolicy,
    maskable.MaskableActorCriticCnnPolicy,
    maskable.MaskableMultiInputActorCriticPolicy,
)
FEED_FORWARD = (*_STOCK, *MASKABLE)
_FOR_VECTORS, _FOR_IMAGES, _ = zip(_RECURRENT, _STOCK, MASKABLE, strict=True)
_LSTM_WEIGHT = re.compile(r"^lstm_(actor|critic)\.(\w+)_l(\d+)$")


def translate(policy_class: Any, policy_kwargs: dict[str, Any], space: spaces.Space) -> dict[str, Any] | None:
    """The options with which our policy is ``policy_class``, or ``None`` if that is already one of ours."""
    if isinstance(policy_class, type) and issubclass(policy_class, RecurrentPPOInterface):
        return None
    if policy_class in (*_RECURRENT, *FEED_FORWARD):
        if policy_class in _FOR_IMAGES and "features_extractor_class" not in policy_kwargs:
            _check_gets_a_cnn(space, flag("normalize_images", policy_kwargs.get("normalize_images", True)))
        # Our policies pick the same extractors from the space, but for an MLP policy on an image.
        flattens = len(space.shape or ()) == 3 and policy_class in _FOR_VECTORS
        return ({"features_extractor_class": FlattenExtractor} if flattens else {}) | policy_kwargs
    name = getattr(policy_class, "__name__", repr(policy_class))
    if isinstance(policy_class, type) and issubclass(policy_class, contrib.RecurrentActorCriticPolicy):
        raise ValueError(
            f"{name} subclasses sb3-contrib's LSTM policy, whose methods StatefulPPO does not call, so its "
            "changes would be lost. Subclass sb3_stateful.RecurrentPolicy instead, or give it your network as "
            "policy_kwargs=dict(core=YourCore) or dict(features_extractor_class=YourExtractor)."
        )
    raise ValueError(
        f"StatefulPPO trains a RecurrentPolicy, a SpikingPolicy or a FeedForwardPolicy, but got {name}, whose methods "
        "it would not call. Subclass one of those, give 'MlpPolicy' your network as a features_extractor_class, or use "
        "the algorithm that this policy is made for."
    )


def _check_gets_a_cnn(space: spaces.Space, normalize_images: bool) -> None:
    if isinstance(space, spaces.Dict) or default_extractor(space, normalize_images) is NatureCNN:
        return
    if len(shape := space.shape or ()) == 3 and sorted(shape)[1] >= SMALLEST_CNN_SIDE:
        raise ValueError(
            f"A CNN policy takes uint8 images in [0, 255], but the observation is {space}. For images that are already "
            "scaled, put the channels first and pass policy_kwargs=dict(normalize_images=False)."
        )
    warnings.warn(
        f"The observation, {space}, is not an image of at least {SMALLEST_CNN_SIDE} x {SMALLEST_CNN_SIDE}, so this "
        "CNN policy flattens it. Choose an MLP policy, or give a features_extractor_class.",
        stacklevel=2,
    )


def translate_parameters(parameters: dict[str, Any], policy: nn.Module) -> dict[str, Any]:
    """Turn the ``get_parameters`` of PPO, MaskablePPO or RecurrentPPO into ``policy``'s. Ours pass unchanged."""
    theirs = parameters.get("policy", {})
    is_stock = "value_net.weight" in theirs and not any(
        name.startswith(("format_version", "actor_core.")) for name in theirs
    )
    if not (is_stock and isinstance(policy, RecurrentPPOInterface)):
        return parameters
    weights = {_LSTM_WEIGHT.sub(r"\1_core.layers.\3.\2", name): value for name, value in theirs.items()}
    if not any(name.startswith("pi_features_extractor.") for name in weights):  # SB3 before 1.7 had one name for it.
        shared = {name: value for name, value in weights.items() if name.startswith("features_extractor.")}
        weights |= {f"{network}_{name}": value for network in ("pi", "vf") for name, value in shared.items()}
    # These weights were trained to act without masks, even where the observation holds one.
    added = {"format_version": policy.format_version, "masking": torch.tensor(-1.0)}
    translated = parameters | {"policy": weights | added}
    if "policy.optimizer" in parameters:
        translated["policy.optimizer"] = _reordered(parameters["policy.optimizer"], list(weights), policy)
    is_binary = isinstance(policy.action_space, spaces.MultiBinary)
    if is_binary and len(weights.get("action_net.bias", ())) == 2 * spaces.flatdim(policy.action_space):
        return _with_one_logit_per_bit(translated, policy)
    return translated


def _with_one_logit_per_bit(parameters: dict[str, Any], policy: nn.Module) -> dict[str, Any]:
    """MaskablePPO has logits for off and on. Ours is their difference, whose gradient is that of the second."""

    def of_on(moments: dict[str, Any]) -> dict[str, Any]:
        return {key: x[1::2].clone() if isinstance(x, Tensor) and x.ndim else x for key, x in moments.items()}

    weights, names = dict(parameters["policy"]), [name for name, _ in policy.named_parameters()]
    head = [name for name in names if name.startswith("action_net.")]
    converted = parameters | {"policy": weights | {name: weights[name][1::2] - weights[name][::2] for name in head}}
    if (optimizer := parameters.get("policy.optimizer")) is not None:
        ids = [optimizer["param_groups"][0]["params"][names.index(name)] for name in head]
        state = {each: of_on(moments) if each in ids else moments for each, moments in optimizer["state"].items()}
        converted["policy.optimizer"] = optimizer | {"state": state}
    return converted


def _reordered(optimizer: dict[str, Any], names: list[str], policy: nn.Module) -> dict[str, Any]:
    """An optimiser knows its parameters by position, and sb3-contrib builds its LSTMs last."""
    ours = dict(policy.named_parameters(remove_duplicate=False))
    in_their_order = dict.fromkeys(ours[name] for name in names if name in ours)
    group, *other_groups = optimizer["param_groups"]
    if other_groups or not len(group["params"]) == len(in_their_order) == len(set(ours.values())):
        raise ValueError(
            "The saved policy does not have this policy's layers, or its optimiser was replaced. "
            "Build the model with the policy_kwargs that it was saved with, or give set_parameters only "
            "{'policy': weights}, with exact_match=False."
        )
    saved_ids = dict(zip(in_their_order, group["params"], strict=True))
    return optimizer | {"param_groups": [group | {"params": [saved_ids[each] for each in policy.parameters()]}]}
