"""MADDPG and MATD3."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from sb3_stateful._options import option_names, reject_unknown
from sb3_stateful.algorithms.base import timed_update
from sb3_stateful.algorithms.maddpg_loss import actor_losses, critic_losses, firing_rates, td_targets
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.cores import Core
from sb3_stateful.data.windows import Batch
from sb3_stateful.envs.team import Agent
from sb3_stateful.networks.stacked import clip_each
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.steps import GuardedSteps
from sb3_stateful.training.team_log import record_by_agent

_NO_PLAN = "this algorithm's update has no plan for the CPU, and cuda_graphs is not in use"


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

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": TeamPolicy,
        "RecurrentPolicy": RecurrentPolicy,
        "SpikingPolicy": SpikingPolicy,
    }
    algorithm_name = "MADDPG"
    policy_delay, _n_critics = 1, 1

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
        inherited = {name: value for name, value in locals().items() if name in option_names(OffPolicyAlgorithm)}
        reject_unknown(self.algorithm_name, unknown, {*option_names(MADDPG), *option_names(type(self))})
        policy_class = self.policy_aliases.get(policy) if isinstance(policy, str) else policy
        if policy_class is None or policy_class not in self.policy_aliases.values():
            raise ValueError(
                f"{type(self).__name__}'s policy must be one of {list(self.policy_aliases)}, but got {policy!r}. "
                "For a network of your own, give policy_kwargs a core or a features_extractor_class."
            )
        super().__init__(**inherited | {"policy": policy_class})
        # The name is kept, since whichever class was given, it only describes the networks of a TeamPolicy.
        self.policy_class = next(k for k, v in self.policy_aliases.items() if v is policy_class)  # type: ignore[assignment]
        self.share_parameters, self.max_grad_norm, self.logit_penalty = share_parameters, max_grad_norm, logit_penalty
        self.bptt_steps, self.burn_in, self.cuda_graphs = bptt_steps, burn_in, cuda_graphs
        self.firing_rate_coef, self.target_firing_rate = firing_rate_coef, target_firing_rate
        if _init_setup_model:
            self._setup_model()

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
        )

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.actor_optimizer", "policy.critic_optimizer"], []

    @property
    def agents(self) -> list[Agent]:
        """The agents' names, in the order of every array that has an entry for each."""
        return list(self.policy.team.agents)

    @timed_update
    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        """Update every agent ``gradient_steps`` times. Only after the last update is the device waited for."""
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.policy.actor_optimizer, self.policy.critic_optimizer])
        steps, firing = self._steps(), self._firing_weights(len(self.agents)) if self._penalizes_firing else None
        updates = [self._update(self._sample(batch_size), steps, firing) for _ in range(gradient_steps)]
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, taken in steps.items():
            if losses := [update[name] for update in updates if name in update]:
                by_agent = torch.stack(losses).mean(0).tolist()
                culprits = [agent for agent, loss in zip(self.agents, by_agent, strict=True) if not math.isfinite(loss)]
                taken.raise_if_any_was_skipped(f"{name} of {culprits or 'an agent'}")
                self.logger.record(f"train/{name}", sum(by_agent) / len(by_agent))
                record_by_agent(self.logger, f"train/{name}", self.policy.team, by_agent)
        self._steer_firing(self._mean_firing_rates, gradient_steps)

    def _mean_firing_rates(self) -> list[float]:
        batch = self._last_batch or self._sample(self.batch_size)
        return firing_rates(self.policy.spikes(batch), batch).tolist()

    def _steps(self) -> dict[str, GuardedSteps]:
        """One optimiser serves all critics, and one all actors. Adam works entry by entry, so agents stay apart."""
        policy, limit = self.policy, self.max_grad_norm
        return {
            "critic_loss": GuardedSteps(policy.critic_optimizer, limit, clip=partial(clip_each, policy.critic)),
            "actor_loss": GuardedSteps(policy.actor_optimizer, limit, clip=partial(clip_each, policy.actor)),
        }

    def _update(self, batch: Batch, steps: dict[str, GuardedSteps], firing: Tensor | None = None) -> dict[str, Tensor]:
        """Take one update, in a CUDA graph if there can be one. Return the losses by agent.

        :param firing: The weight of each agent's firing rate, if that is penalised.
        """
        self._n_updates += 1
        policy, moves_actors = self.policy, self._n_updates % self.policy_delay == 0
        obstacles = [each.obstacle for each in steps.values()] if policy.planner.uses_graphs else [_NO_PLAN]
        policy.planner.obstacles["update"] = obstacle = next(filter(None, obstacles), None)
        if obstacle is not None:
            return self._step_networks(batch, firing, steps, moves_actors)

        def update(batch: Batch, firing: Tensor | None) -> dict[str, tuple[Tensor, Any]]:
            own = self._steps()
            return {
                name: (loss, own[name].n_skipped)
                for name, loss in self._step_networks(batch, firing, own, moves_actors).items()
            }

        trained = (id(weight) for each in steps.values() for weight in each.trained)
        key = moves_actors, self.tau, self.max_grad_norm, self.logit_penalty, self._smoothing(), *trained
        optimizers = [policy.critic_optimizer, policy.actor_optimizer]
        graphed = policy.planner.graphed("update", policy, update, (batch, firing), key, optimizers)
        results = (graphed or update)(batch, firing)
        for name, (_, skipped) in results.items():
            steps[name].count(skipped)
        return {name: loss.clone() for name, (loss, _) in results.items()}

    def _step_networks(
        self, batch: Batch, firing: Tensor | None, steps: dict[str, GuardedSteps], moves_actors: bool
    ) -> dict[str, Tensor]:
        """Step the critics, and then the actors and all targets if it is their turn."""
        policy = self.policy
        view = policy.critic_inputs.view(batch.now)
        losses = {"critic_loss": critic_losses(policy, batch, view, td_targets(policy, batch, self._smoothing()))}
        steps["critic_loss"].take(losses["critic_loss"] @ policy.shares)
        if moves_actors:
            losses["actor_loss"] = actor_losses(policy, batch, view, self.logit_penalty, firing)
            steps["actor_loss"].take(losses["actor_loss"] @ policy.shares)
            policy.targets.move(self.tau)
        return {name: loss.detach() for name, loss in losses.items()}

    def _smoothing(self) -> tuple[float, float] | None:
        return None

    def predict_agents(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any] | None = None,
        state: tuple[np.ndarray, ...] | None = None,
        deterministic: bool = False,
        *,
        agents: Iterable[Agent] | None = None,
    ) -> tuple[dict[Agent, Any], tuple[np.ndarray, ...]]:
        """Act in the PettingZoo env itself. Return each agent's action, and the state to pass next time.

        :param observations: As the env gives them. They are normalised here, if they were in training.
        :param infos: As the env gives them. They are needed if they hold the masks.
        :param state: What the last call returned, or ``None`` at the start of an episode.
        :param deterministic: See :meth:`predict`.
        :param agents: Who is to act: the env's ``agents``. Give it if agents can leave, since an env still observes
            one that has just ended. Without it, all that are observed act, except any whose mask allows nothing.
        """
        return self.policy.predict_agents(observations, infos or {}, state, deterministic, agents, self.normalizer)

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

    def _smoothing(self) -> tuple[float, float]:
        return self.target_policy_noise, self.target_noise_clip
