"""What the recommended settings may depend on, and the choices that all algorithms make alike."""

from typing import Any, NamedTuple

from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._values import is_none
from sb3_stateful.algorithms.casting import classes_in, policies_by_agent
from sb3_stateful.algorithms.policy_classes import has_core, our_class
from sb3_stateful.envs.batched import time_limit
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.spaces import check_action_space, parts_of
from sb3_stateful.envs.team import Team
from sb3_stateful.networks.boards import BoardExtractor, is_board
from sb3_stateful.networks.features import channels_first, default_extractor, has_only_small_images
from sb3_stateful.networks.spiking import is_events
from sb3_stateful.networks.symbols import SymbolExtractor
from sb3_stateful.policies.spiking import SpikingPolicy

Settings = dict[str, Any]

_HORIZONS_IN_AN_EPISODE = 5
_USUAL_GAMMA = 0.99
_HIGHEST_GAMMA = 0.995


class Task(NamedTuple):
    """:param overrides: The user's settings, which always have ``policy_kwargs``."""

    policy: Any
    team: Team
    n_envs: int
    time_limit: int | None
    overrides: Settings

    @classmethod
    def of(cls, policy: Any, env: VecEnv, overrides: Settings) -> "Task":
        check_action_space(env.action_space)
        return cls(policy, Game.of(env).team, env.num_envs, time_limit(env), overrides)._with(
            overrides["policy_kwargs"]
        )

    def _with(self, options: Settings) -> "Task":
        given = {name: value for name, value in options.items() if not is_none(value)}
        return self._replace(overrides=self.overrides | {"policy_kwargs": given})

    @property
    def by_agent(self) -> dict[str, "Task"]:
        """The task as each agent of a game has it, by its name as a string."""
        own = policies_by_agent(self.policy, self.options, self.team) or {}
        tasks = {}
        for agent, pair in self.team.spaces.items():
            policy, options = own.get(str(agent), (self.policy, self.options))
            tasks[str(agent)] = self._replace(policy=policy, team=Team({agent: pair}))._with(options)
        return tasks

    @property
    def observation_space(self) -> spaces.Space:
        return self.team.members[0].observation_space

    @property
    def action_space(self) -> spaces.Space:
        return self.team.members[0].actions.space

    @property
    def options(self) -> Settings:
        return self.overrides["policy_kwargs"]

    @property
    def is_continuous(self) -> bool:
        return bool(self.team.continuous.all())

    @property
    def has_sets(self) -> bool:
        return bool(self.options.get("entities"))

    @property
    def has_core(self) -> bool:
        return any(map(has_core, classes_in(self.policy)))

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

    @property
    def has_board(self) -> bool:
        return self._extractor() is BoardExtractor

    @property
    def has_symbols(self) -> bool:
        return self._extractor() is SymbolExtractor

    def _extractor(self) -> type | None:
        """For a grid that is too small for SB3's CNN: of symbols if it is an image, and else of planes."""
        has_own = self.options.keys() & {"features_extractor_class", "normalize_images"}
        if has_own or self.spikes or self.has_sets or self.has_pictures:
            return None
        if has_only_small_images([self.observation_space]):
            return SymbolExtractor
        return BoardExtractor if any(map(is_board, parts_of(self.observation_space).values())) else None

    def inputs(self) -> Settings:
        """The options for reading observations."""
        if self.has_events:
            return {}
        extractor = self._extractor()
        reading = {} if extractor is None else {"features_extractor_class": extractor, "normalize_images": True}
        return {"normalize_observations": "continuous"} | reading

    def gamma(self, least: float = _USUAL_GAMMA) -> float:
        """It looks a fifth of the time limit ahead."""
        if self.time_limit is None:
            return _USUAL_GAMMA
        return round(min(max(1 - _HORIZONS_IN_AN_EPISODE / self.time_limit, least), _HIGHEST_GAMMA), 4)


def falling(first: float, last: float = 0.0) -> LinearSchedule:
    return LinearSchedule(first, last, 1.0)
