"""The head for an action that has parts, some of which may see an earlier choice or pick a row of a set."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.masking.parts import Part, ancestors_of, parts_of_action, require_part
from sb3_stateful.networks.heads import Head
from sb3_stateful.networks.in_turn import Chosen, InTurn
from sb3_stateful.networks.network import ActorOutput
from sb3_stateful.networks.options import PolicyOptions
from sb3_stateful.networks.row_features import unflattened
from sb3_stateful.networks.sets import ROW_WIDTH, Rows

_LAST_GAIN = 0.01  # As in SB3, every choice starts about as likely.


class StructuredHead(Head):
    """The actor gives each part's logits or means. A part that depends on another adds what a small network makes of
    the actor's last layer and the earlier choices. For a part that picks a row, that network scores each row, and the
    actor's one output sharpens the scores. So no weight depends on the number of rows.
    """

    def __init__(self, space: spaces.Space, options: PolicyOptions) -> None:
        super().__init__(space, options)
        if options.use_sde:
            raise ValueError("gSDE needs an action that is all Boxes, and no depends_on. Leave out use_sde.")
        self._parts = parts_of_action(space, options.depends_on)
        self.points_at = {require_part("points_at", name, self._parts): key for name, key in options.points_at.items()}
        for name, key in self.points_at.items():
            if key not in options.entities:
                raise ValueError(
                    f"points_at has {name or 'the action'!r} pick from {key!r}, so entities must name that too."
                )
        self._widths = [1 if name in self.points_at else part.width for name, part in self._parts.items()]
        self._log_std_init = options.log_std_init
        self.n_outputs = sum(self._widths)
        self._scored = [name for name, part in self._parts.items() if name in self.points_at or part.parent is not None]
        self.reads_latent = bool(self._scored)

    def build(self, latent_size: int, observation_space: spaces.Space) -> None:
        n_features = {
            name: _row_size(self._parts[name], key, observation_space) for name, key in self.points_at.items()
        }
        self.scorers = nn.ModuleList()
        for part in map(self._parts.__getitem__, self._scored):
            n_seen = latent_size + sum(
                n_features.get(each.name, each.width) for each in ancestors_of(part, self._parts)
            )
            is_pointer = part.name in self.points_at
            self.scorers.append(_RowScorer(n_seen, n_features[part.name]) if is_pointer else _Shift(n_seen, part.width))

    def initial_log_std(self, latent_size: int) -> nn.Parameter | None:
        n_axes = int(self.actions.continuous.sum())
        return nn.Parameter(torch.full((n_axes,), self._log_std_init)) if n_axes else None

    def forward(
        self,
        outputs: Tensor,
        masks: Tensor | None,
        latent: Tensor,
        log_std: Any,
        sets: Mapping[str, Rows] | None = None,
    ) -> InTurn:
        """:param sets: Those that ``points_at`` names, by key."""
        own = dict(zip(self._parts, outputs.split(self._widths, 1), strict=True))
        rows = {name: (sets or {})[key] for name, key in self.points_at.items()}
        present = {name: each.present for name, each in rows.items()}
        outputs_for = functools.partial(self._outputs_for, own, latent, rows)
        return InTurn(self._parts, outputs_for, self.actions.layout, masks, log_std, present)

    def _outputs_for(
        self, own: dict[str, Tensor], latent: Tensor, rows: dict[str, Rows], part: Part, chosen: Chosen
    ) -> Tensor:
        """A part's logits or means, given the earlier choices."""

        def seen_of(name: str) -> Tensor:
            """Of a row that was picked, what it holds and not where it stands."""
            return (rows[name].values * chosen[name][:, :, None]).sum(1) if name in rows else chosen[name]

        if part.name not in self._scored:
            return own[part.name]
        scorer = self.scorers[self._scored.index(part.name)]
        seen = torch.cat([latent, *(seen_of(each.name) for each in ancestors_of(part, self._parts))], 1)
        if part.name in rows:
            return scorer(seen, rows[part.name].values) * (1 + own[part.name])
        return own[part.name] + scorer(seen)


def with_pointed_sets(policy: Any, actor: ActorOutput, obs: Any) -> ActorOutput:
    """``actor`` with the sets in ``obs`` that the policy's head picks from, normalised."""
    if not policy.head.points_at:
        return actor
    flags = {key: policy.spec.options.entities[key] for key in policy.head.points_at.values()}
    normalized = policy.normalizer or (lambda raw: raw)
    space = policy.observation_space
    if policy.role.seat is None:
        seen = normalized({key: obs[key] for key in (*flags, *flags.values()) if key is not None})
    else:
        seen = unflattened(normalized(obs[:, : spaces.flatdim(space)]), space, policy.normalize_images)
    return actor._replace(sets={key: Rows.of(seen, key, own) for key, own in flags.items()})


def _row_size(part: Part, key: str, observation_space: spaces.Space) -> int:
    subject = f"points_at has {part.name or 'the action'!r} pick from {key!r}"
    if key not in parts_of(observation_space):
        raise ValueError(f"{subject}, which the actor does not see.")
    n_rows, n_features = parts_of(observation_space)[key].shape  # type: ignore[misc]
    if part.sizes != [n_rows]:
        raise ValueError(
            f"{subject}, so it must be Discrete({n_rows}), but its choices are {part.sizes or 'continuous'}."
        )
    return n_features


class _Shift(nn.Module):
    """It has a direct path too, since a row often holds a number for each of the later choices."""

    def __init__(self, n_seen: int, n_outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(n_seen, 2 * ROW_WIDTH)
        self.last = _quiet(nn.Linear(n_seen + 2 * ROW_WIDTH, n_outputs))

    def forward(self, seen: Tensor) -> Tensor:
        return self.last(torch.cat([seen, self.hidden(seen).relu()], 1))


class _RowScorer(nn.Module):
    def __init__(self, n_seen: int, n_features: int) -> None:
        super().__init__()
        self.seen = nn.Linear(n_seen, ROW_WIDTH, bias=False)
        self.row = nn.Linear(n_features, ROW_WIDTH)
        self.second = nn.Linear(ROW_WIDTH, ROW_WIDTH)
        self.score = _quiet(nn.Linear(ROW_WIDTH, 1, bias=False))  # The softmax would cancel a bias.
        for layer in (self.row, self.second):
            nn.init.orthogonal_(layer.weight, 2**0.5)

    def forward(self, seen: Tensor, rows: Tensor) -> Tensor:
        hidden = (self.row(rows) + self.seen(seen)[:, None]).relu()
        return self.score(self.second(hidden).relu()).squeeze(2)


@torch.no_grad()
def _quiet(layer: nn.Linear) -> nn.Linear:
    for weight in layer.parameters():
        weight.mul_(_LAST_GAIN)
    return layer
