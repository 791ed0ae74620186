"""What the recommended settings may depend on, and the choices that all algorithms make alike."""

from typing import Any, NamedTuple

from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._options import Kwargs
from sb3_stateful._values import is_none, rule
from sb3_stateful.algorithms.policy_classes import our_class
from sb3_stateful.envs.batched import time_limit
from sb3_stateful.envs.spaces import check_action_space, parts_of
from sb3_stateful.masking.parts import sizes_of
from sb3_stateful.networks.features import channels_first, default_extractor, has_only_small_images
from sb3_stateful.networks.spiking import is_events
from sb3_stateful.networks.symbols import SymbolExtractor
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.spiking import SpikingPolicy

Settings = dict[str, Any]

_HORIZONS_IN_AN_EPISODE = 5
_USUAL_GAMMA = 0.99
_HIGHEST_GAMMA = 0.995


class Task(NamedTuple):
    """:param overrides: The user's settings. Their ``policy_kwargs`` are a dict that holds no ``None``."""

    policy: type
    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int
    time_limit: int | None
    overrides: Settings

    @classmethod
    def of(cls, policy: type, env: VecEnv, overrides: Settings) -> "Task":
        check_action_space(env.action_space)
        options = rule(Kwargs)("policy_kwargs", overrides.get("policy_kwargs"))
        overrides = overrides | {"policy_kwargs": {name: x for name, x in options.items() if not is_none(x)}}
        return cls(policy, env.observation_space, env.action_space, env.num_envs, time_limit(env), overrides)

    @property
    def options(self) -> Settings:
        return self.overrides["policy_kwargs"]

    @property
    def is_continuous(self) -> bool:
        return not sizes_of(self.action_space)

    @property
    def has_sets(self) -> bool:
        return bool(self.options.get("entities"))

    @property
    def has_core(self) -> bool:
        return not issubclass(our_class(self.policy), FeedForwardPolicy)

    @property
    def spikes(self) -> bool:
        return issubclass(our_class(self.policy), SpikingPolicy)

    @property
    def has_pictures(self) -> bool:
        """Whether an image is large enough for SB3's CNN."""
        parts = parts_of(channels_first(self.observation_space)).values()
        return NatureCNN in map(default_extractor, parts) and not self.has_events

    @property
    def has_events(self) -> bool:
        return self.spikes and is_events(self.options.get("encoder"))

    def inputs(self) -> Settings:
        """The options for reading observations."""
        if self.has_events:
            return {}
        has_own = bool(
            self.options.keys() & {"features_extractor_class", "features_extractor_kwargs", "normalize_images"}
        )
        has_symbols = has_only_small_images([self.observation_space]) and not (has_own or self.spikes or self.has_sets)
        symbols = {"features_extractor_class": SymbolExtractor, "normalize_images": True} if has_symbols else {}
        return {"normalize_observations": "continuous"} | symbols

    def gamma(self, least: float = _USUAL_GAMMA) -> float:
        """It looks a fifth of the time limit ahead."""
        if self.time_limit is None:
            return _USUAL_GAMMA
        return round(min(max(1 - _HORIZONS_IN_AN_EPISODE / self.time_limit, least), _HIGHEST_GAMMA), 4)


def falling(first: float, last: float = 0.0) -> LinearSchedule:
    return LinearSchedule(first, last, 1.0)
