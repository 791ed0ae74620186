"""Which policy each agent of a game gets, where ``policy`` or ``policy_kwargs`` is a dict by agent."""

from collections.abc import Mapping
from typing import Any

from sb3_stateful._options import Kwargs, merged
from sb3_stateful._values import rule
from sb3_stateful.envs.team import Team, names_of
from sb3_stateful.networks.options import PolicyOptions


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
