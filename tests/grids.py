"""Small sets of cases that stand for a whole grid of options."""

import itertools


def covering(*axes, strength=2):
    """Rows of the axes' product, among which any `strength` axes take every combination of their values."""
    axes = [list(axis) for axis in axes]
    rows = itertools.product(*(range(len(axis)) for axis in axes))
    covers = {row: set(itertools.combinations(enumerate(row), strength)) for row in rows}
    missing = set().union(*covers.values())
    chosen = []
    while missing:
        best = max(covers, key=lambda row: len(covers[row] & missing))
        missing -= covers[best]
        chosen.append(tuple(axis[index] for axis, index in zip(axes, best, strict=True)))
    return chosen


def in_turns(*axes):
    """As many rows as the longest axis has values. The shorter axes repeat, so every value appears."""
    axes = [list(axis) for axis in axes]
    return [tuple(axis[row % len(axis)] for axis in axes) for row in range(max(map(len, axes)))]
