"""How far back in time a model's gradient travels, by measurement."""

import math
from operator import itemgetter
from os import PathLike
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful._options import import_extra
from sb3_stateful.algorithms.ppo import StatefulPPO
from sb3_stateful.cores import Core, State
from sb3_stateful.envs.batched import as_vec_env, overlap, with_channels_first
from sb3_stateful.envs.normalization import as_in_training
from sb3_stateful.networks.actor import actor_of
from sb3_stateful.training.collector import Collector

_FEWEST_ENV_STEPS = 512
_MOST_TARGETS = 64  # In one chunk. Each costs a forward and a backward pass.

_Rollout = tuple[Any, np.ndarray, State]
"""The observations and the starts, each ``[T, n_envs, ...]``, and the actor's state before the first step."""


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
    policy = actor_of(model).policy
    with torch.random.fork_rng([]):
        observations, starts, state = _last_rollout(model) if env is None else _play(model, policy, env)
        reach = _measure(model, policy, observations, torch.from_numpy(starts), state)
    if figure is not None:
        logged = [episode["l"] for episode in model.ep_info_buffer or ()] if env is None else []
        seen = [length for column in starts.T for length in np.diff(np.flatnonzero(column))]
        _draw(figure.subplots(), reach, model.bptt_steps, logged or seen)
        figure.savefig(plot)
    return reach


def _last_rollout(model: StatefulPPO) -> _Rollout:
    (buffer,) = model.last_rollouts()
    if not buffer.full:
        raise ValueError("This model holds no finished rollout. Call learn() first, or pass a separate env as env=.")
    return buffer.observations, buffer.episode_starts.astype(bool), buffer.states[0].actor


def _play(model: StatefulPPO, policy: Any, env: GymEnv) -> _Rollout:
    vec_env = as_vec_env(env)
    if model.env is not None and overlap(model.env, vec_env):
        raise ValueError(
            "gradient_reach got the training env, and playing it would disturb the episodes in progress. "
            "Pass a new env, or leave env out to measure the last rollout."
        )
    steps = []
    with as_in_training(model, vec_env) as normalized:
        played = with_channels_first(normalized)
        check_for_correct_spaces(played, model.observation_space, model.action_space)
        collector = Collector()
        collector.attach(played, lambda _: None)
        collector.begin(model.use_masking, policy.actions.layout)
        for _ in range(max(model.n_steps, _FEWEST_ENV_STEPS)):
            now = collector.current()
            steps.append((now.observations, now.starts))
            collector.step(*policy.predict(now.observations, now.state, now.starts, action_masks=collector.masks(now)))
    observations, starts = tree_map(lambda *parts: np.stack(parts), *steps)
    return observations, starts, policy.initial_state(vec_env.num_envs).actor


def _measure(model: StatefulPPO, policy: Any, observations: Any, all_starts: Tensor, state: State) -> np.ndarray:
    totals = np.zeros((2, model.n_steps + 1))
    probes = torch.Generator().manual_seed(0)
    for first in range(0, len(all_starts), model.bptt_steps):
        chunk = itemgetter(slice(first, first + model.bptt_steps))
        starts = chunk(all_starts)
        obs = tree_map(lambda part: torch.as_tensor(part).flatten(0, 1).cpu(), tree_map(chunk, observations))
        features = policy.actor_features(obs).unflatten(0, starts.shape)
        for length in range(len(starts), 0, -math.ceil(len(starts) / _MOST_TARGETS)):
            totals[:, :length] += _sent_back(policy.actor_core, features[:length], state, starts[:length], probes)
        state = policy.actor_core.unroll(features, state, starts).state
    norms, n_pairs = totals
    return norms / np.maximum(n_pairs, 1)


@torch.enable_grad()
def _sent_back(core: Core, x: Tensor, state: State, starts: Tensor, probes: torch.Generator) -> np.ndarray:
    """By lag from the last step: the gradient's norm summed over envs, and how many are in the same episode."""
    x = x.clone().requires_grad_()
    output = core.unroll(x, state, starts).output[-1]
    probe = torch.nn.functional.normalize(torch.randn(output.shape, generator=probes), dim=1)
    (gradient,) = torch.autograd.grad(output, x, probe, materialize_grads=True)
    episodes = starts.cumsum(0)
    # Every env is summed, so a core that leaked across an episode start would show it.
    norms = gradient.double().norm(dim=2).sum(1)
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
