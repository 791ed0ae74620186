"""The layers after an actor's and a critic's core, under the names and with the initial weights that SB3 gives them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn

from sb3_stateful.cores import MLPCore, State
from sb3_stateful.cores.chain import NoCore
from sb3_stateful.cores.states import PolicyState
from sb3_stateful.networks.distributions import DiscreteDistribution


class ActorOutput(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    parameters: Tensor
    """The logits or the means."""
    latent: Tensor
    """What gSDE's noise multiplies."""
    memory: Tensor
    """What the layers after the core read, and so does a critic that shares the core."""
    state: State
    stats: dict[str, Tensor]
    features: Tensor
    """``[T, B, F]``: what the core itself gave."""


class PolicyOutput(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    distribution: Distribution
    values: Tensor
    state: PolicyState
    actor: ActorOutput


def hidden_layers(
    actor_size: int, actor: Sequence[int], critic_size: int, critic: Sequence[int], activation: type[nn.Module]
) -> MlpExtractor:
    """SB3's ``MlpExtractor``, except that the two networks may differ in the size of their input."""
    both = MlpExtractor(actor_size, {"pi": list(actor)}, activation, "cpu")
    of_critic = MlpExtractor(critic_size, {"vf": list(critic)}, activation, "cpu")
    both.value_net, both.latent_dim_vf = of_critic.value_net, of_critic.latent_dim_vf
    return both


def action_head(policy: ActorCriticPolicy, input_size: int) -> nn.Module:
    """The layer that gives the logits or means. For Box actions, ``policy`` also gets its ``log_std``."""
    if isinstance(policy.action_dist, DiscreteDistribution):
        return policy.action_dist.proba_distribution_net(input_size)
    head = policy.action_dist.proba_distribution_net(input_size, log_std_init=policy.log_std_init)
    layer, policy.log_std = head  # type: ignore[misc]
    return layer


def init_orthogonally(policy: ActorCriticPolicy, action_net: nn.Module | None) -> None:
    """With SB3's gains. Cores with memory are left out, since each has an initialisation of its own."""
    hidden = [policy.pi_features_extractor, policy.vf_features_extractor, policy.mlp_extractor]
    hidden += [core for core in policy.children() if isinstance(core, MLPCore)]
    gains = dict.fromkeys(hidden, 2**0.5) | {action_net: 0.01, policy.value_net: 1.0}
    if isinstance(policy.actor_core, NoCore) and not policy.share_features_extractor:  # Stock PPO draws these last.
        gains = dict(sorted(gains.items(), key=lambda pair: pair[0] in hidden[:2]))
    for module, gain in gains.items():
        if module is not None:
            module.apply(partial(policy.init_weights, gain=gain))
