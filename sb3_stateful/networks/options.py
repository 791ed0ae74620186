"""What a user may ask of a policy, and what an algorithm asks of it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import torch
from gymnasium import spaces
from pydantic import BeforeValidator, Discriminator, Tag
from torch import nn

from sb3_stateful._options import Activation, Kwargs, OptimizerClass, Options, Repeats
from sb3_stateful._values import Bound, ByPart, Count, Flag, Maybe, Number, is_none


def _unwrapped(net_arch: Any) -> Any:
    """Before 1.8, SB3 took a dict inside a list."""
    is_wrapped = isinstance(net_arch, list) and len(net_arch) == 1 and isinstance(net_arch[0], Mapping)
    return net_arch[0] if is_wrapped else net_arch


def _without_flags(entities: Any) -> Any:
    """A key, or a list of them, stands for sets whose rows all exist."""
    return (
        dict.fromkeys([entities] if isinstance(entities, str) else entities)
        if isinstance(entities, str | list)
        else entities
    )


_BY_KIND = Discriminator(lambda value: "dict" if isinstance(value, Mapping) else "list")
_Widths = Annotated[list[Count], Tag("list")] | Annotated[dict[str, list[Count]], Tag("dict")]


class PolicyOptions(Options):
    """Every ``policy_kwargs`` option. The policies describe them."""

    net_arch: Maybe[Annotated[_Widths, _BY_KIND, BeforeValidator(_unwrapped)]] = None
    activation_fn: Activation = nn.Tanh
    ortho_init: Flag = True
    features_extractor_class: Maybe[Any] = None
    features_extractor_kwargs: Kwargs = {}
    share_features_extractor: Flag = True
    normalize_images: Flag = True
    normalize_observations: Flag | Literal["continuous"] | list[Any] = False
    optimizer_class: OptimizerClass = torch.optim.Adam
    optimizer_kwargs: Maybe[dict[str, Any]] = None
    # Structure
    depends_on: ByPart = {}
    entities: Annotated[dict[str, Maybe[str]], BeforeValidator(_without_flags)] = {}
    points_at: Annotated[ByPart, BeforeValidator(lambda given: {"": given} if isinstance(given, str) else given)] = {}
    agent_ids: Flag = False
    # The Gaussian
    use_sde: Flag = False
    log_std_init: Number = 0.0
    full_std: Flag = True
    use_expln: Flag = False
    squash_output: Flag = False
    clip_mean: Bound = 2.0
    # Critics
    critic_only_keys: Annotated[list[Any], BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)] = []
    critic_extractor_class: Maybe[Any] = None
    normalize_values: Flag = False
    n_critics: Count = 2
    shared_lstm: Flag = False
    enable_critic_lstm: Flag = True
    # Cores
    core: Any = "lstm"
    core_kwargs: Kwargs = {}
    lstm_hidden_size: Maybe[Count] = None
    n_lstm_layers: Maybe[Repeats] = None
    lstm_kwargs: Kwargs = {}
    skip_connection: Flag = False
    # Spiking actors
    encoder: Any = None
    encoder_kwargs: Kwargs = {}
    decoder: Any = None
    decoder_kwargs: Kwargs = {}
    ticks: Maybe[Repeats] = None
    carry_state: Flag = True

    @classmethod
    def structure_in(cls, given: Mapping[str, Any]) -> "PolicyOptions":
        """Only the options about parts and sets, for those who need them before there is a policy."""
        names = given.keys() & {"depends_on", "entities", "points_at"}
        return cls.read("policy_kwargs", {name: given[name] for name in names if not is_none(given[name])})


class Seat(NamedTuple):
    """A policy's place in a game, where its observations come as flat rows."""

    view: list[spaces.Space]
    """What a centralised critic reads, side by side. It is empty for one that reads only its own observation."""
    is_state: bool
    """Whether that is the game's state, which a user's features extractor is not for."""
    n_more: int = 0
    """The number of columns after those, which tell a V critic whose move it values."""
    id_width: int = 0
    """The number of columns right after an agent's own observation, which tell a shared actor who it is."""
    has_spiking_peer: bool = False


class Role(NamedTuple):
    """What an algorithm asks a policy class for. The defaults are PPO's."""

    head: Literal["stochastic", "differentiable", "squashed_gaussian", "action_values"] = "stochastic"
    critic: Literal["v", "q"] | None = "v"
    defaults: Mapping[str, Any] = {}
    """Options beneath the user's. Of their ``core_kwargs``, a built-in core gets those that it takes."""
    seat: Seat | None = None
    n_context: int = 0
    """The number of columns that a Q critic reads beside observations and actions."""
    has_normalizer: bool = True
    """False where a team normalises its observations before they reach the policy."""
    action_width: int = 0
    """That of all the actions that a Q critic reads."""

    def refused(self) -> dict[str, str]:
        """The options that this method has no use for, each with the reason."""
        if self.critic == "v":
            return {"n_critics": "PPO's advantages come from one critic, and it takes no minimum of several"}
        of_gaussian = ["use_sde", "full_std", "use_expln", "squash_output"]
        of_gaussian += ["log_std_init"] * (self.head != "squashed_gaussian")
        of_critics = ("critic_only_keys", "n_critics", "shared_lstm", "share_features_extractor") * (not self.critic)
        of_structure = ["depends_on", "points_at"] + ["entities"] * (self.seat is not None)
        return {
            **dict.fromkeys(of_structure, "only StatefulPPO and MAPPO have the network for it. Use one of those"),
            **dict.fromkeys(of_gaussian, "it describes how PPO's Gaussian explores, and this method has none"),
            **dict.fromkeys(of_critics, "DQN's one network both acts and values, so there is no critic"),
            "normalize_values": "it scales by whole returns, which replay's short targets lack. Use VecNormalize",
        }


ON_POLICY = Role()
