"""Taking sb3-contrib's policy names, classes and weights to mean the same networks built from our cores."""

import re
from typing import Any

import torch
from sb3_contrib.common.recurrent import policies as contrib
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_stateful.policies.recurrent import MASKING_OFF, RecurrentPolicy

_CLASSES = (
    contrib.RecurrentActorCriticPolicy,
    contrib.RecurrentActorCriticCnnPolicy,
    contrib.RecurrentMultiInputActorCriticPolicy,
)
_LSTM_WEIGHT = re.compile(r"^lstm_(actor|critic)\.(\w+)_l(\d+)$")


def translate(
    policy_class: type[BasePolicy], policy_kwargs: dict[str, Any], is_image: bool
) -> tuple[type[RecurrentPolicy], dict[str, Any]]:
    """Return our policy class and its options for ``policy_class``, or say why there is none."""
    if isinstance(policy_class, type) and issubclass(policy_class, RecurrentPolicy):
        return policy_class, policy_kwargs
    if policy_class in _CLASSES:
        # RecurrentPolicy picks the same extractors from the space, but for MlpLstmPolicy on an image.
        flattens = is_image and policy_class is contrib.RecurrentActorCriticPolicy
        return RecurrentPolicy, ({"features_extractor_class": FlattenExtractor} if flattens else {}) | policy_kwargs
    name = getattr(policy_class, "__name__", repr(policy_class))
    if isinstance(policy_class, type) and issubclass(policy_class, contrib.RecurrentActorCriticPolicy):
        raise ValueError(
            f"{name} subclasses sb3-contrib's LSTM policy, whose methods StatefulPPO does not call, so its "
            "changes would be lost. Subclass sb3_stateful.RecurrentPolicy instead, or give it your network as "
            "policy_kwargs=dict(core=YourCore) or dict(features_extractor_class=YourExtractor)."
        )
    raise ValueError(
        f"StatefulPPO trains a RecurrentPolicy or a SpikingPolicy, but got {name}. For a policy without memory, "
        "use RecurrentPolicy with policy_kwargs=dict(core='mlp'), or the algorithm that this one is made for."
    )


def translate_parameters(parameters: dict[str, Any], policy: RecurrentPolicy) -> dict[str, Any]:
    """Turn what RecurrentPPO's ``get_parameters`` gives into the same for ``policy``. Ours pass unchanged."""
    theirs = parameters.get("policy", {})
    if not any(map(_LSTM_WEIGHT.match, theirs)):
        return parameters
    weights = {_LSTM_WEIGHT.sub(r"\1_core.layers.\3.\2", name): value for name, value in theirs.items()}
    # These weights were trained to act without masks, even where the observation holds one.
    added = {"format_version": policy.format_version, "masking": torch.tensor(MASKING_OFF)}
    translated = parameters | {"policy": weights | added}
    if "policy.optimizer" in parameters:
        translated["policy.optimizer"] = _reordered(parameters["policy.optimizer"], list(weights), policy)
    return translated


def _reordered(optimizer: dict[str, Any], names: list[str], policy: RecurrentPolicy) -> dict[str, Any]:
    """An optimiser knows its parameters by position, and sb3-contrib builds its LSTMs last."""
    ours = dict(policy.named_parameters(remove_duplicate=False))
    in_their_order = dict.fromkeys(ours[name] for name in names if name in ours)
    group, *other_groups = optimizer["param_groups"]
    if other_groups or not len(group["params"]) == len(in_their_order) == len(set(ours.values())):
        raise ValueError(
            "The saved sb3-contrib policy does not have this policy's layers, or its optimiser was replaced. "
            "Build the model with the policy_kwargs that it was saved with, or give set_parameters only "
            "{'policy': weights}, with exact_match=False."
        )
    saved_ids = dict(zip(in_their_order, group["params"], strict=True))
    return optimizer | {"param_groups": [group | {"params": [saved_ids[each] for each in policy.parameters()]}]}
