"""Taking the weights of PPO, MaskablePPO and RecurrentPPO to mean the same networks built from our parts."""

import re
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

_LSTM_WEIGHT = re.compile(r"^lstm_(actor|critic)\.(\w+)_l(\d+)$")


def translate_parameters(parameters: dict[str, Any], policy: Any) -> dict[str, Any]:
    """Turn the ``get_parameters`` of PPO, MaskablePPO or RecurrentPPO into ``policy``'s. Ours pass unchanged."""
    theirs = parameters.get("policy", {})
    is_stock = "value_net.weight" in theirs and not any(
        name.startswith(("format_version", "actor_core.")) for name in theirs
    )
    if not (is_stock and hasattr(policy, "value_net")):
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


def _with_one_logit_per_bit(parameters: dict[str, Any], policy: Any) -> dict[str, Any]:
    """MaskablePPO has logits for off and on. Ours is their difference, whose gradient is that of the second."""

    def of_on(moments: dict[str, Any]) -> dict[str, Any]:
        return {key: x[1::2].clone() if isinstance(x, Tensor) and x.ndim else x for key, x in moments.items()}

    weights = dict(parameters["policy"])
    names = [name for name, _ in policy.named_parameters()]
    head = [name for name in names if name.startswith("action_net.")]
    converted = parameters | {"policy": weights | {name: weights[name][1::2] - weights[name][::2] for name in head}}
    if (optimizer := parameters.get("policy.optimizer")) is not None:
        ids = [optimizer["param_groups"][0]["params"][names.index(name)] for name in head]
        state = {each: of_on(moments) if each in ids else moments for each, moments in optimizer["state"].items()}
        converted["policy.optimizer"] = optimizer | {"state": state}
    return converted


def _reordered(optimizer: dict[str, Any], names: list[str], policy: Any) -> dict[str, Any]:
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
