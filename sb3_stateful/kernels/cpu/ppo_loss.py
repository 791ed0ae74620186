"""PPO's loss and its gradient in one pass over the rows, where torch makes forty calls."""

import math
from typing import Any

import torch
from torch import Tensor

from sb3_stateful.kernels.cpu.jit import Array, kernel, view, zeros
from sb3_stateful.kernels.first_order import first_order
from sb3_stateful.kernels.tape import run


@kernel
def _evaluate(outputs: Any, targets: Any, settings: Any, terms: Array, gradients: Array) -> None:
    log_prob, entropy, values = outputs
    old_log_prob, old_values, returns, advantages, weights = targets
    clip_range, clip_range_vf, ent_coef, vf_coef = settings[0], settings[1], settings[2], settings[3]
    policy_loss = value_loss = entropy_loss = divergence = clipped = distance = 0.0
    for i in range(len(weights)):
        weight = weights[i]
        if weight == 0:
            continue
        log_ratio = float(log_prob[i] - old_log_prob[i])
        ratio = math.exp(log_ratio)
        is_clipped = abs(ratio - 1) > clip_range
        if is_clipped and (ratio - 1) * advantages[i] > 0:
            policy_loss -= weight * advantages[i] * (1 + math.copysign(clip_range, ratio - 1))
        else:
            gradients[0, i] = -weight * advantages[i] * ratio
            policy_loss += gradients[0, i]

        change = values[i] - old_values[i]
        if abs(change) > clip_range_vf:
            error = old_values[i] + math.copysign(clip_range_vf, change) - returns[i]
        else:
            error = values[i] - returns[i]
            gradients[2, i] = 2 * vf_coef * weight * error
        value_loss += weight * error * error

        entropy_loss -= weight * entropy[i]
        gradients[1, i] = -ent_coef * weight
        divergence += weight * (ratio - 1 - log_ratio)
        clipped += weight * is_clipped
        distance += weight * abs(log_ratio)
    loss = policy_loss + vf_coef * value_loss + ent_coef * entropy_loss
    for k, term in enumerate((loss, policy_loss, value_loss, entropy_loss, divergence, clipped, distance)):
        terms[k] = term


class FusedLoss(torch.autograd.Function):
    """Takes and returns what the reference, ``algorithms.ppo_loss.reference_loss``, does."""

    @staticmethod
    def forward(ctx: Any, log_prob: Tensor, entropy: Tensor, values: Tensor, targets: Any, settings: Any) -> Any:
        outputs = (log_prob, entropy, values)
        shapes = [tensor.shape for tensor in (*outputs, *targets)]
        if values.ndim != 1 or len(set(shapes)) > 1:
            raise ValueError(
                "Each output and target must hold one entry per row, but their shapes are "
                f"{[list(shape) for shape in shapes]}. Flatten them to [T * B]."
            )
        terms = zeros(7)
        ctx.gradients = zeros(3, len(values))
        settings = view(torch.as_tensor(settings, dtype=torch.float64))
        run(_evaluate, tuple(map(view, outputs)), tuple(map(view, targets)), settings, terms, ctx.gradients)
        ctx.set_materialize_grads(False)
        all_terms = torch.from_numpy(terms)
        ctx.mark_non_differentiable(all_terms)
        return torch.from_numpy(terms[:1].reshape(())), all_terms

    @staticmethod
    @first_order
    def backward(ctx: Any, d_loss: Tensor, _: None) -> Any:
        return *(torch.from_numpy(ctx.gradients) * d_loss), None, None
