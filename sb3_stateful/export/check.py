"""Checking an exported file against ``predict``."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sb3_stateful.cores.states import state_from_arrays, state_to_rows
from sb3_stateful.export.step import Step
from sb3_stateful.masking.layout import MaskLayout, is_mask_key, name_in
from sb3_stateful.masking.parts import is_composite, parts_in
from sb3_stateful.networks.inference import act

Run = Callable[..., Sequence[Any]]
"""From a file's inputs, as tensors, to its outputs."""

_STEPS_BY_BATCH_SIZE = {1: 50, 5: 20}
_RESET_RATE = 0.25
# Rounding now and then flips a spike or a tie between actions. A fault, even in the reset alone, shows more often.
_TOLERATED_SHARE = 0.06


def random_inputs(step: Step, batch_size: int, rng: np.random.Generator) -> dict[str, Tensor]:
    """Valid inputs for ``step``, by name and in its order, with a state of zeros."""
    pairs = zip(step.input_names, step.parts.values(), strict=False)
    inputs = {name: _random_part(space, batch_size, rng) for name, space in pairs}
    inputs["episode_start"] = rng.random(batch_size) < _RESET_RATE
    inputs["state"] = np.zeros((batch_size, sum(shape.numel() for shape in step.state_shapes)), np.float32)
    inputs |= {name: np.zeros((batch_size, *shape), bool) for name, shape in step.mask_shapes.items()}
    if (layout := step.layout) is not None:
        rows = rng.random((batch_size, layout.observed(inputs).shape[1])) < 0.5
        for row in rows:
            row[layout.entries_of(rng.integers(layout.sizes), joint=len(row) > layout.width)] = True
        inputs |= {key: _mask_like(like, key, rows, layout) for key, like in inputs.items() if is_mask_key(key)}
    return {name: torch.tensor(part) for name, part in inputs.items()}


def _mask_like(like: np.ndarray, key: str, rows: np.ndarray, layout: MaskLayout) -> np.ndarray:
    """The entries of ``rows`` that go under ``key``. In an observation, stacked frames all get the same."""
    if not layout.is_whole(key, like.shape[1:]):
        rows = rows[:, layout.columns(name_in(key), like.shape[1:])]
    return np.tile(rows, like.size // rows.size).reshape(like.shape).astype(like.dtype)


def check_against_predict(run: Run, reference: Step) -> None:
    """Raise unless ``run`` gives the actions and states of ``predict``, over episodes of random observations.

    Each step starts from the state of ``predict``, so that one flipped spike does not spoil the steps after it.
    """
    rng = np.random.default_rng(0)
    for batch_size, n_steps in _STEPS_BY_BATCH_SIZE.items():
        initial = reference.actor.core.initial_state(batch_size)
        state: Any = None
        rows = random_inputs(reference, batch_size, rng)["state"]
        wrong = []
        for t in range(n_steps):
            inputs = random_inputs(reference, batch_size, rng) | {"state": rows}
            inputs["episode_start"] |= t == 0
            *actual_parts, actual_rows = tree_map_only(Tensor, Tensor.numpy, run(*inputs.values()))
            action, state = _predicted(reference, list(inputs.values()), state)
            rows = state_to_rows(state_from_arrays(state, initial), rows).float()
            expected = [*_by_part(reference.actor.policy.action_space, action), rows.numpy()]
            wrong.append(np.any(list(map(_differs, [*actual_parts, actual_rows], expected)), 0))
        if np.mean(wrong) > _TOLERATED_SHARE:
            raise RuntimeError(
                f"The exported actor differs from predict in {np.mean(wrong):.0%} of the steps with a batch of "
                f"{batch_size}, so nothing was written. A core that keeps tensors between calls or draws random "
                "numbers does this: test it with sb3_stateful.cores.check_core."
            )


def _predicted(step: Step, inputs: list[Tensor], state: Any) -> tuple[np.ndarray, Any]:
    obs, _, starts, masks = tree_map_only(Tensor, Tensor.numpy, step.read(inputs))
    policy = step.actor.policy
    with warnings.catch_warnings(action="ignore"):  # Any would be about these made-up observations.
        if step.actor.columns is not None:  # This is what a team's predict does for each group.
            action, *state = act(policy, obs, state, starts, masks, True)
            return policy.head.actions.to_env(action), state
        if masks is None:
            return policy.predict(obs, state, starts[0], True)
        return policy.predict(obs, state, starts[0], True, masks)


def _by_part(space: spaces.Space, actions: np.ndarray) -> list[np.ndarray]:
    if not is_composite(space):
        return [actions]
    return list(map(np.array, zip(*(parts_in(space, action) for action in actions), strict=True)))


def _differs(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """One flag per row."""
    if actual.shape != expected.shape:
        return np.ones(len(expected), bool)
    tolerance = 1e-3 if expected.dtype.kind == "f" else 0
    same = np.isclose(actual, expected, tolerance, tolerance / 10 * np.abs(expected).max(initial=1))
    return ~same.all(tuple(range(1, same.ndim)))


def _random_part(space: Any, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    space = copy.deepcopy(space)
    space.seed(int(rng.integers(2**31)))
    if isinstance(space, spaces.Box):  # A bound such as 3e38 stands for infinity.
        space.bounded_below &= space.low > -1e3
        space.bounded_above &= space.high < 1e3
    return np.array([space.sample() for _ in range(batch_size)])
