"""The format version in a policy's ``state_dict``, where stock algorithms save and load it too."""

from typing import Any

import torch
from torch import nn

from sb3_stateful._files import FORMAT_VERSION, check_format_version


def stamp_format_version(policy: nn.Module) -> None:
    """Like every buffer of ours it is a float, so that two ``state_dict``s can be averaged in place."""
    policy.register_buffer("format_version", torch.tensor(float(FORMAT_VERSION)))
    policy.register_load_state_dict_pre_hook(_upgrade_weights)


def _upgrade_weights(policy: nn.Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch hands this hook a copy of the dict, so the caller's stays as it was."""
    if (version := weights.get(f"{prefix}format_version")) is None:
        # These may be a stock policy's weights. What only ours have then stays as it is.
        weights |= {
            prefix + name: buffer
            for name, buffer in policy.named_buffers(recurse=False)
            if prefix + name not in weights
        }
        return
    check_format_version(float(version))
    weights[f"{prefix}format_version"] = torch.tensor(float(FORMAT_VERSION))
    if version == 1 and weights.get(f"{prefix}masking") == 2:  # That was format 1's value for "switched off".
        weights[f"{prefix}masking"] = torch.tensor(-1.0)
