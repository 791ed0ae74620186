"""Calling a user's ``extra_loss``."""

from typing import Any

from gymnasium import spaces
from torch import Tensor

from sb3_stateful.kernels.tape import in_torch
from sb3_stateful.networks.network import PolicyOutput
from sb3_stateful.networks.sequences import SequenceBatch
from sb3_stateful.plans.trees import map_tensors
from sb3_stateful.policies.sequences import as_sequences


def extra_term(extra_loss: Any, batch: SequenceBatch, output: PolicyOutput) -> Tensor:
    """:param batch: It holds the network's actions, and the rows that the policy read."""
    return in_torch("extra_loss", _checked_term, extra_loss, batch, output)


def _checked_term(extra_loss: Any, batch: SequenceBatch, output: PolicyOutput) -> Tensor:
    policy = batch.policy
    shape = batch.episode_starts.shape
    actions = map_tensors(lambda rows: rows.unflatten(0, shape), policy.head.actions.to_env(batch.actions, clip=False))
    batch = batch._replace(actions=actions, episode_starts=batch.episode_starts.to(batch.weights.device))
    if policy.role.seat is not None:
        batch = batch._replace(observations=batch.observations[..., : spaces.flatdim(policy.observation_space)])
    extra = extra_loss(batch, as_sequences(policy, output, shape, actions))
    if extra is None:
        return batch.weights.new_zeros(())
    if not isinstance(extra, Tensor) or extra.numel() != 1:
        received = f"shape {list(extra.shape)}" if isinstance(extra, Tensor) else repr(extra)
        raise ValueError(
            f"extra_loss must return a tensor with one element, or None, but gave {received}. For a loss x of "
            "shape [T, B], return (x * batch.weights).sum()."
        )
    return extra.reshape(())
