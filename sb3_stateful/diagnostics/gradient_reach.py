"""How far back in time a model's gradient travels, by measurement."""

import math
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, obs_as_tensor
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful._options import import_extra
from sb3_stateful.algorithms.ppo import StatefulPPO
from sb3_stateful.cores import Core, State
from sb3_stateful.envs.batched import as_vec_env, for_one_agent, overlap
from sb3_stateful.evaluation import as_in_training, frozen
from sb3_stateful.networks.actor import actor_of
from sb3_stateful.training.collector import Collector

_FEWEST_ENV_STEPS = 512
_MOST_TARGETS = 64  # In one chunk. Each costs a forward and a backward pass.


class _Rollout(NamedTuple):
    observations: Any
    """``[T, n_envs, ...]``, or a dict of those."""
    starts: np.ndarray
    """bool ``[T, n_envs]``"""
    state: State
    """The actor's, before the first step."""
    episode_lengths: list[int]


def gradient_reach(model: StatefulPPO, env: GymEnv | None = None, plot: str | PathLike | None = None) -> np.ndarray:
    """Measure how much gradient goes from the output of the actor's core to its input ``lag`` steps earlier.

    The rollout is cut into chunks as in training. A random unit vector is sent back from one step's output, and
    the norm that arrives at each step's input is averaged over the pairs of steps that share a chunk and an episode.
    A core ``h = a h + x`` gives ``a ** lag``. The model, its env and the random generators are left as they were.

    :param model: The model to measure.
    :param env: An env to play, in place of the model's last rollout. It must not be the training env. Unless it has
        a ``VecNormalize``, the model's own statistics are applied to it.
    :param plot: A file to draw the result in, with ``bptt_steps`` and the mean episode length marked.
    :return: The size of the gradient at lags 0 to ``n_steps``. It is exactly 0 where no gradient arrives.
    """
    if not isinstance(model, StatefulPPO):
        raise TypeError(f"gradient_reach measures the chunks of a StatefulPPO model, but got {type(model).__name__}.")
    figure = None if plot is None else import_extra("matplotlib.figure", "plot").Figure((6, 3.5), layout="constrained")
    was_training = model.policy.training
    try:
        model.policy.set_training_mode(False)
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            rollout = _last_rollout(model) if env is None else _play(model, env)
            reach = _measure(model, rollout)
    finally:
        model.policy.set_training_mode(was_training)
    if figure is not None:
        _draw(figure.subplots(), reach, model.bptt_steps, rollout.episode_lengths)
        figure.savefig(plot)
    return reach


def _last_rollout(model: StatefulPPO) -> _Rollout:
    buffer = model.last_rollout()
    if not buffer.full:
        raise ValueError("This model holds no finished rollout. Call learn() first, or pass a separate env as env=.")
    starts = buffer.episode_starts.astype(bool)
    lengths = [episode["l"] for episode in model.ep_info_buffer or ()]
    observations = tree_map(lambda part: torch.as_tensor(part).numpy(force=True), buffer.observations)
    return _Rollout(observations, starts, buffer.states[0].actor, lengths or _episode_lengths(starts))


def _play(model: StatefulPPO, env: GymEnv) -> _Rollout:
    vec_env = as_vec_env(env)
    if model.env is not None and overlap(model.env, vec_env):
        raise ValueError(
            "gradient_reach got the training env, and playing it would disturb the episodes in progress. "
            "Pass a new env, or leave env out to measure the last rollout."
        )
    vec_env = for_one_agent(as_in_training(model, vec_env))
    check_for_correct_spaces(vec_env, model.observation_space, model.action_space)
    collector, steps = Collector(), []
    collector.attach(vec_env, lambda _: None)
    collector.begin(model.use_masking)
    with frozen(vec_env):
        for _ in range(max(model.n_steps, _FEWEST_ENV_STEPS)):
            now = collector.current()
            steps.append((now.observations, now.starts))
            collector.step(*model.predict(now.observations, now.state, now.starts, action_masks=collector.masks(now)))
    observations, starts = tree_map(lambda *parts: np.stack(parts), *steps)
    return _Rollout(observations, starts, model.policy.initial_state(vec_env.num_envs).actor, _episode_lengths(starts))


def _episode_lengths(starts: np.ndarray) -> list[int]:
    return [length for column in starts.T for length in np.diff(np.flatnonzero(column))]


def _measure(model: StatefulPPO, rollout: _Rollout) -> np.ndarray:
    actor, state = actor_of(model), rollout.state
    totals, probes = np.zeros((2, model.n_steps + 1)), torch.Generator().manual_seed(0)
    for first in range(0, len(rollout.starts), model.bptt_steps):
        chunk = slice(first, first + model.bptt_steps)
        starts = torch.from_numpy(rollout.starts[chunk])
        obs = tree_map(lambda part, chunk=chunk: np.concatenate(part[chunk]), rollout.observations)
        with torch.no_grad():
            features = actor.features(obs_as_tensor(obs, model.device)).unflatten(0, starts.shape)
            next_state = actor.core.unroll(features, state, starts).state
        for length in range(len(starts), 0, -math.ceil(len(starts) / _MOST_TARGETS)):
            totals[:, :length] += _sent_back(actor.core, features[:length], state, starts[:length], probes)
        state = next_state
    norms, n_pairs = totals
    return norms / np.maximum(n_pairs, 1)


@torch.enable_grad()
def _sent_back(core: Core, x: Tensor, state: State, starts: Tensor, probes: torch.Generator) -> np.ndarray:
    """By lag from the last step: the gradient's norm summed over envs, and how many are in the same episode."""
    x = x.clone().requires_grad_()
    output = core.unroll(x, state, starts).output[-1]
    probe = torch.nn.functional.normalize(torch.randn(output.shape, generator=probes), dim=1).to(output)
    (gradient,) = torch.autograd.grad(output, x, probe, materialize_grads=True)
    episodes = starts.cumsum(0)
    # Every env is summed, so a core that leaked across an episode start would show it.
    norms = gradient.cpu().double().norm(dim=2).sum(1)
    return torch.stack([norms, (episodes == episodes[-1]).sum(1)]).flip(1).numpy()


def _draw(axes: Any, reach: np.ndarray, bptt_steps: int, episode_lengths: list[int]) -> None:
    lags = np.flatnonzero(reach)
    axes.plot(lags, reach[lags], marker=".")
    axes.axvline(bptt_steps, color="C3", linestyle="--", label=f"bptt_steps = {bptt_steps}")
    if episode_lengths:
        length = np.mean(episode_lengths)
        axes.axvline(length, color="C2", linestyle=":", label=f"mean episode length = {length:.0f}")
    axes.set(xlabel="lag (steps)", ylabel="size of the gradient", yscale="log" if len(lags) else "linear")
    axes.legend()
