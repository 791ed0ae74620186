"""The networks of an off-policy team: actors, Q critics, and their targets."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_stateful._memory import WeightBudget
from sb3_stateful._options import warn_of_no_effect
from sb3_stateful.cores import Core, State
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.chain import preceded
from sb3_stateful.cores.spikes import firing_rate
from sb3_stateful.data.windows import Batch
from sb3_stateful.envs.actions import GaussianActions, ValuedActions
from sb3_stateful.envs.normalization import Normalizer, NormalizingLayer
from sb3_stateful.envs.team import Agent, Block, TeamObservation
from sb3_stateful.networks.normalizer import RunningScale, is_normalized
from sb3_stateful.networks.spec import NetworkSpec
from sb3_stateful.networks.spiking import SPIKING_OPTIONS, WITH_MEMORY
from sb3_stateful.networks.targets import Targets
from sb3_stateful.networks.team_actors import BlockActors, joined
from sb3_stateful.networks.team_critics import CriticInputs, Critics
from sb3_stateful.networks.team_features import game_parts, needs_extractor
from sb3_stateful.plans.planner import Planner, Results
from sb3_stateful.policies.acting_team import ActingTeam

_EXTRACTOR = ("features_extractor_class", "features_extractor_kwargs")
_COMMON = ("net_arch", "activation_fn", "optimizer_class", "optimizer_kwargs", "normalize_observations", *_EXTRACTOR)
_MEMORY = ("lstm_hidden_size", "n_lstm_layers", "lstm_kwargs", "enable_critic_lstm")
_OPTIONS = {
    "MlpPolicy": _COMMON,
    "RecurrentPolicy": (*_COMMON, *_MEMORY, "core", "core_kwargs", "skip_connection"),
    "SpikingPolicy": (*_COMMON, *_MEMORY, *SPIKING_OPTIONS, "carry_state"),
}
_ACTIONS: dict[str, Any] = {"gaussian": GaussianActions, "values": ValuedActions}


class TeamPolicy(ActingTeam):
    """Every off-policy algorithm builds this, whichever policy it is given.

    :param name: ``"MlpPolicy"``, ``"RecurrentPolicy"`` or ``"SpikingPolicy"``.
    :param options: That policy's ``policy_kwargs``.
    :param outputs: What actors give: ``"actions"``, SAC's ``"gaussian"``, or DQN's ``"values"``.
    :param flat_critics: Whether critics read images without an extractor, as those of format 1 do.
    :param has_flags: Whether critics are told who is in the game.
    """

    unused_in: ClassVar = {"acting": ("critic_inputs", "critic", "actor_target", "critic_target")}
    actor: Any
    """One :class:`BlockActors` for each of the team's blocks."""
    critic: Any
    """One :class:`Critics` for each twin."""
    actor_target: Any
    critic_target: Any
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
        outputs: str = "actions",
        flat_critics: bool = True,
        has_flags: bool = True,
    ) -> None:
        arguments = {"name": name, "n_critics": n_critics, "outputs": outputs, "flat_critics": flat_critics}
        arguments["has_flags"] = has_flags
        super().__init__(observation_space, action_space, game, share_parameters, **arguments)
        self.spec = spec = self._read_options(name, options, n_critics)
        self._arguments["options"], leaders = spec.options, self.leaders

        def actors(block: Block) -> BlockActors:
            actions = _ACTIONS[outputs](block.actions.space) if outputs in _ACTIONS else block.actions
            return BlockActors(block, leaders[block.agents], spec, name != "MlpPolicy", actions)

        with WeightBudget(options):
            self.actor = nn.ModuleList(map(actors, self.team.blocks))
            self.has_memory = any(actors.n_state_parts for actors in self.actor)
            critic_has_memory = self.has_memory and spec.options.get("enable_critic_lstm", True)
            self.critic_inputs = CriticInputs(self.team, leaders, critic_has_memory, has_flags)
            parts = [] if flat_critics else game_parts(self.team, spec.options)
            self.critic = nn.ModuleList(Critics(self.critic_inputs, leaders, spec, parts) for _ in range(n_critics))
        followed = nn.ModuleList() if outputs == "gaussian" else self.actor  # SAC's targets use the actor itself.
        self.actor_target, self.critic_target = (
            copy.deepcopy(networks).requires_grad_(False) for networks in (followed, self.critic)
        )
        self.targets = Targets((self.critic, self.critic_target), (followed, self.actor_target))
        is_scaled = torch.from_numpy(self.team.columns_of(is_normalized))
        normalizes = spec.options.get("normalize_observations") and is_scaled.any()
        self.normalizer = RunningScale(is_scaled.shape) if normalizes else None
        self._is_scaled = nn.Buffer(is_scaled, persistent=False)
        self.log_ent_coef = nn.Parameter(torch.zeros(1)) if outputs == "gaussian" else None
        self.exploration_rate = nn.Buffer(torch.zeros(())) if outputs == "values" else None
        self.actor_optimizer = spec.optimizer([*self.actor.parameters(), *self.parameters(False)], lr_schedule(1))
        self.critic_optimizer = spec.optimizer(self.critic.parameters(), lr_schedule(1)) if n_critics else None
        self.shares, self.planner = nn.Buffer(torch.empty(self.team.n_agents), persistent=False), Planner()
        self.set_learners(np.ones(self.team.n_agents, bool))
        self.eval()

    def _read_options(self, name: str, options: dict[str, Any], n_critics: int) -> NetworkSpec:
        spiking, options = WITH_MEMORY if name == "SpikingPolicy" else None, {"activation_fn": nn.SiLU} | options
        if spiking and options.get("lstm_hidden_size") is None:
            options["lstm_hidden_size"] = 64
        spec = NetworkSpec(f"Off policy, {name}", options, _OPTIONS[name], spiking)
        spec.check_networks("pi", *("qf", "vf") * bool(n_critics))
        if isinstance(net_arch := spec.options.get("net_arch"), dict) and {"qf", "vf"} <= net_arch.keys():
            warn_of_no_effect("net_arch['vf']", "net_arch['qf'] gives the critics' layers")
        has_extractor = any(needs_extractor(block.observation_space, spec.options) for block in self.team.blocks)
        if options.get("features_extractor_kwargs") and not has_extractor:
            warn_of_no_effect("features_extractor_kwargs", "every agent's observation is only flattened")
        return spec

    def set_learners(self, learns: np.ndarray) -> None:
        """:param learns: bool ``[N]``, unset for each fixed agent."""
        n_sharing = np.bincount(self.leaders, learns)[self.leaders]
        self.shares.copy_(torch.from_numpy(learns / np.maximum(n_sharing, 1)))
        self.critic_inputs.read_actions_of(self.shares.sign())

    def set_training_mode(self, mode: bool) -> None:
        """Targets stay in evaluation mode. Only cores can hold layers that care, so only they are visited."""
        if mode == self.training:
            return
        self.training = mode
        for cores in (networks.cores for networks in (*self.actor, *self.critic) if networks.cores is not None):
            modules = list(cores.modules())
            if any(type(each).train is not nn.Module.train for each in modules):
                cores.train(mode)
            else:  # This happens twice a step, and a module's __setattr__ is slow.
                for each in modules:
                    vars(each)["training"] = mode

    def agent_states(self, n_envs: int) -> list[State]:
        cores = (actors.cores.by_agent if actors.cores else [None] * len(actors.block) for actors in self.actor)
        return [() if core is None else start_state(core, n_envs, self.device) for each in cores for core in each]

    def initial_state(self, n_envs: int) -> State:
        return self.actor_state(n_envs)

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
            features = features if self.normalizer is None else self.normalizer(features)
            for actors in self.actor:
                own_state, state = state[: actors.n_state_parts], state[actors.n_state_parts :]
                outputs, own_state = actors.step(features, own_state, starts, None if all_act else acting)
                kind, legal = actors.actions, actors.own(masks, actors.block.masks)
                if self.exploration_rate is not None and not deterministic:
                    explores = torch.rand_like(outputs[..., :1]) < self.exploration_rate
                    outputs = torch.where(explores, torch.rand_like(outputs), outputs)
                chosen.append(kind.random(legal) if at_random else kind.encode(outputs, legal, not deterministic))
                new_state += own_state
            return [joined(chosen)[0]], new_state

        inputs = [*map(np.array, (observed.features[None], observed.masks[None], observed.acting.T, starts)), *state]
        key = all_act, deterministic, at_random
        (actions,), parts = self.planner.inference("acting", self, step, inputs, key)(inputs)
        return actions, tuple(parts)

    def choose(
        self, observed: TeamObservation, state: State, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, State]:
        encoded, state = self.act(observed, state, starts, deterministic)
        return self.team.decode(encoded), state

    def agent_actor(self, agent: Agent, normalizer: Normalizer | None) -> Core:
        index = self.team.index(agent)
        actors = next(actors for actors in self.actor if index < actors.block.agents.stop)
        actor = actors.copy_of(index - actors.block.agents.start)
        scale = None if self.normalizer is None else self.normalizer.of(self.team.member(agent).features)
        return preceded(actor, actor.input_size, normalizer and NormalizingLayer(normalizer), scale)

    def normalized(self, batch: Batch) -> Batch:
        """Under ``normalize_observations``, move the statistics by the drawn transitions, and apply them."""
        if self.normalizer is None:
            return batch
        self.normalizer.update(batch.now.features[batch.now.burn_in] * self._is_scaled)
        now, ahead = (steps._replace(features=self.normalizer(steps.features)) for steps in (batch.now, batch.ahead))
        return batch._replace(now=now, ahead=ahead)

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
