"""Fifty steps of random observations with a reset in the middle, and what a model does on them."""

import copy

import numpy as np
from gymnasium import spaces


def random_episode(space, n_envs=3, n_steps=50):
    """Observations, `[T, B, ...]` or a dict of them, and starts. Every env but env 1 is reset halfway."""
    starts = np.zeros((n_steps, n_envs), bool)
    starts[0], starts[n_steps // 2] = True, np.arange(n_envs) != 1
    space = copy.deepcopy(space)
    space.seed(0)

    def sample(part):
        return np.array([[part.sample() for _ in range(n_envs)] for _ in range(n_steps)])

    return {key: sample(part) for key, part in space.items()} if isinstance(space, spaces.Dict) else sample(
        space
    ), starts


def predicted(model, obs, starts, masks=None):
    """The deterministic actions, `[T, B, ...]`."""
    state, actions = None, []
    for t, start in enumerate(starts):
        now = {key: part[t] for key, part in obs.items()} if isinstance(obs, dict) else obs[t]
        options = {} if masks is None else {"action_masks": masks[t]}
        action, state = model.predict(now, state, start, deterministic=True, **options)
        actions.append(action)
    return np.array(actions)
