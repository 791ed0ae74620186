"""The policy for any core."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._finite import check_finite
from sb3_stateful._options import choose, option_names, reject_unknown
from sb3_stateful.cores import Core
from sb3_stateful.cores.base import start_state
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout
from sb3_stateful.policies.distributions import DiscreteDistribution
from sb3_stateful.policies.features import Observation
from sb3_stateful.policies.named_cores import CORES, build_core, merged_core_kwargs
from sb3_stateful.policies.picklable import CloudPickled
from sb3_stateful.policies.predict import (
    DroppedStateWatch,
    refuse_reset_pair,
    start_flags,
    state_from_arrays,
    state_to_arrays,
)
from sb3_stateful.policies.stock import StockInterface

# Values of the `masking` buffer. A stock algorithm leaves it at the first.
MASKING_UNSET, MASKING_ON, MASKING_OFF = range(3)


class RecurrentPolicy(CloudPickled, StockInterface):
    """An actor and a critic, each: features extractor, core, ``net_arch`` layers, head.

    It trains under :class:`StatefulPPO`, stock ``sb3_contrib.RecurrentPPO`` and :class:`MADDPG`.
    With no options it is sb3-contrib's LSTM policy, with an extractor chosen from the observation space.

    :param core: ``"lstm"``, ``"gru"``, ``"mingru"``, ``"lru"``, ``"mlp"``, or a :class:`Core` subclass.
    :param core_kwargs: The core's arguments after ``input_size``, such as ``hidden_size``.
    :param lstm_hidden_size: sb3-contrib's name for ``core_kwargs["hidden_size"]``.
    :param n_lstm_layers: sb3-contrib's name for ``core_kwargs["n_layers"]``.
    :param lstm_kwargs: sb3-contrib's name for more ``core_kwargs``.
    :param shared_lstm: Whether the critic reads the actor's core, which its loss then does not train.
    :param enable_critic_lstm: Whether the critic has a core of its own. With neither, it has no memory.
    :param critic_only_keys: Keys of a Dict observation that only the critic sees. Acting does not need them.
    :param options: Those of SB3's ``ActorCriticPolicy``. ``activation_fn`` may be a name, such as ``"relu"``.
    """

    masking: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        core: str | type[Core] = "lstm",
        core_kwargs: dict[str, Any] | None = None,
        lstm_hidden_size: int | None = None,
        n_lstm_layers: int | None = None,
        lstm_kwargs: dict[str, Any] | None = None,
        shared_lstm: bool = False,
        enable_critic_lstm: bool = True,
        critic_only_keys: Sequence[str] = (),
        **options: Any,
    ) -> None:
        own = {name for cls in type(self).mro() if issubclass(cls, RecurrentPolicy) for name in option_names(cls)}
        reject_unknown(type(self).__name__, options, own | set(option_names(ActorCriticPolicy)))
        self._core = choose("core", core, CORES, Core)
        self._core_kwargs = merged_core_kwargs(
            core_kwargs, lstm_kwargs, hidden_size=lstm_hidden_size, n_layers=n_lstm_layers
        )
        critic = {
            "shared_lstm": shared_lstm,
            "enable_critic_lstm": enable_critic_lstm,
            "critic_only_keys": critic_only_keys,
        }
        super().__init__(observation_space, action_space, lr_schedule, **critic, **options)  # type: ignore[arg-type]
        self._saved_options = {"core": core, "core_kwargs": self._core_kwargs, **critic, **options}
        self.masking = nn.Buffer(torch.tensor(MASKING_UNSET))
        self._dropped_state, self._warned_of_masks = DroppedStateWatch(), False
        self._warn_of_unreplayable_layers()

    def _build_actor_core(self, input_size: int, n_outputs: int) -> tuple[Core, int]:
        core = build_core(self._core, input_size, self._core_kwargs)
        return core, core.output_size

    def _build_critic_core(self, input_size: int) -> Core:
        return build_core(self._core, input_size, self._core_kwargs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces = BaseModel._get_constructor_parameters(self)
        return spaces | {"lr_schedule": self._dummy_schedule} | self._saved_options

    def _warn_of_unreplayable_layers(self) -> None:
        for name, layer in self.named_modules():
            drops = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0
            if drops or isinstance(layer, nn.modules.batchnorm._BatchNorm):
                warnings.warn(
                    f"The layer {name} ({type(layer).__name__}) acts differently in the rollout and in the update, "
                    "so PPO cannot replay its own actions (see train/replay_error). Remove it; LayerNorm is safe.",
                    stacklevel=3,
                )

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Act on one observation, or on one for each env. Return the action and the state to pass next time.

        :param observation: As the env gives it. ``critic_only_keys`` may be left out.
        :param state: What the last call returned: arrays with the env on axis 1. ``None`` starts afresh.
        :param episode_start: One flag per env, set where its state is to be reset before it acts.
        :param deterministic: Whether to take the most likely action, rather than sample one.
        :param action_masks: One mask per env. It takes precedence over a mask in the observation.
        """
        if self.training:
            self.set_training_mode(False)
        obs, is_batch = self._actor_input(observation)
        with torch.no_grad():
            features = self.actor_features(obs)
            n_envs = len(features)
            starts = start_flags(episode_start, n_envs)
            last_state = state_from_arrays(state, start_state(self.actor_core, n_envs, features.device))
            output = self.unroll_actor(features, last_state, starts, self._masks(obs, action_masks, n_envs))
            actions = self.env_actions(output.distribution.get_actions(deterministic).numpy(force=True))
        self._dropped_state.observe(state is None and bool(last_state) and not starts.all())
        return actions if is_batch else actions.squeeze(0), state_to_arrays(output.state)

    def _actor_input(self, observation: Any) -> tuple[Any, bool]:
        refuse_reset_pair(observation)
        if isinstance(self.actor_space, spaces.Dict):
            needed, given = (list(self.actor_space.spaces), list(observation) if isinstance(observation, dict) else [])
            if not set(needed) <= set(given):
                raise ValueError(f"The observation must be a dict with the keys {needed}, but its keys are {given}.")
            keys = (key for key in self.observation_space.spaces if key in needed or key == MASK_KEY)  # type: ignore[attr-defined]
            obs, is_batch = self.obs_to_tensor({key: np.asarray(observation[key]) for key in keys if key in given})
            check_finite("observation", {key: part.numpy(force=True) for key, part in obs.items()})  # type: ignore[union-attr]
        else:
            obs, is_batch = self.obs_to_tensor(np.asarray(observation))
            check_finite("observation", obs.numpy(force=True))  # type: ignore[union-attr]
        return obs, is_batch

    def _masks(self, obs: Observation, action_masks: Any, n_envs: int) -> Tensor | None:
        if action_masks is not None:
            distribution = self.action_dist
            layout = (
                distribution.layout if isinstance(distribution, DiscreteDistribution) else MaskLayout(self.action_space)
            )
            return torch.as_tensor(layout.validate(action_masks, n_envs), device=self.device)
        masking = int(self.masking)
        if masking != MASKING_OFF and isinstance(obs, dict) and MASK_KEY in obs:
            return self._observed_masks(obs)
        if masking == MASKING_ON and not self._warned_of_masks:
            self._warned_of_masks = True
            warnings.warn(
                "This model was trained with action masks, but predict got none, so it may choose an illegal "
                "action. Pass action_masks=..., or evaluate with sb3_stateful.evaluate_policy, which finds them.",
                stacklevel=4,
            )
        return None
