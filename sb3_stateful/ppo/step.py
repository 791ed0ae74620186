"""A clipped optimiser step that a non-finite loss or gradient cannot get through."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from sb3_stateful.ppo.ranks import Ranks


def guarded_step(optimizer: Optimizer, loss: Tensor, max_grad_norm: float, ranks: Ranks) -> Tensor:
    """Backpropagate ``loss``, clip and step. Return 1 if the step had to be skipped, and 0 if not."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        parameter.grad = None
    loss.backward()
    loss = ranks.sum_gradients(parameters, loss.detach())
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
    skipped = (norm + loss).isfinite().logical_not().float()
    excess = ((norm + 1e-6) / max_grad_norm).clamp(min=1)

    if all(group.get("fused") for group in optimizer.param_groups):
        # GradScaler's protocol: a fused optimiser divides and skips by itself, so no GPU is waited for.
        vars(optimizer).update(grad_scale=excess, found_inf=skipped)
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
    elif not skipped:
        torch._foreach_div_(gradients, excess)
        optimizer.step()
    return skipped
