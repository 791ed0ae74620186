"""A categorical distribution over the legal actions only."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Categorical, constraints, register_kl


class MaskedCategorical(Categorical):
    """A ``torch.distributions.Categorical`` in which some actions are illegal.

    An illegal action has probability exactly 0 and its logit has gradient exactly 0, whatever that logit
    is. Half-precision logits are worked on, and results given, in float32.

    :param logits: ``[..., n_actions]``
    :param mask: True or 1 where an action is legal, as a tensor, an array or a list. Its last axis is
        ``n_actions``, and it broadcasts over the others. ``None`` allows every action.
    :param validate_args: ``False`` skips the checks of values, which wait for a GPU. The mask must then
        allow an action in every row.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"logits": constraints.real_vector}  # type: ignore[misc]

    def __init__(self, logits: Tensor, mask: Any = None, validate_args: bool | None = None) -> None:
        if not isinstance(logits, Tensor) or logits.dtype not in (torch.float32, torch.float64):
            logits = torch.as_tensor(logits).float()
        if mask is not None:
            mask = torch.as_tensor(mask, device=logits.device)
            if validate_args is not False:
                _check_mask(mask, logits.shape)
            logits = torch.where(mask.bool(), logits, -math.inf)
        # Categorical.__init__ normalises by a slower route, so its three attributes are set here.
        self.logits = self._param = logits.log_softmax(-1)
        self._num_events = logits.shape[-1]
        super(Categorical, self).__init__(logits.shape[:-1], validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "MaskedCategorical":
        return MaskedCategorical(self.logits.expand(*batch_shape, -1), validate_args=self._validate_args)

    def entropy(self) -> Tensor:
        log_probs = _finite(self.logits)
        return -torch.linalg.vecdot(log_probs.exp(), log_probs)


@register_kl(MaskedCategorical, MaskedCategorical)
def _kl_divergence(p: MaskedCategorical, q: MaskedCategorical) -> Tensor:
    divergence = (p.probs * (_finite(p.logits) - _finite(q.logits))).sum(-1)
    return divergence.masked_fill((q.logits.isneginf() & ~p.logits.isneginf()).any(-1), math.inf)


def _finite(log_probs: Tensor) -> Tensor:
    """Replace -inf before it is multiplied by a probability of 0, which would give NaN in either pass."""
    return log_probs.nan_to_num(math.nan, neginf=0)


def _check_mask(mask: Tensor, shape: torch.Size) -> None:
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or mask.shape[-1:] != shape[-1:] or any(m not in (1, n) for m, n in sizes):
        hint = " It looks transposed." if mask.shape == shape[::-1] else ""
        raise ValueError(
            f"The mask has shape {tuple(mask.shape)} but the logits have shape {tuple(shape)}.{hint} "
            "Give one entry for each action, on the last axis."
        )
    if (odd := (mask != 0) & (mask != 1)).any():
        raise ValueError(describe_non_binary("The mask", mask[odd][0].item()))
    if (empty := ~mask.bool().any(-1).flatten()).any():
        raise ValueError(
            f"Row {int(empty.nonzero()[0])} has no legal action: its mask is all False. Allow at least one."
        )


def describe_non_binary(subject: str, value: float) -> str:
    hint = " An additive mask of 0 and -inf must be converted: pass `mask == 0`." if value < 0 else ""
    return f"{subject} must hold only 0 and 1, or False and True, but holds {value}.{hint}"
