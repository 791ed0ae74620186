"""Moving what a policy without memory has learned into one that has a core."""

from typing import Any

import torch
from torch import nn

from sb3_stateful.cores import MLPCore
from sb3_stateful.cores.chain import NoCore
from sb3_stateful.networks.reparametrized import reparametrizations_of
from sb3_stateful.policies.recurrent import RecurrentPolicy

_OF_THE_CORE = ("core", "core_kwargs", "lstm_hidden_size", "n_lstm_layers", "lstm_kwargs")


def options_with_memory(policy: RecurrentPolicy, core: Any, core_kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Those of a :class:`RecurrentPolicy` with the layers of ``policy``, which read a core beside their old input."""
    if policy.has_memory:
        raise ValueError("This model already has memory. with_memory is for one with 'MlpPolicy' or the like.")
    if reparametrizations_of(policy):
        raise ValueError(
            "with_memory cannot carry pruning or a parametrisation over. Make it permanent first, with torch's "
            "prune.remove or remove_parametrizations."
        )
    networks = _networks(policy)
    kinds = {type(layer) for layers in networks.values() for layer in layers} - {nn.Linear}
    has_own_layers = policy.critic_core is None or policy.skip_connection
    if type(policy.actor_core) not in (NoCore, MLPCore) or has_own_layers or len(kinds) > 1:
        raise ValueError(
            "with_memory needs an actor and a critic that are each plain Linear layers with one kind of activation, as "
            "those of 'MlpPolicy' are."
        )
    widths = {
        name: [each.out_features for each in layers[:-1] if type(each) is nn.Linear]
        for name, layers in networks.items()
    }
    options = {name: value for name, value in policy.spec.given.items() if name not in _OF_THE_CORE}
    options |= {"activation_fn": kinds.pop()} if kinds and type(policy.actor_core) is MLPCore else {}
    options.pop("use_sde", None)
    return options | {"core": core, "core_kwargs": core_kwargs, "net_arch": widths, "skip_connection": True}


@torch.no_grad()
def carry_over(source: RecurrentPolicy, target: RecurrentPolicy) -> None:
    """The weights on the core's output start at 0, so ``target`` acts as ``source`` does until it learns."""
    weights = source.state_dict()
    wanted = target.state_dict()
    layers = ("actor_core.", "critic_core.", "mlp_extractor.", "action_net.", "value_net.")
    for name, weight in weights.items():
        if name in wanted and not name.startswith(layers):  # gSDE's log_std has a row for each input of the head.
            wanted[name][(*map(slice, weight.shape), ...)] = weight
    for name, weight in source.named_parameters():
        if name in wanted and not name.startswith(layers):
            target.get_parameter(name).requires_grad_(weight.requires_grad)
    for old_layers, new_layers in zip(_networks(source).values(), _networks(target).values(), strict=True):
        for old, new in zip(old_layers, new_layers[-len(old_layers) :], strict=True):
            if not isinstance(old, nn.Linear):  # An activation's settings may have been edited.
                vars(new).update({name: value for name, value in vars(old).items() if not name.startswith("_")})
            for name, old_weight in old.named_parameters():
                new_weight = new.get_parameter(name)
                new_weight.zero_()[tuple(map(slice, old_weight.shape))] = old_weight
                new_weight.requires_grad_(old_weight.requires_grad or new_weight.shape != old_weight.shape)


def _networks(policy: RecurrentPolicy) -> dict[str, list[Any]]:
    """The memoryless layers after the features extractor, in order, under the names that ``net_arch`` uses."""

    def layers(core: Any, hidden: Any, head: nn.Module) -> list[nn.Module]:
        return [*(core.net if isinstance(core, MLPCore) else ()), *hidden, head]

    return {
        "pi": layers(policy.actor_core, policy.mlp_extractor.policy_net, policy.action_net),
        "vf": layers(policy.critic_core, policy.mlp_extractor.value_net, policy.value_net),
    }
