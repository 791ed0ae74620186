"""The networks of a whole team, and acting with them."""

import copy
import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._memory import WeightBudget
from sb3_stateful._options import warn_of_no_effect
from sb3_stateful._values import flag
from sb3_stateful.compat.versions import stamp_format_version
from sb3_stateful.cores import Core, State
from sb3_stateful.cores.spikes import firing_rate
from sb3_stateful.cores.states import state_from_arrays, state_to_arrays
from sb3_stateful.data.windows import Batch
from sb3_stateful.envs.games import SoloGame, rebuild
from sb3_stateful.envs.normalization import Normalizer
from sb3_stateful.envs.spaces import check_observation_space
from sb3_stateful.envs.team import Agent, TeamObservation, given_mask
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout, has_mask_key
from sb3_stateful.networks.actor import Actor
from sb3_stateful.networks.features import preprocess
from sb3_stateful.networks.picklable import Picklable
from sb3_stateful.networks.predict import DroppedStateWatch, refuse_reset_pair, start_flags
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.spiking import SPIKING_OPTIONS, WITH_MEMORY
from sb3_stateful.networks.targets import Targets
from sb3_stateful.networks.team_actors import BlockActors, joined
from sb3_stateful.networks.team_critics import CriticInputs, Critics
from sb3_stateful.networks.team_features import needs_extractor
from sb3_stateful.plans.planner import Planner, Results

_EXTRACTOR = ("features_extractor_class", "features_extractor_kwargs")
_COMMON = ("net_arch", "activation_fn", "optimizer_class", "optimizer_kwargs", *_EXTRACTOR)
_MEMORY = ("lstm_hidden_size", "n_lstm_layers", "lstm_kwargs", "enable_critic_lstm")
_OPTIONS = {
    "MlpPolicy": _COMMON,
    "RecurrentPolicy": (*_COMMON, *_MEMORY, "core", "core_kwargs"),
    "SpikingPolicy": (*_COMMON, *_MEMORY, *SPIKING_OPTIONS, "carry_state"),
}


class TeamPolicy(Picklable, BasePolicy):
    """Every agent's actor and critics, and their targets. :class:`MADDPG` builds it, whichever policy it is given.

    :param game: The agents and how the env presents them, from ``games.describe``.
    :param name: ``"MlpPolicy"``, ``"RecurrentPolicy"`` or ``"SpikingPolicy"``.
    :param options: That policy's ``policy_kwargs``.
    """

    unused_in: ClassVar = {"acting": ("critic_inputs", "critic", "actor_target", "critic_target")}
    actor: Any
    """One :class:`BlockActors` for each of the team's blocks."""
    critic: Any
    """One :class:`Critics` for each twin."""
    masked: Tensor
    """``[N]``: 1 for each agent that has had an action ruled out by a mask in training."""
    shares: Tensor
    """``[N]``: each agent's weight in the loss, so that a shared network follows the mean of its agents' gradients."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        game: dict[str, Any],
        name: str,
        options: dict[str, Any],
        share_parameters: bool | Sequence[Collection[Agent]],
        n_critics: int,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.game = rebuild(game)
        self.team = self.game.team
        self._arguments = {"game": game, "name": name, "share_parameters": share_parameters, "n_critics": n_critics}
        self.spec = spec = self._read_options(name, options)
        leaders, has_core = self.team.leaders(share_parameters), name != "MlpPolicy"
        with WeightBudget(options):
            self.actor = nn.ModuleList(BlockActors(b, leaders[b.agents], spec, has_core) for b in self.team.blocks)
            self.has_memory = any(actors.n_state_parts for actors in self.actor)
            critic_has_memory = self.has_memory and spec.options.get("enable_critic_lstm", True)
            self.critic_inputs = CriticInputs(self.team, leaders, critic_has_memory)
            self.critic = nn.ModuleList(Critics(self.critic_inputs, leaders, spec) for _ in range(n_critics))
        self.actor_target, self.critic_target = (
            copy.deepcopy(networks).requires_grad_(False) for networks in (self.actor, self.critic)
        )
        self.targets = Targets((self.critic, self.critic_target), (self.actor, self.actor_target))
        self.actor_optimizer = spec.optimizer(self.actor.parameters(), lr_schedule(1))
        self.critic_optimizer = spec.optimizer(self.critic.parameters(), lr_schedule(1))
        self.shares = nn.Buffer(torch.tensor([1 / leaders.count(leader) for leader in leaders]), persistent=False)
        self.masked = nn.Buffer(torch.zeros(self.team.n_agents))
        self._unmasked_columns = np.ones(self.team.mask_width, bool)
        stamp_format_version(self)
        self._dropped_state, self.planner = DroppedStateWatch(), Planner()
        self.eval()

    def _read_options(self, name: str, options: dict[str, Any]) -> NetworkSpec:
        spiking, options = WITH_MEMORY if name == "SpikingPolicy" else None, {"activation_fn": nn.SiLU} | options
        if spiking and options.get("lstm_hidden_size") is None:
            options["lstm_hidden_size"] = 64
        spec = NetworkSpec(f"Under MADDPG, {name}", options, _OPTIONS[name], spiking)
        spec.check_networks("pi", "qf", "vf")
        if isinstance(net_arch := spec.options.get("net_arch"), dict) and {"qf", "vf"} <= net_arch.keys():
            warn_of_no_effect("net_arch['vf']", "net_arch['qf'] gives the critics' layers")
        has_extractor = any(needs_extractor(block.observation_space, spec.options) for block in self.team.blocks)
        if options.get("features_extractor_kwargs") and not has_extractor:
            warn_of_no_effect("features_extractor_kwargs", "every agent's observation is only flattened")
        return spec

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return spaces | {"lr_schedule": self._dummy_schedule, "options": self.spec.options} | self._arguments

    @property
    def device(self) -> torch.device:
        return self.shares.device

    def set_training_mode(self, mode: bool) -> None:
        """Targets stay in evaluation mode. Only cores can hold layers that care, so only they are visited."""
        if mode != self.training:
            self.training = mode
            for networks in (*self.actor, *self.critic):
                if networks.cores is not None:
                    networks.cores.train(mode)

    def note_masks(self, masks: np.ndarray) -> None:
        """Keep :attr:`masked` up to date with a step's masks, ``[B, mask_width]``."""
        if not masks[:, self._unmasked_columns].all():
            for index, member in enumerate(self.team.members):
                if not masks[:, member.masks].all():
                    self.masked[index], self._unmasked_columns[member.masks] = 1, False

    def warn_of_missing_masks(self, agents_without: Iterable[Agent], remedy: str) -> None:
        for agent in agents_without:
            if self.masked[self.team.index(agent)]:
                warnings.warn(
                    f"Agent {agent!r} was trained with action masks, but got none, so it may choose an illegal "
                    f"action. {remedy}",
                    stacklevel=4,
                )

    def initial_state(self, n_envs: int) -> State:
        """Each agent's state in turn, in the order of ``team.agents``."""
        with_cores = (actors.cores for actors in self.actor if actors.cores is not None)
        return tuple(part for cores in with_cores for part in cores.initial_state(n_envs, self.device))

    def act(
        self, observed: TeamObservation, state: State, starts: np.ndarray, deterministic: bool, at_random: bool = False
    ) -> tuple[np.ndarray, State]:
        """The encoded actions, ``[B, action_width]``, and the new state.

        :param starts: bool ``[1, B]``, set where an episode starts.
        :param at_random: Whether to choose uniformly among legal actions. The state still moves on.
        """
        self.set_training_mode(False)
        all_act = bool(observed.acting.all())

        def step(features: Tensor, masks: Tensor, acting: Tensor, starts: Tensor, *state: Tensor) -> Results:
            chosen, new_state = [], []
            for actors in self.actor:
                own_state, state = state[: actors.n_state_parts], state[actors.n_state_parts :]
                outputs, own_state = actors.step(features, own_state, starts, None if all_act else acting)
                kind, legal = actors.block.actions, actors.own(masks, actors.block.masks)
                chosen.append(kind.random(legal) if at_random else kind.encode(outputs, legal, not deterministic))
                new_state += own_state
            return [joined(chosen)[0]], new_state

        inputs = [*map(np.array, (observed.features[None], observed.masks[None], observed.acting.T, starts)), *state]
        key = all_act, deterministic, at_random
        (actions,), parts = self.planner.inference("acting", self, step, inputs, key)(inputs)
        return actions, tuple(parts)

    def decide(
        self, observed: TeamObservation, state: tuple[np.ndarray, ...] | None, episode_start: Any, deterministic: bool
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """:meth:`act` on a user's state, giving joint actions."""
        n_envs = len(observed.features)
        starts, last_state = start_flags(episode_start, n_envs), state_from_arrays(state, self.initial_state(n_envs))
        encoded, new_state = self.act(observed, last_state, starts, flag("deterministic", deterministic))
        self._dropped_state.observe(state is None and self.has_memory and not starts.all())
        return self.team.decode(encoded), state_to_arrays(new_state)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """See :meth:`MADDPG.predict`."""
        refuse_reset_pair(observation)
        observed, is_batch = self.game.parse(observation, action_masks)
        if isinstance(self.game, SoloGame) and action_masks is None and not has_mask_key(self.observation_space):
            self.warn_of_missing_masks(self.team.agents, "Pass action_masks, or use sb3_stateful.evaluate_policy.")
        joint_actions, state = self.decide(observed, state, episode_start, deterministic)
        actions = self.game.env_actions(joint_actions)
        return actions if is_batch else actions[0], state

    def predict_agents(
        self,
        observations: Mapping[Agent, Any],
        infos: Mapping[Agent, Any],
        state: tuple[np.ndarray, ...] | None,
        deterministic: bool,
        agents: Iterable[Agent] | None,
        normalizer: Normalizer | None,
    ) -> tuple[dict[Agent, Any], tuple[np.ndarray, ...]]:
        """See :meth:`MADDPG.predict_agents`."""
        if not isinstance(observations, Mapping):
            raise ValueError(
                f"predict_agents takes a dict of observations by agent, but got a {type(observations).__name__}. "
                "Unpack what reset() returns: observations, infos = env.reset()."
            )
        acting = self.team.who_acts(observations, infos, agents, is_first_step=state is None)
        observed = self.team.unpack(self.team.pack(observations, infos, acting)[None]).normalized(normalizer)
        unmasked = (agent for agent in acting if given_mask(observations[agent], infos.get(agent)) is None)
        self.warn_of_missing_masks(unmasked, "Pass the infos.")
        joint_actions, state = self.decide(observed, state, None, deterministic)
        return self.team.actions_of(joint_actions[0], acting), state

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        raise NotImplementedError("A team may have state and masks. Call predict.")

    def agent_actor(self, agent: Agent, normalizer: Normalizer | None) -> Core:
        """See :meth:`MADDPG.agent_actor`. ``normalizer`` is the whole team's."""
        index = self.team.index(agent)
        actors = next(actors for actors in self.actor if index < actors.block.agents.stop)
        own = None if normalizer is None else normalizer.of(self.team.members[index].features)
        return actors.copy_of(index - actors.block.agents.start, own).to(self.device).eval()

    def as_actor(self, agent: Agent | None = None, normalizer: Normalizer | None = None) -> Actor:
        """One agent's actor. With the team's ``normalizer``, it takes raw observations."""
        if agent is None and self.team.n_agents > 1:
            raise ValueError(
                f"Each agent of a team has its own actor. Choose one with agent=, from {self.team.agents}."
            )
        return _Actor(self, self.team.agents[0] if agent is None else agent, normalizer)

    @torch.no_grad()
    def spikes(self, batch: Batch) -> list[dict[str, Tensor]]:
        """Each agent's spikes by layer, in the rows that are learned from."""
        return [spikes for actors in self.actor for spikes in actors.replay(batch.now)[2]]

    def firing_rates(self, batch: Batch) -> dict[tuple[Agent, str], float]:
        """Spikes per neuron and tick, by agent and layer, over the rows in which that agent acted."""
        return {
            (agent, name): float(firing_rate([layer], weights))
            for agent, spikes, weights in zip(self.team.agents, self.spikes(batch), batch.weights, strict=True)
            for name, layer in spikes.items()
            if weights.any()
        }


class _Actor(Actor):
    def __init__(self, policy: TeamPolicy, agent: Agent, normalizer: Normalizer | None) -> None:
        self._policy, self._agent, self._normalizer = policy, agent, normalizer
        self.core = policy.agent_actor(agent, normalizer).requires_grad_(False)
        self.observation_space, self.action_space = policy.team.spaces[agent]
        check_observation_space(self.observation_space)
        index = policy.team.index(agent)
        gets_masks = bool(policy.masked[index]) or has_mask_key(self.observation_space)
        self.uses_masks = gets_masks and not isinstance(self.action_space, spaces.Box)
        n_parts = [
            actors.n_state_parts // len(actors.block) for actors in policy.actor for _ in range(len(actors.block))
        ]
        self._own_parts = slice(sum(n_parts[:index]), sum(n_parts[: index + 1]))

    def features(self, obs: Any) -> Tensor:
        obs = preprocess(obs, self.observation_space, normalize_images=True)
        return torch.cat([part.flatten(1) for part in (obs.values() if isinstance(obs, dict) else [obs])], 1)

    def __call__(self, obs: Any, starts: Tensor, masks: Tensor | None, state: State) -> tuple[Tensor, State]:
        outputs, state, _ = self.core.unroll(self.features(obs).unsqueeze(0), state, starts.unsqueeze(0))
        if isinstance(self.action_space, spaces.Box):
            return self._env_actions(outputs[0].tanh(), is_squashed=True), state
        logits = outputs[0] if masks is None else torch.where(masks, outputs[0], -math.inf)
        choices = [axis.argmax(1) for axis in logits.split(MaskLayout(self.action_space).sizes, 1)]
        return self._env_actions(torch.stack(choices, 1), is_squashed=False), state

    def predict(self, obs: Any, starts: np.ndarray, masks: np.ndarray | None, state: Any) -> tuple[np.ndarray, Any]:
        """What ``predict_agents`` does, for a batch of envs in which only this agent acts."""
        team, agent, rows = self._policy.team, self._agent, []
        for env in range(len(starts)):
            own = {key: part[env] for key, part in obs.items()} if isinstance(obs, dict) else obs[env]
            rows.append(team.pack({agent: own}, {} if masks is None else {agent: {MASK_KEY: masks[env]}}, [agent]))
        observed = team.unpack(np.array(rows)).normalized(self._normalizer)
        team_state = list(state_to_arrays(self._policy.initial_state(len(starts))))
        if state is not None:
            team_state[self._own_parts] = state
        joint_actions, state = self._policy.decide(observed, tuple(team_state), starts, True)
        return np.array([team.actions_of(each, [agent])[agent] for each in joint_actions]), state[self._own_parts]
