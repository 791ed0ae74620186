"""The distributions that heads give. Each is made for one batch, so none keeps a graph on the policy.

Arguments are not validated, since that waits for a GPU.
"""

import math
from typing import Any

import torch
from stable_baselines3.common import distributions as sb3
from torch import Tensor, nn

from sb3_stateful.masking.categorical import MaskedCategorical

_MOST_PADDING = 4


@sb3.Distribution.register
class Distribution:
    """Those of SB3's methods that a batch's distribution needs. Its actions are a network's, one row for each input."""

    sample: Any
    mode: Any

    def log_prob(self, actions: Tensor) -> Tensor | None:
        return None

    def entropy(self) -> Tensor | None:
        return None

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()


class Choices(Distribution):
    """Masked choices for Discrete, MultiDiscrete and MultiBinary actions, each axis counted from 0.

    :param masks: bool ``[N, width]``, with a legal choice on every axis.
    :param group_sizes: From :func:`grouped`. A group is padded to its largest axis, so that one distribution serves it.
    :param has_axes: False for a Discrete space, whose actions are ``[N]``.
    """

    def __init__(self, logits: Tensor, masks: Tensor | None, group_sizes: list[list[int]], has_axes: bool) -> None:
        self._group_sizes = group_sizes
        self._has_axes = has_axes
        by_group = self._by_group(logits, -math.inf)
        legal = [None] * len(by_group) if masks is None else self._by_group(masks, False)
        self.groups = [MaskedCategorical(*pair, validate_args=False) for pair in zip(by_group, legal, strict=True)]
        """Each is ``[N, n_axes, largest size]``, or ``[N, n]`` for a Discrete space."""
        self.distribution = self.groups[0] if len(by_group) == 1 else self.groups

    def _by_group(self, flat: Tensor, filler: float) -> list[Tensor]:
        if not self._has_axes:
            return [flat]
        columns = flat.split([sum(sizes) for sizes in self._group_sizes], 1)
        return [_padded(part, sizes, filler) for part, sizes in zip(columns, self._group_sizes, strict=True)]

    @property
    def probs(self) -> Tensor:
        """``[N, width]``, laid out as a mask is."""
        return self._unpadded([group.probs for group in self.groups])

    def _unpadded(self, by_group: list[Tensor]) -> Tensor:
        if not self._has_axes:
            return by_group[0]
        pairs = zip(by_group, self._group_sizes, strict=True)
        return torch.cat([group[:, axis, :size] for group, sizes in pairs for axis, size in enumerate(sizes)], 1)

    def _summed(self, by_group: list[Tensor]) -> Tensor:
        return torch.cat(by_group, 1).sum(1) if self._has_axes else by_group[0]

    def _joined(self, by_group: list[Tensor]) -> Tensor:
        return by_group[0] if len(by_group) == 1 else torch.cat(by_group, 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        choices = actions.long().reshape(-1, sum(map(len, self._group_sizes)))
        if not self._has_axes:
            return self.groups[0].logits.gather(1, choices).squeeze(1)
        pairs = zip(self.groups, choices.split([len(sizes) for sizes in self._group_sizes], 1), strict=True)
        return self._summed([group.logits.gather(2, chosen.unsqueeze(2)).squeeze(2) for group, chosen in pairs])

    def entropy(self) -> Tensor:
        return self._summed([group.entropy() for group in self.groups])

    def sample(self) -> Tensor:
        # The action is the first of several exponential clocks to ring, and an illegal action's never does.
        # That is what torch.multinomial does, but its checks would wait for a GPU.
        probs = (group.logits.detach().exp() for group in self.groups)
        return self._joined([torch.empty_like(p).uniform_(1e-20, 1).log_().div_(p).argmax(-1) for p in probs])

    def mode(self) -> Tensor:
        return self._joined([group.logits.argmax(-1) for group in self.groups])

    def relaxed(self, sample: bool = True) -> Tensor:
        """``[N, width]``, one-hot: a straight-through Gumbel-softmax sample, or else the mode."""
        scores = (group.logits + _gumbel_like(group.logits) if sample else group.logits for group in self.groups)
        return self._unpadded(list(map(_one_hot_of_best, scores)))

    def smoothed(self, std: float, limit: float) -> Tensor:
        """Choices have no neighbours to smooth over, so this is a sample."""
        return self.relaxed()


class Deterministic(Distribution):
    """TD3's actions, which are the tanh of ``means``."""

    def __init__(self, means: Tensor) -> None:
        self._means = means

    def mode(self) -> Tensor:
        return self._means.tanh()

    def sample(self) -> Tensor:
        return self.mode()

    def relaxed(self, sample: bool = True) -> Tensor:
        return self.mode()

    def smoothed(self, std: float, limit: float) -> Tensor:
        return (self.mode() + (torch.randn_like(self._means) * std).clamp(-limit, limit)).clamp(-1, 1)


class SquashedGaussian(Deterministic):
    """SAC's actions. The limits of the deviation and the constant in the logarithm are SB3's."""

    def __init__(self, means: Tensor, log_std: Tensor) -> None:
        super().__init__(means)
        self._log_std = log_std.clamp(-20, 2)

    @property
    def stddev(self) -> Tensor:
        return self._log_std.exp()

    def sample(self) -> Tensor:
        return (self._means + self.stddev * torch.randn_like(self._means)).tanh()

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """The gradient passes through both."""
        noise = torch.randn_like(self._means)
        actions = (self._means + self.stddev * noise).tanh()
        return actions, self._log_prob(actions, noise)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._log_prob(actions, (sb3.TanhBijector.inverse(actions) - self._means) / self.stddev)

    def _log_prob(self, actions: Tensor, noise: Tensor) -> Tensor:
        surprise = 0.5 * noise.square() + self._log_std + (1 - actions.square() + 1e-6).log()
        return -0.5 * math.log(2 * math.pi) * actions.shape[1] - surprise.sum(1)


class EpsilonGreedy(Distribution):
    """DQN's actions: the legal one of the highest value, or with the chance ``epsilon`` any legal one."""

    def __init__(self, q_values: Tensor, masks: Tensor | None, epsilon: Tensor) -> None:
        self.q_values = q_values
        self._masks = masks
        self._epsilon = epsilon

    def _best(self, scores: Tensor) -> Tensor:
        return (scores if self._masks is None else torch.where(self._masks, scores, -math.inf)).argmax(1)

    def mode(self) -> Tensor:
        return self._best(self.q_values)

    def sample(self) -> Tensor:
        n_rows, n_actions = self.q_values.shape
        uniform = self.q_values.new_empty(n_rows, 1 + n_actions).uniform_()
        return self._best(torch.where(uniform[:, :1] < self._epsilon, uniform[:, 1:], self.q_values))

    @property
    def probs(self) -> Tensor:
        legal = torch.ones_like(self.q_values) if self._masks is None else self._masks.float()
        greedy = nn.functional.one_hot(self.mode(), legal.shape[1]).float()
        return greedy.lerp(legal / legal.sum(1, keepdim=True), self._epsilon)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.probs.gather(1, actions.long().reshape(-1, 1)).squeeze(1).log()


def _gumbel_like(x: Tensor) -> Tensor:
    return -(-torch.rand_like(x).clamp_(min=1e-20).log_()).log_()


def _one_hot_of_best(scores: Tensor) -> Tensor:
    """Its gradient is that of the softmax."""
    hard = torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1.0)
    if not scores.requires_grad:
        return hard
    soft = scores.softmax(-1)
    return hard + (soft - soft.detach())


def grouped(sizes: list[int]) -> list[list[int]]:
    """Halve a run of axes until padding it costs no more than a few times its own size."""
    if len(sizes) * max(sizes) <= _MOST_PADDING * sum(sizes):
        return [sizes]
    return grouped(sizes[: len(sizes) // 2]) + grouped(sizes[len(sizes) // 2 :])


def _padded(flat: Tensor, sizes: list[int], filler: float) -> Tensor:
    """From ``[N, sum(sizes)]`` to ``[N, len(sizes), max(sizes)]``."""
    if min(sizes) == max(sizes):
        return flat.unflatten(1, (len(sizes), sizes[0]))
    axes = flat.split(sizes, 1)
    return torch.stack([nn.functional.pad(axis, (0, max(sizes) - axis.shape[1]), value=filler) for axis in axes], 1)
