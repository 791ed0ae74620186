"""The recommended settings of ``StatefulPPO``."""

import math
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_stateful._options import Kwargs, choose, merged
from sb3_stateful._values import Count, flag, is_none, positive_int, rule
from sb3_stateful.algorithms.recommended.spiking import spiking_settings
from sb3_stateful.algorithms.recommended.task import Settings, Task, falling
from sb3_stateful.cores import AttentionCore, Core, MatrixCore
from sb3_stateful.envs.actions import action_map
from sb3_stateful.masking.parts import sizes_of
from sb3_stateful.networks.named_cores import CORES, default_core_kwargs
from sb3_stateful.policies.recurrent import RecurrentPolicy

_ROLLOUT = 2048
_LEAST_STEPS = 32
_LEAST_BATCH = 32
_FEW_ACTIONS = 8
_FEW_AXES = 3
_RATE_FOR_PICTURES = 2.5e-4  # RL Zoo's for Atari


def ppo_settings(task: Task) -> Settings:
    overrides = task.overrides
    settings = rollout_settings(task, _ROLLOUT)
    n_steps = settings["n_steps"]
    n_rows = n_steps * task.n_envs
    n_minibatches = 16 if task.is_continuous else 8
    settings["batch_size"] = max(n_rows // n_minibatches, min(n_rows, _LEAST_BATCH))
    settings |= _for_box(task) if task.is_continuous else _for_choices(task)
    if task.has_pictures:
        settings["learning_rate"] = falling(_RATE_FOR_PICTURES)
    settings |= network_settings(task)
    if task.has_core and is_none(overrides.get("bptt_steps")):
        settings["bptt_steps"] = min(n_steps, 16 if task.is_continuous else 64 if _attends(task) else 128)
        settings["refresh_states"] = False
    return merged(settings, overrides)


def rollout_settings(task: Task, n_rows: int) -> Settings:
    overrides = task.overrides
    bptt_steps = rule(Count, optional=True)("bptt_steps", overrides.get("bptt_steps"))
    n_steps = max(n_rows // task.n_envs, _LEAST_STEPS, bptt_steps or 0)
    settings = {"n_steps": positive_int("n_steps", overrides.get("n_steps", n_steps)), "normalize_advantage": "running"}
    return settings | ({"sde_sample_freq": 4} if flag("use_sde", overrides.get("use_sde", False)) else {})


def network_settings(task: Task) -> Settings:
    """One agent's ``policy_kwargs``, and for a spiking actor any pruning."""
    options = task.inputs() | {"normalize_values": True} | _network(task)
    if log_std := _log_std(task):
        options["log_std_init"] = log_std
    if task.has_sets:
        options["share_features_extractor"] = False
    return merged({"policy_kwargs": options}, spiking_settings(task) if task.spikes else {})


def _for_box(task: Task) -> Settings:
    return {
        "learning_rate": falling(2e-3 if task.spikes else 5e-4),
        "n_epochs": 6 if task.has_core and not task.spikes else 10,
        "gamma": task.gamma(least=0.97),
        "gae_lambda": 0.95,
    }


def _log_std(task: Task) -> float:
    """With few axes, much noise keeps a walker from settling for standing still. With many, it only throws it over."""
    n_axes = int(action_map(task.action_space).continuous.sum())
    return round(max(math.log(_FEW_AXES / max(n_axes, _FEW_AXES)), -1), 2)


def _for_choices(task: Task) -> Settings:
    has_many = _has_many_actions(task)
    settings: Settings = {
        "learning_rate": falling(3e-3 if has_many else 2e-3 if task.has_core else 1e-3),
        "n_epochs": 4 if task.has_core and not task.spikes else 8,
        "gamma": task.gamma(),
        "gae_lambda": 0.5 if has_many else 0.95,
        "ent_coef": falling(0.1 if has_many else 0.005),
    }
    if task.has_symbols:  # A grid world often pays only at a far goal. The last 30% of the run is on its own rewards.
        settings["novelty_coef"] = LinearSchedule(0.005, 0.0, 0.7)
    if task.spikes:
        settings |= {"learning_rate": falling(5e-3), "gae_lambda": min(settings["gae_lambda"], 0.9)}
    if task.options.get("points_at"):
        settings |= {"learning_rate": falling(3e-3), "n_epochs": 6, "gae_lambda": 0.8, "ent_coef": falling(0.02)}
    # Attention is for looking things up, which pays at once, and finding where to look needs a clear signal.
    return settings | ({"n_epochs": 6, "gae_lambda": min(settings["gae_lambda"], 0.7)} if _attends(task) else {})


def _has_many_actions(task: Task) -> bool:
    """A head that scores rows learns them all at once, and a game with pictures pays long after the action."""
    is_exempt = task.has_pictures or bool(task.options.get("points_at"))
    return sum(sizes_of(task.action_space)) > _FEW_ACTIONS and not is_exempt


def _core_of(task: Task) -> Any:
    return task.options.get("core", "matrix" if RecurrentPolicy in task.policy.mro() else "lstm")


def _attends(task: Task) -> bool:
    return task.has_core and not task.spikes and choose("core", _core_of(task), CORES, Core) is AttentionCore


def _network(task: Task) -> Settings:
    if task.spikes:
        return {"lstm_kwargs": _spiking_critics_core(task), "skip_connection": True, "net_arch": {"vf": [128, 128]}}
    width = 128 if _has_many_actions(task) else 64
    layers: Settings = {"net_arch": {"pi": [width, width], "vf": [128, 128]}, "activation_fn": "tanh"}
    if not task.has_core:
        return layers
    if not task.is_continuous:
        layers = {"net_arch": [width], "activation_fn": "relu"}
    return _core(task) | layers | {"skip_connection": True}


def _spiking_critics_core(task: Task) -> Settings:
    return {} if "lstm_hidden_size" in task.options else {"hidden_size": 32}


def _core(task: Task) -> Settings:
    """A size that the user gave under sb3-contrib's name for it is left out."""
    options = task.options
    core = _core_of(task)
    wanted: Settings = {"hidden_size": 64}
    if _attends(task):
        wanted = {"hidden_size": 32, "window": 80, "clock": True}
    elif choose("core", core, CORES, Core) is MatrixCore and task.is_continuous:
        wanted = {"hidden_size": 32, "key_size": 16, "value_size": 4, "changes": True}
    given = [
        *rule(Kwargs)("lstm_kwargs", options.get("lstm_kwargs")),
        *["hidden_size"] * ("lstm_hidden_size" in options),
    ]
    core_kwargs = {name: value for name, value in default_core_kwargs(core, wanted).items() if name not in given}
    return {"core": core} | ({"core_kwargs": core_kwargs} if core_kwargs else {})
