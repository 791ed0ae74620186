"""MADDPG and MATD3."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from torch import Tensor

from sb3_stateful._options import positive_int
from sb3_stateful.cores import Core
from sb3_stateful.maddpg.batch import Batch, Sampling, Window
from sb3_stateful.maddpg.games import describe, game_of
from sb3_stateful.maddpg.losses import actor_losses, critic_losses, td_targets
from sb3_stateful.maddpg.policy import TeamPolicy
from sb3_stateful.maddpg.saving import TeamSaving
from sb3_stateful.maddpg.step import Learner
from sb3_stateful.maddpg.team import Agent, given_mask
from sb3_stateful.policies.firing import warn_of_firing_rate
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy


class MADDPG(TeamSaving):
    """Multi-agent DDPG: each agent has an actor that sees its own observation, and a critic that sees everything.

    Each has its own reward too, so games may be cooperative, competitive or mixed. The arguments that are not
    described here mean what they do in SB3's ``TD3``. A timestep is one step of one world.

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
    :param max_grad_norm: Where each network's gradient is clipped, by its own norm.
    :param logit_penalty: The weight of the mean squared logit, or value before tanh, in an actor's loss. It keeps
        actors from saturating, so raising it keeps discrete ones exploring.
    :param bptt_steps: With memory, the number of steps in a replay window that are learned from, which is also
        how far a gradient can travel back.
    :param burn_in: With memory, the number of steps before those that only rebuild the state. A memory must fit
        within ``burn_in + bptt_steps`` to be learned.
    :param policy_kwargs: ``net_arch`` (a list, or a dict of ``pi`` and ``qf``), ``activation_fn``,
        ``features_extractor_class`` and ``optimizer_class`` with their ``_kwargs``, and the options that describe
        the cores of :class:`RecurrentPolicy` or :class:`SpikingPolicy`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": TeamPolicy,
        "RecurrentPolicy": RecurrentPolicy,
        "SpikingPolicy": SpikingPolicy,
    }
    policy_delay = 1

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
        max_grad_norm: float = 0.5,
        logit_penalty: float = 2e-3,
        bptt_steps: int = 16,
        burn_in: int = 8,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        policy_class = self.policy_aliases.get(policy) if isinstance(policy, str) else policy
        if policy_class is None or policy_class not in self.policy_aliases.values():
            raise ValueError(
                f"{type(self).__name__}'s policy must be one of {list(self.policy_aliases)}, but got {policy!r}. "
                "For a network of your own, give policy_kwargs a core or a features_extractor_class."
            )
        if env is not None:
            env = self._wrap_env(maybe_make_env(env, verbose))
            self._game_description = describe(game_of(env))  # before SB3's checks, whose errors name no agent
        super().__init__(
            policy_class,
            env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,
            action_noise,  # type: ignore[arg-type]
            n_steps=n_steps,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            seed=seed,
            sde_support=False,
        )
        # The name, since whichever class was given, it only describes the networks of a TeamPolicy.
        self.policy_class = next(k for k, v in self.policy_aliases.items() if v is policy_class)  # type: ignore[assignment]
        self.share_parameters, self.max_grad_norm, self.logit_penalty = share_parameters, max_grad_norm, logit_penalty
        self.bptt_steps, self.burn_in = bptt_steps, burn_in
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_settings()
        if self._game_description is None:
            raise ValueError(f"{type(self).__name__} needs an env, or a file from {type(self).__name__}.save().")
        if self._saved_n_critics not in (None, self._n_critics):
            other = "MATD3" if self._n_critics == 1 else "MADDPG"
            raise ValueError(f"This file holds a {other} model. Open it with {other}.load().")
        self._setup_lr_schedule()
        self._convert_train_freq()
        self.set_random_seed(self.seed)
        self.policy = TeamPolicy(
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self._game_description,
            str(self.policy_class),
            self.policy_kwargs,
            self.share_parameters,
            self._n_critics,
        ).to(self.device)
        if not isinstance(self.share_parameters, bool | None):  # SB3 would save lists as JSON, which has no tuples
            self.share_parameters = [set(group) for group in self.share_parameters]
        if self.env is not None:
            self._check_same_game(self.env)
        self._actors = Learner(self.policy.actor, self.policy.actor_target, self.policy.actor_optimizer)
        self._critics = Learner(self.policy.critic, self.policy.critic_target, self.policy.critic_optimizer)
        self._restore_experience()
        self._setup_collection()
        self._last_batch: Batch | None = None
        self._warned_layers: set[str] = set()

    def _check_settings(self) -> None:
        for name in ("buffer_size", "batch_size", "n_steps", "bptt_steps", "policy_delay"):
            setattr(self, name, positive_int(name, getattr(self, name)))
        self.burn_in = 0 if self.burn_in == 0 else positive_int("burn_in, unless it is 0,", self.burn_in)
        for name, holds, rule in (
            ("tau", 0 < self.tau <= 1, "in (0, 1]"),
            ("gamma", 0 <= self.gamma <= 1, "in [0, 1]"),
            ("max_grad_norm", self.max_grad_norm > 0, "above 0"),
            ("logit_penalty", self.logit_penalty >= 0, "at least 0"),
        ):
            if not holds:
                raise ValueError(f"{name} must be {rule}, but got {getattr(self, name)!r}.")

    @property
    def agents(self) -> list[Agent]:
        """The agents' names, in the order of every array that has an entry for each."""
        return list(self._game.team.agents)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, with SB3's arguments."""
        if self.env is not None:
            self._saved_normalizer = None  # from here on, the networks see what this env gives
        name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """Update every agent ``gradient_steps`` times."""
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.policy.actor_optimizer, self.policy.critic_optimizer])
        plan, self._critics.skipped, self._actors.skipped = self._sampling(), [], []
        updates = [self._update(self.replay_buffer.sample(batch_size, plan)) for _ in range(gradient_steps)]

        # Only here, after the last update, is the device waited for.
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, learner in (("critic_loss", self._critics), ("actor_loss", self._actors)):
            if losses := [update[name] for update in updates if name in update]:
                by_agent = torch.stack(losses).mean(0).tolist()
                learner.raise_if_steps_were_skipped(name, dict(zip(self.agents, by_agent, strict=True)))
                self.logger.record(f"train/{name}", sum(by_agent) / len(by_agent))
                self._record_by_agent(f"train/{name}", by_agent)

    def _update(self, batch: Batch) -> dict[str, Tensor]:
        """Step the critics, then the actors and all targets if it is their turn. Return the losses by agent."""
        policy, self._last_batch = self.policy, batch
        self._n_updates += 1
        scene = policy.critic_inputs.scene(batch.now)
        losses = {"critic_loss": critic_losses(policy, batch, scene, td_targets(policy, batch, self._smoothing()))}
        self._critics.step(losses["critic_loss"] @ policy.shares, self.max_grad_norm)
        if self._n_updates % self.policy_delay == 0:
            losses["actor_loss"] = actor_losses(policy, batch, scene, self.logit_penalty)
            self._actors.step(losses["actor_loss"] @ policy.shares, self.max_grad_norm)
            self._critics.move_targets(self.tau)
            self._actors.move_targets(self.tau)
        return {name: loss.detach() for name, loss in losses.items()}

    def dump_logs(self) -> None:
        """Write SB3's log, with each agent's mean return, and its firing rates if it spikes."""
        if self._last_batch is not None:
            for (agent, layer), rate in self.policy.firing_rates(self._last_batch).items():
                self._record(f"firing_rate/{layer}", agent, rate)
                warn_of_firing_rate(f"{layer}/{agent}", rate, self._warned_layers)
        super().dump_logs()

    def _smoothing(self) -> tuple[float, float] | None:
        return None

    def _sampling(self) -> Sampling:
        window = Window(self.burn_in, self.bptt_steps) if self.policy.has_memory else None
        return Sampling(self.n_steps, self.gamma, self.device, window, self.normalizer, self._reward_scale())

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Act on one observation of the training env, or on one for each env. Return the action and the state.

        :param observation: As that env gives it, so already normalised if it has a ``VecNormalize``.
        :param state: What the last call returned: arrays with the env on axis 1. ``None`` starts afresh.
        :param episode_start: One flag per env, set where its state is to be reset before it acts.
        :param deterministic: Whether discrete agents take their best action, rather than sample one. As in TD3,
            continuous actions get no noise either way.
        :param action_masks: One mask per env, for a plain Gymnasium env. A joint observation holds its own.
        """
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def predict_agents(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any] | None = None,
        state: tuple[np.ndarray, ...] | None = None,
        deterministic: bool = False,
        *,
        agents: Iterable[Agent] | None = None,
    ) -> tuple[dict[Agent, Any], tuple[np.ndarray, ...]]:
        """Act in one world of the PettingZoo env itself. Return each agent's action, and the state to pass next time.

        :param observations: As the env gives them. They are normalised here, if they were in training.
        :param infos: As the env gives them. They are needed if they hold the masks.
        :param state: What the last call returned, or ``None`` at the start of an episode.
        :param deterministic: See :meth:`predict`.
        :param agents: Who is to act: the env's ``agents``. Give it if agents can leave, since an env still observes
            one that has just ended. Without it, all that are observed act, except any whose mask allows nothing.
        """
        team = self._game.team
        if not isinstance(observations, Mapping):
            raise ValueError(
                f"predict_agents takes a dict of observations by agent, but got a {type(observations).__name__}. "
                "Unpack what reset() returns: observations, infos = env.reset()."
            )
        infos = infos or {}
        acting = team.who_acts(observations, infos, agents, is_first_step=state is None)
        seen = team.unpack(team.pack(observations, infos, acting)[None])
        self.policy.warn_of_missing_masks(
            (agent for agent in acting if given_mask(observations[agent], infos.get(agent)) is None), "Pass the infos."
        )
        if (normalizer := self.normalizer) is not None:
            seen = seen._replace(features=normalizer(seen.features))
        commands, state = self.policy.decide(seen, state, None, deterministic)
        return team.actions_of(commands[0], acting), state

    def agent_actor(self, agent: Agent) -> Core:
        """A copy of one agent's actor as a plain :class:`Core`, to study its state and its spikes.

        Its input is the agent's raw observation, flattened as by ``gymnasium.spaces.flatten`` and with images
        scaled to [0, 1]. Its output is the logits, or for a Box the values before tanh.
        """
        return self.policy.agent_actor(agent, self.normalizer)


class MATD3(MADDPG):
    """:class:`MADDPG` with TD3's three changes: twin critics, target smoothing and delayed actor updates.

    :param policy_delay: The number of critic updates for each update of the actors and the targets.
    :param target_policy_noise: The standard deviation of the noise on continuous target actions. Discrete target
        actions are sampled, where MADDPG takes the best one.
    :param target_noise_clip: The limit of that noise.
    :param kwargs: MADDPG's arguments.
    """

    _n_critics = 2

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
        if not (target_policy_noise >= 0 and target_noise_clip >= 0):
            raise ValueError(
                f"The target noise cannot be negative, but got {target_policy_noise=} and {target_noise_clip=}."
            )
        self.policy_delay = policy_delay
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip
        super().__init__(policy, env, *args, **kwargs)

    def _smoothing(self) -> tuple[float, float]:
        return self.target_policy_noise, self.target_noise_clip
