"""The distribution of an action whose parts are chosen in turn, each under what the earlier ones left legal."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.masking.parts import Part, in_order_of_choice
from sb3_stateful.networks.distributions import Choices, Distribution, grouped
from sb3_stateful.networks.features import one_hot

Chosen = Mapping[str, Tensor]
"""The earlier single choices by name, one-hot."""
_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class _Gaussian(NamedTuple):
    means: Tensor
    log_std: Tensor

    def mode(self) -> Tensor:
        return self.means

    def sample(self) -> Tensor:
        return self.means.detach() + self.log_std.detach().exp() * torch.randn_like(self.means)

    def log_prob(self, values: Tensor) -> Tensor:
        noise = (values - self.means) * (-self.log_std).exp()
        return -(0.5 * noise.square() + self.log_std + _HALF_LOG_TAU).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TAU)).expand_as(self.means).sum(1)


class _Walk(NamedTuple):
    """One action for each row, and by name each part's distribution, given that action's earlier parts."""

    actions: Tensor
    given: dict[str, Any]


class InTurn(Distribution):
    """Its actions are ``[N, size]`` floats. Its mode takes the likeliest value of each part in turn.

    :param outputs_for: A part's logits or means, given the earlier choices.
    :param masks: Rows of ``layout``, already narrowed. They may lack the tables.
    :param log_std: For the axes of the Box parts, in the order of the space.
    :param present: For a part that picks a row of a set: bool ``[N, n]``, set for the rows that exist.
    """

    def __init__(
        self,
        parts: Mapping[str, Part],
        outputs_for: Callable[[Part, Chosen], Tensor],
        layout: MaskLayout | None,
        masks: Tensor | None,
        log_std: Tensor | None = None,
        present: Mapping[str, Tensor | None] | None = None,
    ) -> None:
        self._parts = parts
        self._outputs_for = outputs_for
        self._layout: Any = layout
        self._masks = masks
        self._log_std = log_std
        self._present = present or {}
        self._last: _Walk | None = None

    def sample(self) -> Tensor:
        return self._walk(lambda _, given: given.sample()).actions

    def mode(self) -> Tensor:
        return self._walk(lambda _, given: given.mode()).actions

    def log_prob(self, actions: Tensor) -> Tensor:
        if (walk := self._last) is None or walk.actions is not actions:
            rows = actions.reshape(-1, max(part.axes.stop for part in self._parts.values()))
            walk = self._walk(lambda part, _: rows[:, part.axes], may_be_illegal=True)
        return _total([walk.given[name].log_prob(walk.actions[:, part.axes]) for name, part in self._parts.items()])

    def entropy(self) -> Tensor:
        """A later part's is that given the action that was last drawn or scored, which makes this an estimate."""
        return _total([given.entropy() for given in self._given().values()])

    @property
    def probs(self) -> Tensor:
        """Those of the discrete parts side by side, each given the action that was last drawn or scored."""
        given = self._given()
        return torch.cat([given[name].probs for name, part in self._parts.items() if part.sizes], 1)

    @property
    def stddev(self) -> Tensor:
        boxes = (given for name in self._parts if isinstance(given := self._given()[name], _Gaussian))
        return torch.cat([box.log_std.exp().expand_as(box.means) for box in boxes], 1)

    def _given(self) -> dict[str, Any]:
        return (self._last or self._walk(lambda _, given: given.sample())).given

    def _walk(self, choose: Callable[[Part, Any], Tensor], may_be_illegal: bool = False) -> _Walk:
        chosen: dict[str, Tensor] = {}
        values: dict[str, Tensor] = {}
        given: dict[str, Any] = {}
        for part in in_order_of_choice(self._parts):
            outputs = self._outputs_for(part, chosen)
            if part.sizes:
                legal = self._legal(part, chosen, may_be_illegal)
                given[part.name] = Choices(outputs, legal, grouped(part.sizes), has_axes=len(part.sizes) > 1)
            else:
                given[part.name] = _Gaussian(outputs, self._own_log_std(part))
            values[part.name] = choose(part, given[part.name]).reshape(outputs.shape[0], -1).float()
            if len(part.sizes) == 1:
                chosen[part.name] = one_hot(values[part.name][:, 0], 0, part.width)
        self._last = _Walk(torch.cat([values[name] for name in self._parts], 1), given)
        return self._last

    def _own_log_std(self, part: Part) -> Tensor:
        assert self._log_std is not None
        first = sum(each.width for each in self._parts.values() if not each.sizes and each.axes.start < part.axes.start)
        return self._log_std[first : first + part.width]

    def _legal(self, part: Part, chosen: Chosen, may_be_illegal: bool) -> Tensor | None:
        legal = None if self._masks is None else self._masks[:, part.choices]
        for allowed in self._allowed_after(part, chosen):
            assert legal is not None
            narrower = legal & (allowed > 0)
            # After an illegal choice nothing may be left. That action's chance is already 0, and must not be NaN.
            legal = _unless_empty(narrower, legal, part.sizes) if may_be_illegal else narrower
        if (present := self._present.get(part.name)) is not None:
            legal = torch.ones_like(present) if legal is None else legal
            legal = _unless_empty(legal & present, legal, part.sizes)
        return legal

    def _allowed_after(self, part: Part, chosen: Chosen) -> list[Tensor]:
        """For each table that the part is in, ``[N, width]``: above 0 for the values that ``chosen`` leaves it."""
        layout = self._layout
        masks = self._masks
        allowed = []
        if masks is not None and masks.shape[1] > layout.n_choices and part.name in layout.tables:
            table = masks[:, layout.tables[part.name]].unflatten(1, layout.table_shape(part))
            allowed.append((table * chosen[str(part.parent)][:, :, None]).sum(1))
        if masks is not None and masks.shape[1] > layout.width and chosen:
            joint = masks[:, layout.joint].unflatten(1, layout.sizes).float()
            for axis, name in reversed(list(enumerate(self._parts, 1))):
                if name in chosen:
                    joint = joint * chosen[name].view(
                        -1, *[1] * (axis - 1), joint.shape[axis], *[1] * (joint.ndim - axis - 1)
                    )
                if name != part.name:
                    joint = joint.sum(axis)
            allowed.append(joint)
        return allowed


def _unless_empty(narrower: Tensor, wider: Tensor, sizes: list[int]) -> Tensor:
    """``narrower``, but ``wider`` on each axis where that has no choice."""
    pairs = zip(narrower.split(sizes, 1), wider.split(sizes, 1), strict=True)
    return torch.cat([own | (other & (own.float().sum(1, keepdim=True) == 0)) for own, other in pairs], 1)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
