"""The recommended settings of MAPPO, MADDPG and MATD3."""

from collections.abc import Callable

from sb3_stateful._options import merged
from sb3_stateful._values import is_none
from sb3_stateful.algorithms.recommended.off_policy import update_frequency
from sb3_stateful.algorithms.recommended.ppo import network_settings, rollout_settings
from sb3_stateful.algorithms.recommended.spiking import spiking_settings
from sb3_stateful.algorithms.recommended.task import Settings, Task, falling
from sb3_stateful.training.snapshots import has_two_sides

_ROLLOUT = 4096
_LEAST_GAMMA = 0.9


def mappo_settings(task: Task) -> Settings:
    team = task.team
    settings = rollout_settings(task, _ROLLOUT)
    largest_group = max(map(len, team.groups(_shares(task))))
    n_moves = settings["n_steps"] * task.n_envs * (1 if team.takes_turns else largest_group)
    settings |= {
        "batch_size": max(n_moves // 16, 32),
        "n_epochs": 5,
        "learning_rate": falling(2e-3),
        "gamma": task.gamma(_LEAST_GAMMA),
        "gae_lambda": 0.8,
        "ent_coef": 0.0 if task.is_continuous else falling(0.01),
        "share_parameters": _shares(task),
    }
    if team.takes_turns:
        settings |= {"centralized_critic": False, "n_epochs": 3, "ent_coef": falling(0.1, 0.02)}
        settings |= {"snapshot_share": 0.3} if has_two_sides(team) and not task.overrides.get("fixed_agents") else {}
    if task.has_core and is_none(task.overrides.get("bptt_steps")):
        settings["bptt_steps"] = min(settings["n_steps"], 16)
        settings["refresh_states"] = False
    return _with_networks(task, settings, _mappo_networks)


def _mappo_networks(task: Task) -> Settings:
    settings = network_settings(task)
    if not task.has_core:
        layers = [128] if task.has_board else [128, 128]
        settings["policy_kwargs"] |= {"net_arch": {"pi": layers, "vf": layers}}
    return merged(settings, {"policy_kwargs": {"activation_fn": "relu"}}) if task.has_board else settings


def maddpg_settings(task: Task) -> Settings:
    settings = update_frequency(task, steps_per_update=32, batch_size=256) | {
        "learning_rate": falling(3e-3, 3e-4),
        "gamma": min(task.gamma(_LEAST_GAMMA), 0.98),
        "n_steps": 3,
        "share_parameters": _shares(task),
    }
    if task.is_continuous:
        settings |= {"action_noise": 0.4, "logit_penalty": 1e-4}
    return _with_networks(task, settings, _maddpg_networks)


def _maddpg_networks(task: Task) -> Settings:
    layers = {} if task.has_core else {"net_arch": [128, 128]}
    return merged({"policy_kwargs": task.inputs() | layers}, spiking_settings(task) if task.spikes else {})


def _shares(task: Task) -> bool:
    """Whether any agents have the same spaces, policy and options."""
    alike = [(each.observation_space, each.action_space, each.policy, each.options) for each in task.by_agent.values()]
    return any(alike.count(each) > 1 for each in alike)


def _with_networks(task: Task, settings: Settings, networks_for: Callable[[Task], Settings]) -> Settings:
    """``settings``, each agent's ``policy_kwargs``, and the user's overrides."""
    by_agent = {name: merged(networks_for(own), own.overrides) for name, own in task.by_agent.items()}
    first, *others = by_agent.values()
    if all(each == first for each in others):
        return merged(settings, first)
    return settings | task.overrides | {"policy_kwargs": {name: x["policy_kwargs"] for name, x in by_agent.items()}}
