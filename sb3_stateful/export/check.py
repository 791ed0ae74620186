"""Checking an exported file against ``predict``."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_stateful.export.step import Step
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout
from sb3_stateful.networks.actor import Actor

Run = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

_STEPS_BY_BATCH_SIZE = {1: 50, 5: 20}
_RESET_RATE = 0.25
# Rounding now and then flips a spike or a tie between actions. A fault, even in the reset alone, shows more often.
_TOLERATED_SHARE = 0.06


def random_inputs(step: Step, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Valid inputs for ``step``, in its order, with a state of zeros."""
    inputs = [_random_part(step, key, batch_size, rng) for key in step.parts]
    inputs += [rng.random(batch_size) < _RESET_RATE, np.zeros((batch_size, step.state_size), np.float32)]
    return inputs + ([_random_masks(step.actor.action_space, batch_size, rng)] if step.takes_mask else [])


def check_against_predict(run: Run, step: Step, reference: Actor) -> None:
    """Raise unless ``run`` gives the actions and states of ``reference``, over episodes of random observations.

    Each step starts from the state of ``predict``, so that one flipped spike does not spoil the steps after it.
    """
    rng, n_parts = np.random.default_rng(0), len(step.parts)
    for batch_size, n_steps in _STEPS_BY_BATCH_SIZE.items():
        state, wrong = None, []
        for _ in range(n_steps):
            inputs = random_inputs(step, batch_size, rng)
            if state is None:
                inputs[n_parts][:] = True
            else:
                inputs[n_parts + 1] = _flat(state, batch_size)
            actual_action, actual_state = run(inputs)
            action, state = _predicted(step, reference, inputs, state)
            wrong.append(_differs(actual_action, action) | _differs(actual_state, _flat(state, batch_size)))
        if np.mean(wrong) > _TOLERATED_SHARE:
            raise RuntimeError(
                f"The exported actor differs from predict in {np.mean(wrong):.0%} of the steps with a batch of "
                f"{batch_size}, so nothing was written. A core that keeps tensors between calls or draws random "
                "numbers does this: test it with sb3_stateful.cores.check_core."
            )


def _predicted(step: Step, reference: Actor, inputs: list[np.ndarray], state: Any) -> tuple[np.ndarray, Any]:
    named = dict(zip(step.input_names, inputs, strict=True))
    pairs = zip(step.parts, inputs, strict=False)
    parts = [step.statistics[key](part) if key in step.statistics else part for key, part in pairs]
    masks = MaskLayout(reference.action_space).newest(named[MASK_KEY]) if reference.uses_masks else None
    with warnings.catch_warnings(action="ignore"):  # Any would be about these made-up observations.
        return reference.predict(step.observation(parts), named["episode_start"], masks, state)


def _flat(state: Sequence[np.ndarray], batch_size: int) -> np.ndarray:
    """From ``predict``'s arrays, which have the env on axis 1, to ``[B, S]``."""
    parts = [part.swapaxes(0, 1).reshape(batch_size, -1) for part in state]
    return np.concatenate([np.zeros((batch_size, 0), np.float32), *parts], 1)


def _differs(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """One flag per row."""
    if actual.shape != expected.shape:
        return np.ones(len(expected), bool)
    if expected.dtype.kind == "f":
        same = np.isclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max(initial=1))
    else:
        same = actual == expected
    return ~same.all(tuple(range(1, same.ndim)))


def _random_part(step: Step, key: str, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    space = step.parts[key]
    shape = (batch_size, *(space.shape or ()))
    if key == MASK_KEY and step.actor.uses_masks:
        masks = _random_masks(step.actor.action_space, batch_size, rng)
        values = np.tile(masks, np.prod(shape) // masks.size).reshape(shape)  # Stacked frames all get the same.
    elif key in step.statistics:
        values = rng.normal(step.statistics[key].mean, step.statistics[key].std, shape)
    elif isinstance(space, spaces.Box):  # A bound such as 3e38 stands for infinity.
        middle = np.clip(0.0, space.low, space.high)
        is_bounded = space.high.astype(float) / 2 - space.low / 2 < 1e3
        values = rng.uniform(
            np.where(is_bounded, space.low, middle - 3), np.where(is_bounded, space.high, middle + 3), shape
        )
        values = (values if np.issubdtype(space.dtype, np.floating) else values.round()).clip(space.low, space.high)
    else:
        space = copy.deepcopy(space)
        space.seed(int(rng.integers(2**31)))
        values = np.array([space.sample() for _ in range(batch_size)])
    return values.astype(space.dtype)


def _random_masks(action_space: spaces.Space, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    scores = [rng.random((batch_size, size)) for size in MaskLayout(action_space).sizes]
    return np.concatenate([axis >= axis.max(1, keepdims=True) / 2 for axis in scores], 1)
