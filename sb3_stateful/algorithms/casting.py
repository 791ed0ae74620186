"""Building a model's policy. In a game, ``policy`` or ``policy_kwargs`` may be a dict by agent."""

from collections.abc import Mapping
from typing import Any

from sb3_stateful._options import Kwargs, merged
from sb3_stateful._values import rule
from sb3_stateful.algorithms.policy_classes import our_class, our_options
from sb3_stateful.envs.batched import critic_only_keys
from sb3_stateful.envs.games import SOLO_AGENT
from sb3_stateful.envs.team import Team, names_of
from sb3_stateful.networks.features import has_only_small_images
from sb3_stateful.networks.options import ON_POLICY, PolicyOptions
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.policies.team import TeamPolicy


def policy_for(model: Any) -> Any:
    _complete_the_choice(model)
    role = model._role()._replace(defaults=model._policy_defaults or {})
    arguments = model.observation_space, model.action_space, model.lr_schedule
    for_all = {"use_sde": model.use_sde} if role.critic == "v" else {}
    if isinstance(model.policy_class, dict):
        options = {name: own | for_all for name, own in model.policy_kwargs.items()}
    else:
        options = model.policy_kwargs | for_all
    if model.game.is_solo:
        placed: dict[str, Any] = {} if role == ON_POLICY else {"role": role}
        return model.policy_class(*arguments, **options | placed)
    sharing = model.config.share_parameters, getattr(model.config, "centralized_critic", True)
    return TeamPolicy(*arguments, model.game.as_data(), model.policy_class, options, role, *sharing)


def _complete_the_choice(model: Any) -> None:
    """Put it in our terms. If agents differ, the class, the options and the defaults become dicts by agent."""
    chosen = model.policy_class, model.policy_kwargs
    by_agent = policies_by_agent(*chosen, model.game.team) if model._plays_games() else None
    if by_agent is None or model.game.is_solo:
        cls, options, defaults = _in_our_terms(model, *(by_agent[SOLO_AGENT] if by_agent else chosen))
    else:
        columns = zip(*(_in_our_terms(model, *each) for each in by_agent.values()), strict=True)
        cls, options, defaults = (dict(zip(by_agent, column, strict=True)) for column in columns)
    model.policy_class = cls
    model.config.policy_kwargs = options
    if model._policy_defaults is None:  # A file keeps the defaults that it was built with.
        model._policy_defaults = defaults


def _in_our_terms(model: Any, named: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    observed = [member.observation_space for member in model.game.team.members]
    options = our_options(named, given, observed, model._flattens_images)
    cls = our_class(named)
    defaults = model._default_networks(cls)
    if not model.game.is_solo and not issubclass(cls, SpikingPolicy):
        defaults["agent_ids"] = True
    if model.env is not None and (hidden := critic_only_keys(model.env)):
        defaults["critic_only_keys"] = hidden
    # A small image is often a grid of symbols, which dividing by 255 would make all alike.
    is_normalized = (defaults | options).get("normalize_observations") in (True, "continuous")
    if is_normalized and has_only_small_images(observed):
        defaults["normalize_images"] = False
    return cls, options, defaults


def policies_by_agent(
    policy: Any, options: Mapping[Any, Any], team: Team
) -> dict[str, tuple[Any, dict[str, Any]]] | None:
    """Each agent's policy and options, by its name as a string. ``None`` if neither argument names an agent.

    A key is an agent's name, or stands for all whose names differ from it only by a final number. Any other entry of
    ``options`` is for everyone.
    """
    known = {name for agent in team.agents for name in names_of(agent)}
    no_options = {str(key): value for key, value in options.items() if key not in PolicyOptions.model_fields}
    named = {key: value for key, value in no_options.items() if key in known}
    if not (named or isinstance(policy, Mapping)):
        return None
    policies = policy if isinstance(policy, Mapping) else dict.fromkeys(known, policy)
    policies = {str(key): each for key, each in policies.items()}
    keys = [*policies, *(key for key, value in no_options.items() if isinstance(value, Mapping))]
    if strangers := [key for key in keys if key not in known]:
        raise ValueError(f"There is no agent {strangers[0]!r} in this game. Its agents are {team.agents}.")
    common = {key: value for key, value in options.items() if str(key) not in named}
    result = {}
    for agent in team.agents:
        if not (chosen := [policies[name] for name in names_of(agent) if name in policies]):
            raise ValueError(f"The policy is a dict by agent, but has none for {agent!r}. Give every agent one.")
        own = common
        for name in names_of(agent):
            own = merged(own, rule(Kwargs)(f"policy_kwargs[{name!r}]", named.get(name)))
        result[str(agent)] = chosen[-1], own
    return result


def classes_in(policy: Any) -> list[Any]:
    return list(policy.values()) if isinstance(policy, Mapping) else [policy]
