"""Small models, and ways to look inside their training."""

import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import StatefulPPO
from sb3_stateful.plans.planner import planners_in
from tests.envs import Noise


def small_model(env=Noise, n_envs=2, policy="RecurrentPolicy", algorithm=StatefulPPO, policy_kwargs=None, **kwargs):
    """`env` is a function that makes one env, or a VecEnv."""
    env = make_vec_env(env, n_envs) if callable(env) else env
    policy_kwargs = {"lstm_hidden_size": 8, "net_arch": [8]} | (policy_kwargs or {})
    settings = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "seed": 0, "device": "cpu"} | kwargs
    return algorithm(policy, env, policy_kwargs=policy_kwargs, **settings)


def in_torch(model):
    for planner in planners_in(model.policy):
        planner.is_on = False
    return model


def collect(model):
    """Fill the rollout buffer, and leave the weights as they were."""
    _, callback = model._setup_learn(10**6, reset_num_timesteps=False)
    assert model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model.rollout_buffer


def logged(model, key):
    return model.logger.name_to_value.get(key)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


def assert_close(actual, expected, tolerance=1e-4):
    """A relative error in the norm, which does not trip over entries near zero."""
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-8
