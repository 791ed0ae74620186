"""What SAC, TD3 and DQN share: one agent in a Gymnasium env, with SB3's defaults or those that suit memory."""

from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._options import POLICY_OPTIONS
from sb3_stateful._values import flag, is_none
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.envs.batched import not_for_games
from sb3_stateful.envs.games import Game, SoloGame
from sb3_stateful.envs.team import Agent
from sb3_stateful.networks.named_cores import small_core
from sb3_stateful.networks.team_features import needs_extractor
from sb3_stateful.policies.team import TeamPolicy

FALLING = LinearSchedule(2e-3, 1e-4, 1.0)
"""The default learning rate with memory. At a constant one, the last model is often far from the best."""

_NO_SDE = "there is no gSDE here. Use action_noise"
_OWN_REPLAY = "replay here keeps whole episodes in order, and each observation once. Leave it out"
# SB3's arguments that have no meaning here, each with a test for the value that asks for nothing, and the reason.
_UNSUPPORTED = {
    "use_sde": (lambda value: not flag("use_sde", value), _NO_SDE),
    "use_sde_at_warmup": (lambda value: not flag("use_sde_at_warmup", value), _NO_SDE),
    "sde_sample_freq": (lambda value: value == -1, _NO_SDE),
    "optimize_memory_usage": (lambda value: not flag("optimize_memory_usage", value), _OWN_REPLAY),
    "replay_buffer_class": (is_none, _OWN_REPLAY),
    "replay_buffer_kwargs": (lambda value: is_none(value) or not value, _OWN_REPLAY),
}


class OffPolicyAgent(OffPolicy):
    _action_space: ClassVar[type[spaces.Space]]
    _outputs: ClassVar[str]
    """What the actor gives. See :class:`TeamPolicy`."""
    _sb3_layers: ClassVar[tuple[list[int], list[int]]]
    """SB3's ``net_arch``: for vectors, and after a CNN."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        unknown = dict(arguments["unknown"])
        for name, (is_off, reason) in _UNSUPPORTED.items():
            if name in unknown and not is_off(value := unknown.pop(name)):
                raise ValueError(f"{self.algorithm_name} does not support {name}={value!r}, because {reason}.")
        super().__init__(arguments | {"unknown": unknown})

    def _check_game(self, game: Game, env: VecEnv) -> None:
        if not isinstance(game, SoloGame):
            raise not_for_games("This env")
        if not isinstance(space := game.team.members[0].actions.space, self._action_space):
            other = {spaces.Box: "StatefulSAC", spaces.Discrete: "StatefulDQN"}.get(type(space), "StatefulPPO")
            raise ValueError(
                f"{self.algorithm_name} needs {self._action_space.__name__} actions, but the env has {space}. "
                f"Use {other}."
            )

    def _make_policy(self) -> TeamPolicy:
        options = self._network_options()
        n_critics = (
            0 if self._outputs == "values" else POLICY_OPTIONS["n_critics"]("n_critics", options.pop("n_critics", 2))
        )
        return TeamPolicy(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self._game_description,
            str(self.policy_class),
            options,
            share_parameters=False,
            n_critics=n_critics,
            outputs=self._outputs,
            flat_critics=False,
            has_flags=False,
        )

    def _default_networks(self) -> dict[str, Any]:
        name: Any = self.policy_class
        if name == "MlpPolicy":
            is_image = not isinstance(self.observation_space, spaces.Dict) and needs_extractor(
                self.observation_space, {}
            )
            return {"activation_fn": "relu", "net_arch": self._sb3_layers[is_image]}
        defaults = {"activation_fn": "relu", "normalize_observations": True}
        if name == "SpikingPolicy":
            return defaults
        core = small_core(self.policy_kwargs, window=max(self.burn_in + self.bptt_steps, 2))
        return defaults | {"net_arch": [64, 64], "skip_connection": True} | core

    def _record_for(self, key: str, agent: Agent, value: float) -> None:
        """The keys are SB3's, which name no agent."""
        if key != "rollout/return":
            self.logger.record(key, value)
