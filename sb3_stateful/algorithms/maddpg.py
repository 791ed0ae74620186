"""MADDPG and MATD3."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful.algorithms.ddpg_update import Smoothing, ddpg_update
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.data.windows import Batch
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.team import Agent
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.descent import Descent


class MADDPG(OffPolicy):
    """Multi-agent DDPG: each agent has an actor that sees its own observation, and a critic that sees everything.

    Each has its own reward too, so games may be cooperative, competitive or mixed. The arguments that are not
    described here mean what they do in SB3's ``TD3``. A timestep is one step of one env.

    :param policy: ``"MlpPolicy"``, or :class:`RecurrentPolicy` or :class:`SpikingPolicy` as a class or a name.
    :param env: A PettingZoo ``ParallelEnv``, a :class:`MultiAgentEnv`, or a VecEnv of those. Any other Gymnasium
        env is a game with one agent, named ``"agent"``.
    :param buffer_size: The number of observations that replay holds. An episode has one more than its length.
    :param batch_size: The number of transitions in an update. With memory, it is rounded to whole windows.
    :param action_noise: Exploration for Box actions, on their scale of [-1, 1]: the standard deviation of Gaussian
        noise, or an array or an SB3 ``ActionNoise`` as wide as all those actions together. Discrete ones are sampled.
    :param n_steps: The number of rewards in a target before it bootstraps. More carry a reward back faster, but
        count the exploration of older policies in.
    :param share_parameters: Groups of agents that have one actor and one critic between them, as a list of lists.
        ``True`` groups those with the same spaces whose names differ only in a final number.
    :param fixed_agents: Agents that play but do not learn, each with its player: ``"random"``, a model, or a function
        ``(observation, info) -> action``. A file does not keep the players, so give them to ``load`` again.
    :param max_grad_norm: Where each network's gradient is clipped, by its own norm.
    :param logit_penalty: The weight of the mean squared logit, or value before tanh, in an actor's loss. It keeps
        actors from saturating, so raising it keeps discrete ones exploring.
    :param bptt_steps: With memory, the number of steps in a replay window that are learned from, which is also
        how far a gradient can travel back.
    :param burn_in: With memory, the number of steps before those that only rebuild the state. A memory must fit
        within ``burn_in + bptt_steps`` to be learned.
    :param firing_rate_coef: The weight of a spiking actor's mean firing rate in its loss, which is in units of return.
    :param target_firing_rate: As in :class:`StatefulPPO`. Each agent's weight is adjusted by itself.
    :param cuda_graphs: Whether, on a GPU, to capture acting and the update as CUDA graphs.
    :param policy_kwargs: ``net_arch`` (a list, or a dict of ``pi`` and ``qf``), ``activation_fn``,
        ``features_extractor_class`` and ``optimizer_class`` with their ``_kwargs``, and the options that describe
        the cores of :class:`RecurrentPolicy` or :class:`SpikingPolicy`.
    """

    algorithm_name = "MADDPG"
    policy_delay, _n_critics, _flat_critics = 1, 1, False
    share_parameters: bool | Sequence[Collection[Agent]]
    logit_penalty: float

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule = 5e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 256,
        tau: float = 0.05,
        gamma: float = 0.9,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        action_noise: ActionNoise | float | None = 0.2,
        *,
        n_steps: int = 1,
        share_parameters: bool | Sequence[Collection[Agent]] = False,
        fixed_agents: Mapping[Agent, Any] | None = None,
        max_grad_norm: float = 0.5,
        logit_penalty: float = 2e-3,
        bptt_steps: int = 16,
        burn_in: int = 8,
        firing_rate_coef: float = 0.0,
        target_firing_rate: float | Schedule | None = None,
        cuda_graphs: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: Any,
    ) -> None:
        super().__init__(locals())

    def _check_game(self, game: Game, env: VecEnv) -> None:
        super()._check_game(game, env)
        if game.team.takes_turns:
            raise ValueError(
                f"This game is turn-based (AEC), but {self.algorithm_name}'s agents all act at once. Use MAPPO, or "
                "make the game with parallel_env() if its agents' moves take effect together."
            )

    def _make_policy(self) -> TeamPolicy:
        return TeamPolicy(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self._game_description,
            str(self.policy_class),
            self.policy_kwargs,
            self.share_parameters,
            self._n_critics,
            flat_critics=self._flat_critics,
        )

    def _update(self, batch: Batch, descent: Descent) -> None:
        ddpg_update(self, batch, descent, self._smoothing(), self.logit_penalty)

    def _smoothing(self) -> Smoothing:
        return None


class MATD3(MADDPG):
    """:class:`MADDPG` with TD3's three changes: twin critics, target smoothing and delayed actor updates.

    :param policy_delay: The number of critic updates for each update of the actors and the targets.
    :param target_policy_noise: The standard deviation of the noise on continuous target actions. Discrete target
        actions are sampled, where MADDPG takes the best one.
    :param target_noise_clip: The limit of that noise.
    :param kwargs: MADDPG's arguments.
    """

    algorithm_name, _n_critics = "MATD3", 2

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        *args: Any,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.policy_delay = policy_delay
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip
        super().__init__(policy, env, *args, **kwargs)

    def _smoothing(self) -> Smoothing:
        return self.target_policy_noise, self.target_noise_clip
