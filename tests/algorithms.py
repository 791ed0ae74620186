"""Every algorithm and core at a tiny size. A line in `ALGORITHMS` or `CORES` joins all the tests in `behaviour/`."""

import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, MAPPO, MATD3, StatefulDQN, StatefulPPO, StatefulSAC, StatefulTD3
from sb3_stateful.cores import SnnTorchCore
from tests.envs import Noise
from tests.fixtures.models import snntorch_net
from tests.grids import in_turns

ON_POLICY = {"n_steps": 8, "batch_size": 8, "n_epochs": 2}
OFF_POLICY = {"buffer_size": 500, "learning_starts": 4, "batch_size": 16, "train_freq": 4}
ONE_AGENT = OFF_POLICY | {"learning_rate": 1e-3}  # Their default falls over each call of learn.
SHORT_WINDOW = {"bptt_steps": 3, "burn_in": 2}

ALGORITHMS = {
    StatefulPPO: ON_POLICY,
    MADDPG: OFF_POLICY,
    MATD3: OFF_POLICY,
    StatefulSAC: ONE_AGENT,
    StatefulTD3: ONE_AGENT,
    StatefulDQN: ONE_AGENT | {"target_update_interval": 8, "exploration_fraction": 0, "exploration_final_eps": 0.3},
    MAPPO: ON_POLICY,
}
_ONLY_ACTIONS = {StatefulSAC: spaces.Box, StatefulTD3: spaces.Box, StatefulDQN: spaces.Discrete}
TAKE_MASKS = [algorithm for algorithm in ALGORITHMS if _ONLY_ACTIONS.get(algorithm) is not spaces.Box]

SPIKING = {"encoder_kwargs": {"population_size": 4}, "lstm_hidden_size": 4}
CORES = {
    **{
        core: ("RecurrentPolicy", {"core": core, "core_kwargs": {"hidden_size": 8}})
        for core in ("lstm", "gru", "mingru", "lru", "mlp")
    },
    "matrix": (
        "RecurrentPolicy",
        {"core": "matrix", "core_kwargs": {"hidden_size": 8, "key_size": 4, "value_size": 2, "changes": True}},
    ),
    "attention": (
        "RecurrentPolicy",
        {"core": "attention", "core_kwargs": {"hidden_size": 8, "window": 5, "clock": True}},
    ),
    "spiking": ("SpikingPolicy", SPIKING),
    "adaptive": ("SpikingPolicy", SPIKING | {"core_kwargs": {"adaptation": "current", "weight_bits": 8}}),
    "snntorch": ("SpikingPolicy", SPIKING | {"core": SnnTorchCore, "core_kwargs": {"net": snntorch_net}}),
}

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
each_core = pytest.mark.parametrize("core", CORES)


_OTHERS = [algorithm for algorithm in ALGORITHMS if algorithm is not StatefulPPO]


def with_algorithms(name, values, **options):
    """PPO gets every value. The other algorithms share its step loop, and take turns."""
    others = sorted(_OTHERS, key=lambda each: each not in TAKE_MASKS)  # So that no value falls only to a skipped case.
    cases = [(StatefulPPO, value) for value in values] + in_turns(others, values)
    return pytest.mark.parametrize(("algorithm", name), cases, **options)


# PPO gets every core. The others get two each, which leaves every core with one of them.
some_pairs = pytest.mark.parametrize(
    ("algorithm", "core"), [(StatefulPPO, core) for core in CORES] + in_turns(2 * _OTHERS, CORES)
)


def takes(algorithm, action_space):
    return isinstance(action_space, _ONLY_ACTIONS.get(algorithm, spaces.Space))


def noise_for(algorithm, observations=None, prefers_box=False, env_class=Noise, **options):
    """A function that makes an env whose actions the algorithm takes."""
    choices = [spaces.Discrete(3), spaces.Box(-2, 3, (2,))][:: -1 if prefers_box else 1]
    actions = next(space for space in choices if takes(algorithm, space))
    return lambda: env_class(observations, actions, **options)


def tiny(algorithm, env=None, core="gru", policy_kwargs=None, **settings):
    """`env` is a function that makes one of two envs, or else is passed on as it is.

    The test is skipped if the algorithm is not for that env's actions.
    """
    env = noise_for(algorithm) if env is None else env
    env = make_vec_env(env, 2) if callable(env) else env
    actions = getattr(getattr(env, "unwrapped", env), "single_action_space", env.action_space)
    if algorithm in _ONLY_ACTIONS and not takes(algorithm, actions):
        pytest.skip(f"{algorithm.__name__} is not for {actions}")
    policy, options = CORES[core]
    options = options | {"net_arch": [8]} | (policy_kwargs or {})
    window = SHORT_WINDOW if "buffer_size" in ALGORITHMS[algorithm] and core != "mlp" else {}
    settings = ALGORITHMS[algorithm] | window | {"seed": 0, "device": "cpu"} | settings
    return algorithm(policy, env, policy_kwargs=options, **settings)


def optimizers(model):
    return list(model._optimizers().values())
