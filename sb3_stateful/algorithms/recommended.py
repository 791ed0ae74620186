"""Settings under which PPO learns most small tasks. ``docs/getting-started.md`` gives their reasons."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule

from sb3_stateful._options import Kwargs, choose, merged
from sb3_stateful._values import Count, flag, is_none, positive_int, rule
from sb3_stateful.algorithms.policy_classes import our_class
from sb3_stateful.cores import AttentionCore, Core
from sb3_stateful.networks.named_cores import CORES, default_core_kwargs
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy

N_ENVS = 16
_LEAST_STEPS = 32
_LEAST_BATCH = 32
_FEW_ACTIONS = 8

Settings = dict[str, Any]


def recommended_settings(policy: type, action_space: spaces.Space, n_envs: int, overrides: Settings) -> Settings:
    """The arguments of ``StatefulPPO`` after its policy and its env."""
    options = rule(Kwargs)("policy_kwargs", overrides.get("policy_kwargs"))
    options = {name: value for name, value in options.items() if not is_none(value)}
    is_box = isinstance(action_space, spaces.Box)
    has_many = not is_box and spaces.flatdim(action_space) > _FEW_ACTIONS
    rollout, n_minibatches = (4096, 16) if is_box else (1024, 4)
    bptt_steps = rule(Count, optional=True)("bptt_steps", overrides.get("bptt_steps"))
    n_steps = max(rollout // n_envs, _LEAST_STEPS, bptt_steps or 0)
    n_steps = positive_int("n_steps", overrides.get("n_steps", n_steps))
    n_rows = n_steps * n_envs
    settings: Settings = {
        "learning_rate": _falling(2e-3),
        "n_steps": n_steps,
        "batch_size": max(n_rows // n_minibatches, min(n_rows, _LEAST_BATCH)),
        "n_epochs": 6,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "ent_coef": 0.005,
        "policy_kwargs": {"normalize_observations": True, "normalize_values": True},
    }
    if is_box:
        settings |= {"n_epochs": 10, "gamma": 0.95, "ent_coef": 0.0, "use_sde": True}
        settings["policy_kwargs"]["log_std_init"] = -1.0
    if has_many:
        settings |= {"learning_rate": _falling(3e-3), "gae_lambda": 0.8, "ent_coef": 0.02}
    settings = merged(settings, _for_network(policy, options, 128 if has_many else 64))
    settings = merged(settings, overrides | {"policy_kwargs": options})
    return _following(settings, policy, 16 if is_box else 64) | settings


def _falling(learning_rate: float) -> LinearSchedule:
    return LinearSchedule(learning_rate, 0.0, 1.0)


def _for_network(policy: type, options: Settings, width: int) -> Settings:
    if issubclass(our_class(policy), FeedForwardPolicy):
        return {"policy_kwargs": {"net_arch": [width, width], "activation_fn": "relu"}}
    if issubclass(our_class(policy), SpikingPolicy):
        coding = {} if options.keys() & {"encoder", "encoder_kwargs"} else {"encoder": "direct"}
        readout = {} if "decoder" in options else {"decoder": "membrane", "decoder_kwargs": {"beta": 0.35}}
        return {"learning_rate": _falling(3e-3), "policy_kwargs": coding | readout}
    core = options.get("core", "gru" if RecurrentPolicy in policy.mro() else "lstm")
    width_of_core = 32 if choose("core", core, CORES, Core) is AttentionCore else 64
    defaults = default_core_kwargs(core, {"hidden_size": width_of_core, "window": 80, "clock": True})
    given = [
        *rule(Kwargs)("lstm_kwargs", options.get("lstm_kwargs")),
        *["hidden_size"] * ("lstm_hidden_size" in options),
    ]
    core_kwargs = {name: value for name, value in defaults.items() if name not in given}
    layers = {"net_arch": [width], "activation_fn": "relu", "skip_connection": True}
    return {"policy_kwargs": {"core": core} | ({"core_kwargs": core_kwargs} if core_kwargs else {}) | layers}


def _following(settings: Settings, policy: type, longest_chunk: int) -> Settings:
    """The settings that depend on others, which may have been overridden."""
    following: Settings = {"sde_sample_freq": 4} if flag("use_sde", settings.get("use_sde", False)) else {}
    if "bptt_steps" not in settings and not issubclass(our_class(policy), FeedForwardPolicy):
        following |= {"bptt_steps": min(positive_int("n_steps", settings["n_steps"]), longest_chunk)}
        following |= {"refresh_states": False}
    return following
