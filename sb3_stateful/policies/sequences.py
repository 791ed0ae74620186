"""Running a policy over a researcher's sequences."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful.cores.states import PolicyState
from sb3_stateful.networks.network import PolicyOutput
from sb3_stateful.networks.q_critic import CriticView, lowest_value, recall, shifted
from sb3_stateful.networks.sequences import (
    SequenceDistribution,
    SequenceOutput,
    action_sequences,
    flags_of,
    mask_rows,
    sequence_rows,
)


def evaluate_sequence(
    self: Any,
    observations: Any,
    actions: Any = None,
    state: PolicyState | None = None,
    episode_starts: Any = None,
    action_masks: Any = None,
) -> SequenceOutput:
    """Run the actor and the critic over whole sequences, with gradients. Arguments are arrays or tensors.

    :param observations: ``[T, B, ...]``, or a dict of those, as the training env gives them.
    :param actions: ``[T, B, ...]``, as the env takes them, or a dict or tuple of those. ``log_prob`` needs them.
    :param state: The ``state`` that an earlier call returned. ``None`` starts afresh.
    :param episode_starts: ``[T, B]``, set where the state is to be reset before that step.
    :param action_masks: ``[T, B, ...]``, or a dict of those by part. They take precedence over any in the observations.
    :return: ``distribution`` (with ``probs`` or ``stddev``, ``log_prob``, ``entropy``, ``sample`` and ``mode``),
        ``values`` and ``log_prob`` of shape ``[T, B]``, the ``features`` that the actor's core gives, its ``stats``
        such as spikes, and the last ``state``. Off policy, ``values`` are the lowest Q of ``actions``, or else of the
        mode.
    """
    return evaluate(self, self.as_input, observations, actions, state, episode_starts, action_masks)


def evaluate(
    policy: Any, as_input: Any, observations: Any, actions: Any, state: Any, episode_starts: Any, action_masks: Any
) -> SequenceOutput:
    """:param as_input: Turns the rows of ``observations`` into those that the policy's networks read."""
    rows, shape = sequence_rows(observations, policy.observation_space, policy.device)
    if state is not None and not isinstance(state, PolicyState):
        raise ValueError(
            f"state must be what evaluate_sequence returned, but got a {type(state).__name__}. That of predict "
            "lacks the critic's part. Pass None, with the episode from its start."
        )
    legal = policy.legal_actions(rows, None if action_masks is None else mask_rows(action_masks, shape), shape.numel())
    masks = None if legal is None else torch.as_tensor(legal, device=policy.device)
    starts = torch.zeros(shape, dtype=torch.bool) if episode_starts is None else flags_of(episode_starts, shape)
    if state is None:  # Through a reset, the gradient reaches an initial state that is learned.
        state = policy.initial_state(shape[1])
        starts[0] = True
    if actions is not None:
        actions = action_sequences(actions, policy.action_space, policy.device, shape)
    rows = as_input(rows)
    if policy.role.seat is not None and policy.role.seat.view:  # Its critic needs the whole game.
        output = policy.unroll_without_critic(rows, state.actor, starts, masks)._replace(values=None)
    else:
        output = policy.unroll(rows, state, starts, masks)
        if policy.role.critic != "v":
            taken = output.distribution.mode() if actions is None else policy.head.actions.from_env(actions)
            output = _with_q_values(policy, output, rows, taken.reshape(*shape, -1).float(), starts)
    return as_sequences(policy, output, shape, actions)


def as_sequences(policy: Any, output: PolicyOutput, shape: torch.Size, actions: Tensor | None) -> SequenceOutput:
    """What ``unroll`` gave, with its rows unflattened to ``shape``, ``[T, B]``. ``actions`` are the env's."""
    distribution = SequenceDistribution(output.distribution, shape, policy.head.actions)
    values = None if output.values is None else output.values.view(shape)
    log_prob = None if actions is None else distribution.log_prob(actions)
    return SequenceOutput(distribution, values, log_prob, output.actor.features, output.actor.stats, output.state)


def _with_q_values(policy: Any, output: PolicyOutput, rows: Any, actions: Tensor, starts: Tensor) -> PolicyOutput:
    """The critics' state is the last action, and then the parts of each one's core in turn."""
    encoded = policy.head.actions.encoded(actions)
    if policy.role.critic is None:
        return output._replace(values=(output.distribution.q_values * encoded.flatten(0, 1)).sum(1))
    last_action = output.state.critic[0] if output.state.critic else None
    parts = output.state.critic[1:]
    previous = shifted(encoded, last_action) * ~starts.to(encoded.device).unsqueeze(2)
    is_present = encoded.new_ones(*starts.shape, 1) if policy.role.n_context else None
    view = CriticView(tree_map(lambda part: part.unflatten(0, starts.shape), rows), is_present, previous, starts)
    recalled = []
    n_parts = len(parts) // len(policy.critics)
    for index, network in enumerate(policy.critic_networks):
        memory = recall(network, view, slice(None), parts[index * n_parts : (index + 1) * n_parts] or None)
        memory.parts.extend([output.actor.memory.detach().unflatten(0, starts.shape)] * policy.shared_lstm)
        recalled.append((network, memory))
    critic_state = (encoded[-1], *(part for _, memory in recalled for part in memory.state))
    return output._replace(values=lowest_value(recalled, encoded), state=output.state._replace(critic=critic_state))
