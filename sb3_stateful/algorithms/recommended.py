"""Settings under which PPO learns most small tasks."""

from typing import Any, TypeVar

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from sb3_stateful._options import merged

Model = TypeVar("Model")


def recommended(algorithm: Any, policy: Any, env: Any, overrides: dict[str, Any]) -> Any:
    n_envs = overrides.pop("n_envs", 16)
    env = make_vec_env(env, n_envs)
    settings = {"n_steps": 64, "batch_size": 256, "n_epochs": 6, "gamma": 0.98, "gae_lambda": 0.9, "ent_coef": 0.005}
    settings["learning_rate"] = LinearSchedule(2e-3, 0, 1)
    pk = {"normalize_observations": True, "normalize_values": True}
    if policy == "RecurrentPolicy":
        pk |= {"core": "gru", "core_kwargs": {"hidden_size": 64}, "net_arch": [64], "activation_fn": "relu", "skip_connection": True}
    return algorithm(policy, env, **merged(settings | {"policy_kwargs": pk}, overrides))
