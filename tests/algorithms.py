"""Every algorithm and core at a tiny size. A line in `ALGORITHMS` or `CORES` joins all the tests in `behaviour/`."""

import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, MATD3, StatefulPPO
from sb3_stateful.cores import SnnTorchCore
from tests.envs import Noise
from tests.fixtures.models import snntorch_net

ON_POLICY = {"n_steps": 8, "batch_size": 8, "n_epochs": 2}
OFF_POLICY = {"buffer_size": 500, "learning_starts": 4, "batch_size": 16, "train_freq": 4}

ALGORITHMS = {
    StatefulPPO: ON_POLICY,
    MADDPG: OFF_POLICY,
    MATD3: OFF_POLICY,
}

SPIKING = {"encoder_kwargs": {"population_size": 4}, "lstm_hidden_size": 4}
CORES = {
    **{
        core: ("RecurrentPolicy", {"core": core, "core_kwargs": {"hidden_size": 8}})
        for core in ("lstm", "gru", "mingru", "lru", "mlp")
    },
    "attention": ("RecurrentPolicy", {"core": "attention", "core_kwargs": {"hidden_size": 8, "window": 5}}),
    "spiking": ("SpikingPolicy", SPIKING),
    "adaptive": ("SpikingPolicy", SPIKING | {"core_kwargs": {"adaptation": "current", "weight_bits": 8}}),
    "snntorch": ("SpikingPolicy", SPIKING | {"core": SnnTorchCore, "core_kwargs": {"net": snntorch_net}}),
}

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
each_core = pytest.mark.parametrize("core", CORES)


def tiny(algorithm, env=Noise, core="gru", policy_kwargs=None, **settings):
    """`env` is a function that makes one of two envs, or else is passed on as it is."""
    policy, options = CORES[core]
    options = options | {"net_arch": [8]} | (policy_kwargs or {})
    settings = ALGORITHMS[algorithm] | {"seed": 0, "device": "cpu"} | settings
    return algorithm(policy, make_vec_env(env, 2) if callable(env) else env, policy_kwargs=options, **settings)


def optimizers(model):
    return [getattr(model.policy, name) for name in model._optimizer_names()]
