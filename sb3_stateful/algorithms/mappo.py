"""MAPPO (Yu et al., arXiv 2103.01955), for simultaneous and turn-based games."""

from collections.abc import Collection, Mapping, Sequence
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule

from sb3_stateful._options import option_names, reject_unknown
from sb3_stateful._values import is_none
from sb3_stateful.algorithms.base import timed_update
from sb3_stateful.algorithms.on_policy import OnPolicy
from sb3_stateful.algorithms.ppo_update import PPOUpdate
from sb3_stateful.algorithms.team import TeamAlgorithm
from sb3_stateful.data.windows import scaled
from sb3_stateful.envs.games import game_of
from sb3_stateful.envs.team import Agent
from sb3_stateful.networks.named_cores import small_core
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.ppo_team import PPOTeamPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.training.collector import Step
from sb3_stateful.training.snapshots import Snapshots, sides_of
from sb3_stateful.training.team_rollout import TeamRollout

_ROLLOUT = 2048


class MAPPO(TeamAlgorithm, OnPolicy):  # type: ignore[misc]
    """PPO for each agent of a game, with an actor that sees its own observation, and a critic that sees everything.

    The arguments that are not described here mean what they do in :class:`StatefulPPO`. A timestep is one step of one
    env, which in a turn-based game is one move.

    :param policy: ``"MlpPolicy"``, or :class:`RecurrentPolicy` or :class:`SpikingPolicy` as a class or a name.
    :param env: A PettingZoo ``ParallelEnv`` or ``AECEnv``, a :class:`MultiAgentEnv`, or a VecEnv of those. Any other
        Gymnasium env is a game with one agent, named ``"agent"``.
    :param n_steps: The steps of each env in a rollout. By default there are 2048 over all envs.
    :param batch_size: The number of moves in a minibatch of one network.
    :param ent_coef: By default 0.01, or 0.15 in a turn-based game, where self-play must explore more.
    :param centralized_critic: Whether a critic also reads the game's state, or else every observation. Without it,
        this is independent PPO.
    :param share_parameters: As in :class:`MADDPG`, and so is ``fixed_agents``. In a competitive game it is self-play.
    :param snapshot_share: In a game with two sides, the share of episodes in which an earlier snapshot plays one.
    :param snapshot_interval: The timesteps between two snapshots.
    :param n_snapshots: How many are kept.
    :param policy_kwargs: Those of the policy under :class:`StatefulPPO`. Here ``normalize_values`` is on, the layers
        are ReLUs, and the default core is a GRU of 64.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        **dict.fromkeys(("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), FeedForwardPolicy),
        "RecurrentPolicy": RecurrentPolicy,
        "SpikingPolicy": SpikingPolicy,
    }
    algorithm_name = "MAPPO"
    policy: PPOTeamPolicy  # type: ignore[assignment]
    rollout_buffer: TeamRollout
    centralized_critic: bool
    share_parameters: bool | Sequence[Collection[Agent]]
    snapshot_share: float
    snapshot_interval: int
    n_snapshots: int
    _last_snapshot = 0

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int | None = None,
        batch_size: int | None = 256,
        n_epochs: int = 5,
        gamma: float = 0.95,
        gae_lambda: float = 0.9,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | None = None,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        *,
        centralized_critic: bool = True,
        share_parameters: bool | Sequence[Collection[Agent]] = False,
        fixed_agents: Mapping[Agent, Any] | None = None,
        snapshot_share: float = 0.0,
        snapshot_interval: int = 20_000,
        n_snapshots: int = 20,
        target_kl: float | None = None,
        bptt_steps: int | None = None,
        refresh_states: bool | None = None,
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
        given = {name: value for name, value in locals().items() if name in option_names(MAPPO)}
        reject_unknown("MAPPO", unknown, given)
        policy_class = self.policy_aliases.get(policy) if isinstance(policy, str) else policy
        if not (isinstance(policy_class, type) and issubclass(policy_class, RecurrentPolicy)):
            raise ValueError(f"MAPPO's policy must be one of {list(self.policy_aliases)}, but got {policy!r}.")
        inherited = {name: given.pop(name) for name in option_names(OnPolicyAlgorithm) if name in given}
        super().__init__(**inherited | {"n_steps": 1, "ent_coef": 0.0, "_init_setup_model": False})
        self.n_steps = -(-_ROLLOUT // vars(self).get("n_envs", 1)) if is_none(n_steps) else n_steps  # type: ignore[assignment]
        takes_turns = self.env is not None and game_of(self.env).team.takes_turns
        self.ent_coef = (0.15 if takes_turns else 0.01) if is_none(ent_coef) else ent_coef  # type: ignore[assignment]
        for name, value in given.items():
            setattr(self, name, value)
        self._check_gets_a_cnn(policy)
        if _init_setup_model:
            self._setup_model()

    def _build(self) -> None:
        super()._build()
        options = self._network_options() | {"use_sde": self.use_sde}
        spaces, team = (self.observation_space, self.action_space), (self.share_parameters, self.centralized_critic)
        policy_class: Any = self.policy_class
        self.policy = PPOTeamPolicy(*spaces, self.lr_schedule, self._game_description, policy_class, options, *team)
        self.policy.to(self.device)
        self._meet_the_team()
        self._snapshots = Snapshots(self.n_envs, self.policy.team.n_agents)
        self.rollout_buffer = TeamRollout(self.policy, self.n_envs)
        self.rollout_buffer.begin(self.n_steps, self.bptt_steps, self.gamma, self.gae_lambda)
        self._option_changed("snapshot_share")

    def _default_networks(self) -> dict[str, Any]:
        defaults = {"normalize_values": True, "activation_fn": "relu"}
        if issubclass(self.policy_class, SpikingPolicy | FeedForwardPolicy):
            return defaults
        return defaults | {"net_arch": [64], "skip_connection": True} | small_core(self.policy_kwargs)

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if name == "snapshot_share" and self.snapshot_share:
            sides_of(self.policy.team)

    def _unused_options(self) -> dict[str, str]:
        unused = {} if self.policy.team.continuous.any() else {"use_sde": "no agent has Box actions"}
        of_snapshots = () if self.snapshot_share else ("snapshot_interval", "n_snapshots")
        return super()._unused_options() | unused | dict.fromkeys(of_snapshots, "snapshot_share is 0")

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, with SB3's arguments."""
        if self.ranks.size > 1:
            raise ValueError("MAPPO trains in one process. Start it without torchrun, and give it more envs instead.")
        arguments = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return OnPolicy.learn(self, *arguments, use_masking=self.policy.is_solo)  # A joint observation holds its masks.

    # Collecting

    def _begin_rollout(self, rollout_buffer: TeamRollout, n_steps: int) -> TeamRollout:
        snapshots, networks = self._snapshots, self.policy.networks
        has_recent = snapshots.weights and 0 <= self.num_timesteps - self._last_snapshot < self.snapshot_interval
        if self.snapshot_share and not has_recent:
            snapshots.take(networks, self.n_snapshots)
            self._last_snapshot = self.num_timesteps
        if snapshots.weights:
            snapshots.choose_rival(networks)
        rollout_buffer.begin(n_steps, min(self.bptt_steps, n_steps), self.gamma, self.gae_lambda)
        return rollout_buffer

    def _play_rollout(self, rollout: TeamRollout, callback: BaseCallback) -> bool:
        collector, policy, snapshots = self.collector, self.policy, self._snapshots
        for n_steps in range(rollout.n_steps):
            record = collector.current()
            action_masks, began = collector.masks(record), perf_counter()
            if self._needs_new_noise(n_steps):
                policy.reset_noise(self.n_envs)
            observed = policy.game.observe(record.observations, action_masks)
            policy.note_masks(observed.masks)
            snapshots.deal(record.starts, self.snapshot_share, policy.team)
            joint_actions, state = rollout.act(observed, record, self._learns, snapshots)
            self._opponents.play(collector.env, observed.acting, record.starts, joint_actions, False)
            actions = policy.game.env_actions(joint_actions)
            collector.timing.acting += perf_counter() - began

            step = collector.step(actions, state)
            self.num_timesteps += self.n_envs
            shown = {"n_steps": n_steps, "actions": actions, "action_masks": action_masks, "infos": step.infos}
            shown |= {"new_obs": step.after.observations, "rewards": step.rewards, "dones": step.dones}
            if not self._report(step, callback, shown.copy):
                return False
            self._settle(rollout, step)
        return True

    def _settle(self, rollout: TeamRollout, step: Step) -> None:
        """Pay each agent's last move, and close it if that agent has ended."""
        normalize, played = self._vec_normalize_env, step.played
        rewards, truncated, terminated = self.policy.game.outcome(step.raw_rewards, step.infos)
        self._returns.add(step.before.starts, rewards, step.dones & played, normalize)
        rollout.pay(scaled(rewards, self._returns.reward_scale(normalize)))
        if step.dones.any():
            time_is_up = np.array([info.get("TimeLimit.truncated", False) for info in step.infos]) & step.dones
            truncated = truncated | (time_is_up[:, None] & ~terminated)
        if truncated.any():
            final = self._after(step, None).normalized(self.normalizer)
            rollout.pay(self.gamma * truncated * rollout.values(final, step.after.state))
        rollout.end((truncated | terminated | step.dones[:, None]) & played[:, None])

    def _finish_rollout(self, rollout: TeamRollout, callback: BaseCallback) -> None:
        record = self.collector.current()
        rollout.finish(self.policy.game.observe(record.observations, None), record)

    @timed_update
    def train(self) -> None:
        """Update each network on its own agents' moves."""
        policy, agents = self.policy, self.agents
        self._update_learning_rate([network.optimizer for network in policy.networks])
        weights, rates = self._firing_weights(len(policy.groups)), [0.0] * len(policy.groups)
        measured: dict[str, dict[Agent, float]] = {}
        n_epochs = n_steps = 0
        for index, (group, buffer) in enumerate(zip(policy.groups, self.rollout_buffer.buffers, strict=True)):
            if not buffer.played.any():
                continue
            update = PPOUpdate(self, policy.networks[index], buffer, None if weights is None else weights[index, None])
            leader = agents[group.agents[0]]
            for name, value in update.run().items():
                measured.setdefault(name, {})[leader] = value
            for layer, rate in update.log.layer_rates().items():
                self._record_for(f"firing_rate/{layer}", leader, rate)
                self._firing_rates.check(f"{layer}/{leader}", rate)
            rates[index] = 0.0 if weights is None else update.log.mean_firing_rate()
            n_epochs, n_steps = max(n_epochs, update.n_epochs), max(n_steps, len(update.log))
        self._log_update({}, n_epochs)
        for name, values in measured.items():
            self._record_by_agent(f"train/{name}", values)
        self._steer_firing(rates.copy, n_steps)

    # Saving

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *(f"policy.networks.{index}.optimizer" for index in range(len(self.policy.groups)))], []

    def _saved_data(self, include: set[str]) -> dict[str, Any]:
        return super()._saved_data(include) | {"_snapshots": self._snapshots.saved()}

    def _restore(self, data: dict[str, Any]) -> None:
        super()._restore(data)
        self._snapshots.restore(data["_snapshots"])
