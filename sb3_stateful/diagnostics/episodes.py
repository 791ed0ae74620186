"""Playing some episodes, and keeping what it takes to run one agent's actor on them again."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from torch.utils._pytree import tree_map

from sb3_stateful.envs.normalization import trained_statistics
from sb3_stateful.evaluation import evaluate_policy
from sb3_stateful.networks.actor import Actor, actor_of, policy_of
from sb3_stateful.networks.picklable import Picklable


def subject_of(model: Any, agent: Any) -> Actor:
    """The actor to measure. A policy of SB3's own is not copied, since it may hold a graph."""
    policy = policy_of(model)
    if agent is None and not isinstance(policy, Picklable | RecurrentActorCriticPolicy):
        return Actor(policy)
    actor = actor_of(model, agent)
    actor.refuse_overrides("spike_report", "unroll")
    return actor


def batched(actor: Actor, observations: list[Any]) -> Any:
    """Some of the observations that :func:`play` keeps, as the actor's policy takes them."""
    obs = tree_map(lambda *rows: np.concatenate(rows), *observations)
    if actor.columns is None:
        return actor.policy.obs_to_tensor(obs)[0]
    return actor.scaled(torch.from_numpy(obs[:, actor.columns]))


def play(model: Any, env: VecEnv, agent: Any, **options: Any) -> tuple[list[list[Any]], float]:
    """The episodes, and their mean return. ``options`` are those of :func:`evaluate_policy`.

    For each step at which the agent acted, an episode holds what ``predict`` was given, as a batch of one.
    """
    game = getattr(policy_of(model), "game", None)
    index = 0 if game is None or agent is None else game.team.index(agent)
    episodes: list[list[Any]] = []
    running: dict[int, list[Any]] = defaultdict(list)
    own_rewards: list[float] = []

    def keep(step: dict[str, Any], _: Any) -> None:
        """SB3's evaluation calls this for each env whose step counts."""
        env = step["i"]
        obs = tree_map(lambda part: part[[env]], step["observations"])
        if game is None or game.observe(obs).acting[0, index]:
            running[env].append(obs)
        if game is not None:
            own_rewards.append(step["info"]["rewards"][index])
        if step["done"]:
            episodes.append(running.pop(env, []))

    returns, _ = evaluate_policy(model, env, callback=keep, warn=False, return_episode_rewards=True, **options)
    if not any(episodes):
        raise ValueError(f"Agent {agent!r} never acted in these {len(episodes)} episodes. Play more of them.")
    return list(filter(None, episodes)), float(np.sum(own_rewards or returns)) / len(episodes)


@contextlib.contextmanager
def with_statistics_of(baseline: Any, env: VecEnv) -> Iterator[None]:
    """Inside ``with``, a ``VecNormalize`` of ``env`` treats observations as they were when ``baseline`` trained."""
    with contextlib.ExitStack() as undo:
        if (normalize := unwrap_vec_normalize(env)) is not None:
            statistics = trained_statistics(baseline)
            if statistics is None:
                theirs = VecNormalize(normalize.venv, norm_obs=False)
            else:
                statistics.give_to(theirs := VecNormalize(normalize.venv, **statistics.settings))
            undo.callback(vars(normalize).update, dict(vars(normalize)))
            vars(normalize).update(vars(theirs))
        yield
