"""The recommended settings of SAC, TD3 and DQN. With a core, the constructors' defaults already are most of them."""

from sb3_stateful._options import merged
from sb3_stateful._values import rule
from sb3_stateful.algorithms.off_policy_config import Frequency, OffPolicyConfig
from sb3_stateful.algorithms.recommended.spiking import spiking_settings
from sb3_stateful.algorithms.recommended.task import Settings, Task, falling

_FOR_PICTURES = {"learning_rate": 1e-4, "buffer_size": 100_000, "batch_size": 32}  # RL Zoo's for Atari
_MOST_UPDATES = 32  # For one step of all envs
_MOST_GROWTH = 16  # Of a batch
_FIRST_STEPS = 8  # Each of very many envs takes these before the first update.


def sac_settings(task: Task) -> Settings:
    return _settings(task, _for_box(task), steps_per_update=1)


def td3_settings(task: Task) -> Settings:
    exploration = {} if task.has_core else {"action_noise": 0.2, "logit_penalty": 2e-3}
    return _settings(task, _for_box(task) | exploration, steps_per_update=1)


def dqn_settings(task: Task) -> Settings:
    if task.has_core:
        return _settings(task, {}, steps_per_update=16)
    learning = {"learning_rate": falling(1e-3, 5e-5), "batch_size": 128, "gamma": 0.99, "n_steps": 5}
    settings = learning | {"target_update_interval": 2000, "policy_kwargs": {"net_arch": [128, 128]}}
    return _settings(task, settings, steps_per_update=4)


def _for_box(task: Task) -> Settings:
    if task.has_core:
        return {}
    learning = {"learning_rate": falling(1e-3, 1e-4), "batch_size": 256, "tau": 0.01}
    return learning | {"gamma": min(task.gamma(least=0.98), 0.99), "policy_kwargs": {"net_arch": [128, 128]}}


def update_frequency(task: Task, steps_per_update: int, batch_size: int) -> Settings:
    """Whatever ``train_freq`` is, as many updates for each transition. With very many envs, fewer and larger ones."""
    crowding = max(task.n_envs / steps_per_update / _MOST_UPDATES, 1)
    train_freq = task.overrides.get("train_freq", max(steps_per_update // task.n_envs, 1))
    count, unit = rule(Frequency)("train_freq", train_freq)
    n_updates = max(round(count * task.n_envs / steps_per_update / crowding), 1)
    settings = {
        "learning_starts": 1000,
        "train_freq": train_freq,
        "gradient_steps": n_updates if unit == "step" else -1,
    }
    if crowding > 1:
        settings["learning_starts"] = max(1000, _FIRST_STEPS * task.n_envs)
        settings["batch_size"] = batch_size * round(min(crowding, _MOST_GROWTH))
    return settings


def _settings(task: Task, own: Settings, steps_per_update: int) -> Settings:
    batch_size = own.get("batch_size", OffPolicyConfig.default("batch_size"))
    settings = merged({"policy_kwargs": task.inputs()}, own) | update_frequency(task, steps_per_update, batch_size)
    if task.spikes:
        settings = merged(settings, spiking_settings(task))
    if task.has_pictures:
        settings |= _FOR_PICTURES
        settings["policy_kwargs"].pop("net_arch", None)
    return merged(settings, task.overrides)
