"""Running a policy on arrays and without gradients, through a plan wherever there can be one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sb3_stateful._finite import is_finite
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.states import PolicyState, env_on_axis_0, env_on_axis_1
from sb3_stateful.networks.features import Observation
from sb3_stateful.plans.planner import Inference, Results


class Decision(NamedTuple):
    """One sampled step of every row. Off policy, there are no values and no log-probabilities."""

    actions: Any
    """The network's, before they are clipped, rescaled or shifted."""
    values: Any
    log_probs: Any
    state: PolicyState


def decider(policy: Any, obs: Any, state: PolicyState, starts: Any, masks: Any) -> Callable[..., Decision]:
    """A function that samples a step of training from arguments such as these. It answers tensors with tensors."""

    def step(obs: Observation, starts: Tensor, masks: Tensor | None, *parts: Tensor) -> Results:
        output = policy.unroll(obs, state.holding(parts), starts[None], masks)
        actions = output.distribution.sample()
        results = (output.values, output.distribution.log_prob(actions)) if has_values else (output.actor.parameters,)
        return ((), (actions, *results, *output.state.parts)) if stays else ((actions, *results), output.state.parts)

    def decide(obs: Any, state: PolicyState, starts: np.ndarray, masks: Any) -> Decision:
        results, parts = infer(_flat(obs, starts, masks, state.parts))
        if stays:
            results, parts = parts[: 2 + has_values], parts[2 + has_values :]  # type: ignore[assignment]
        else:
            _refuse_nan(results[-1])
        values, log_probs = results[1:] if has_values else (None, None)
        return Decision(results[0], values, log_probs, state.holding(parts))

    stays = isinstance(starts, Tensor)
    has_values = policy.role.critic == "v"
    infer = _inference(policy, "acting", step, obs, masks, _flat(obs, starts, masks, state.parts), stays)
    return decide


def look_ahead(policy: Any, job: str, obs: Any, state: PolicyState, starts: Any) -> tuple[Tensor, PolicyState]:
    """The values and the last state that the policy's ``unroll`` gives. ``job`` names what they are for."""

    def step(obs: Observation, starts: Tensor, _: None, *parts: Tensor) -> Results:
        output = policy.unroll(obs, state.holding(parts), starts, None)
        return (), (output.values, *output.state.parts)

    flat = _flat(obs, starts, None, state.parts)
    _, (values, *parts) = _inference(policy, job, step, obs, None, flat)(flat)
    return values, state.holding(parts)


def act(
    policy: Any, obs: Any, state: list[np.ndarray] | None, starts: np.ndarray, masks: Any, deterministic: bool
) -> list[np.ndarray]:
    """The actor's actions, and then the parts of its next state. States are laid out as in ``predict``."""

    def step(obs: Observation, starts: Tensor, masks: Tensor | None, *parts: Tensor) -> Results:
        initial = start_state(policy.actor_core, starts.shape[1], policy.device)
        last = env_on_axis_0(None if state is None else parts, initial)
        output = policy.unroll_without_critic(obs, last, starts, masks)
        actions = output.distribution.get_actions(deterministic)
        return (actions, *env_on_axis_1(output.state.actor), output.actor.parameters), ()

    flat = _flat(obs, starts, masks, state or ())
    *results, outputs = _inference(policy, "predict", step, obs, masks, flat, (deterministic, state is None))(flat)[0]
    _refuse_nan(outputs)
    return results


def _refuse_nan(outputs: np.ndarray) -> None:
    """The best of some NaNs is the first, whether or not that action is legal."""
    if not is_finite(outputs) and np.isnan(outputs).any():
        raise FloatingPointError(
            "The actor's outputs hold NaN, so it cannot act. Its weights are not finite, or an observation is huge. "
            "Load an earlier model, or normalise the observations."
        )


def _flat(obs: Any, starts: Any, masks: np.ndarray | None, state: Sequence[Any]) -> list[Any]:
    parts = [obs[key] for key in sorted(obs)] if isinstance(obs, dict) else [obs]
    return [starts, *parts, *state] if masks is None else [starts, *parts, masks, *state]


def _inference(
    policy: Any, job: str, step: Callable[..., Results], obs: Any, masks: Any, flat: list[Any], key: Any = None
) -> Inference:
    """``step(obs, starts, masks, *state)`` on tensors, as a function of what :func:`_flat` gives."""
    keys = tuple(sorted(obs)) if isinstance(obs, dict) else None
    has_masks = masks is not None

    def flat_step(starts: Tensor, *tensors: Tensor) -> Results:
        n_inputs = (1 if keys is None else len(keys)) + has_masks
        inputs = tensors[:n_inputs]
        obs = inputs[0] if keys is None else dict(zip(keys, inputs, strict=False))
        return step(obs, starts, inputs[-1] if has_masks else None, *tensors[n_inputs:])

    return policy.planner.inference(job, policy, flat_step, flat, (keys, has_masks, key))
