"""Playing some episodes, and keeping what it takes to run one agent's actor on them again."""

import contextlib
import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from sb3_stateful.cores import Core, State
from sb3_stateful.envs.normalization import trained_statistics
from sb3_stateful.evaluation import evaluate_policy
from sb3_stateful.networks.actor import actor_of, frozen_copy, policy_of


class Subject(NamedTuple):
    """An actor to measure. Its functions take a batch of the observations that :func:`play` keeps."""

    network: nn.Module
    """It holds the actor's weights, and may hold others."""
    core: Core | None
    features: Callable[[Any], Tensor] | None
    """What the core is fed. Both are ``None`` for one of SB3's own policies."""
    act: Callable[[Any, State], State]


class Played(NamedTuple):
    episodes: list[list[Any]]
    """For each step at which the agent acted, its observation as a batch of one."""
    mean_return: float


def subject_of(model: Any, agent: Any) -> Subject:
    policy = policy_of(model)
    if agent is None and not hasattr(policy, "as_actor") and not isinstance(policy, RecurrentActorCriticPolicy):
        return Subject(policy, None, None, lambda obs, _: policy.predict(obs, deterministic=True)[1] or ())
    actor_of(model, agent)  # This raises for what cannot be measured, before a copy is tried.
    policy = frozen_copy(model)
    actor = actor_of(policy, agent)

    def act_alone(obs: Any, state: State) -> State:
        return actor(policy.obs_to_tensor(obs)[0], _no_starts(obs), None, state)[1]

    def act_in_team(features: np.ndarray, state: State) -> State:
        return actor.core.unroll(torch.from_numpy(features)[None], state, _no_starts(features)[None]).state

    if hasattr(policy, "team"):
        return Subject(actor.core, actor.core, torch.from_numpy, act_in_team)
    return Subject(policy, actor.core, lambda obs: actor.features(policy.obs_to_tensor(obs)[0]), act_alone)


def _no_starts(obs: Any) -> Tensor:
    return torch.zeros(len(next(iter(obs.values())) if isinstance(obs, dict) else obs), dtype=torch.bool)


def batched(observations: list[Any]) -> Any:
    return tree_map(lambda *rows: np.concatenate(rows), *observations)


def play(model: Any, env: VecEnv, agent: Any, **options: Any) -> Played:
    """:param options: Those of :func:`evaluate_policy`."""
    game = getattr(policy_of(model), "game", None)
    index = 0 if game is None or agent is None else game.team.index(agent)
    episodes: list[list[Any]] = []
    running: dict[int, list[Any]] = defaultdict(list)
    own_rewards: list[float] = []

    def keep(step: dict[str, Any], _: Any) -> None:
        """SB3's evaluation calls this for each env whose step counts."""
        env = step["i"]
        obs = tree_map(lambda part: part[env : env + 1].copy(), step["observations"])
        if game is None:
            running[env].append(obs)
        else:
            observed = game.observe(obs, None)
            own_rewards.append(game.outcome(np.array([step["reward"]]), [step["info"]]).rewards[0, index])
            if observed.acting[0, index]:
                running[env].append(observed.features[:, game.team.members[index].features])
        if step["done"]:
            episodes.append(running.pop(env, []))

    returns, _ = evaluate_policy(model, env, callback=keep, warn=False, return_episode_rewards=True, **options)
    if not any(episodes):
        raise ValueError(f"Agent {agent!r} never acted in these {len(episodes)} episodes. Play more of them.")
    has_others = game is not None and game.team.n_agents > 1
    mean_return = np.sum(own_rewards) / len(episodes) if has_others else np.mean(returns)
    return Played(list(filter(None, episodes)), float(mean_return))


@contextlib.contextmanager
def with_statistics_of(baseline: Any, env: VecEnv) -> Iterator[None]:
    """Inside ``with``, a ``VecNormalize`` of ``env`` treats observations as they were when ``baseline`` trained."""
    normalize, statistics = unwrap_vec_normalize(env), trained_statistics(baseline)
    if normalize is None or (statistics is None and not normalize.norm_obs):
        yield
        return
    before = {name: getattr(normalize, name, None) for name in ("norm_obs", "obs_rms", "clip_obs")}
    if statistics is None:
        normalize.norm_obs = False
    elif statistics and normalize.norm_obs:
        normalize.obs_rms = by_key = copy.deepcopy(normalize.obs_rms)
        for key, (mean, std, limit) in statistics.items():
            running = by_key[key] if isinstance(by_key, dict) else by_key
            running.mean, running.var, normalize.clip_obs = mean, std**2 - normalize.epsilon, limit.max()
    else:
        warnings.warn(
            "The baseline was trained under VecNormalize, but its statistics cannot be put into this env's, so its "
            "return may be too low. Load it with the VecNormalize that it had, and give an env that has none.",
            stacklevel=4,
        )
    try:
        yield
    finally:
        vars(normalize).update(before)
