"""MADDPG and MATD3."""

from typing import Any, ClassVar

from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._values import Count, Maybe, Natural, Share, Steps, Weight
from sb3_stateful.algorithms.config import GameOptions, GradientLimit, LearningRate
from sb3_stateful.algorithms.ddpg_update import SmoothingOptions, ddpg_update
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.algorithms.off_policy_config import NOISY_POSITIONAL, Frequency, OffPolicyConfig, Tau
from sb3_stateful.algorithms.recommended.building import recommended
from sb3_stateful.algorithms.recommended.games import maddpg_settings
from sb3_stateful.data.windows import Batch
from sb3_stateful.envs.games import Game, refuse_hidden_game
from sb3_stateful.networks.options import Role
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.training.descent import Descent


class MADDPGConfig(GameOptions, OffPolicyConfig):
    positional = NOISY_POSITIONAL
    learning_rate: LearningRate = 5e-3
    learning_starts: Steps = 1000
    batch_size: Count = 256
    tau: Tau = 0.05
    gamma: Share = 0.9
    train_freq: Frequency = 4
    action_noise: Maybe[Any] = 0.2
    max_grad_norm: GradientLimit = 0.5
    logit_penalty: Weight = 2e-3
    bptt_steps: Count = 16
    burn_in: Natural = 8


class MATD3Config(SmoothingOptions, MADDPGConfig):
    pass


class MADDPG(OffPolicy):
    """Multi-agent DDPG: each agent has an actor that sees its own observation, and a critic that sees everything.

    Each has its own reward too, so games may be cooperative, competitive or mixed. The arguments that are not
    described here mean what they do in SB3's ``TD3``. A timestep is one step of one env.

    :param policy: ``"MlpPolicy"``, or :class:`RecurrentPolicy` or :class:`SpikingPolicy` as a class or a name. It may
        be a dict by agent, and so may ``policy_kwargs``. A name without its final number stands for all who have it.
    :param env: A PettingZoo ``ParallelEnv``, a Gymnasium env with Tuple spaces and a list of rewards, a VMAS env, a
        :class:`MultiAgentEnv`, or a VecEnv of those. Any other Gymnasium env is a game with one agent, ``"agent"``.
    :param buffer_size: The number of observations that replay holds. An episode has one more than its length.
    :param batch_size: The number of transitions in an update. With memory, it is rounded to whole windows.
    :param action_noise: Exploration for Box actions, on their scale of [-1, 1]: the standard deviation of Gaussian
        noise, or an array or an SB3 ``ActionNoise`` as wide as all those actions together. Discrete ones are sampled.
    :param n_steps: The number of rewards in a target before it bootstraps. More carry a reward back faster, but
        count the exploration of older policies in.
    :param share_parameters: Groups of agents that have one actor and one critic between them, as a list of lists.
        ``True`` groups those with the same spaces whose names differ only in a final number, or if there are none,
        those with the same spaces.
    :param fixed_agents: Agents that play but do not learn, each with its player: ``"random"``, a model, or a function
        ``(observation, info) -> action``. Of a list of players, one is drawn for each game. A file does not keep the
        players, so give them to ``load`` again.
    :param max_grad_norm: Where each network's gradient is clipped, by its own norm.
    :param logit_penalty: The weight of the mean squared logit, or value before tanh, in an actor's loss. It keeps
        actors from saturating, so raising it keeps discrete ones exploring.
    :param bptt_steps: With memory, the number of steps in a replay window that are learned from, which is also
        how far a gradient can travel back.
    :param burn_in: With memory, the number of steps before those that only rebuild the state. A memory must fit
        within ``burn_in + bptt_steps`` to be learned.
    :param firing_rate_coef: The weight of a spiking actor's mean firing rate in its loss, which is in units of return.
    :param target_firing_rate: As in :class:`StatefulPPO`. Each agent's weight is adjusted by itself.
    :param target_fan_in: As in :class:`StatefulPPO`.
    :param cuda_graphs: Whether, on a GPU, to capture acting and the update as CUDA graphs.
    :param policy_kwargs: Those of the policy. Here the layers are SiLUs by default.
    """

    algorithm_name = "MADDPG"
    Config: ClassVar[Any] = MADDPGConfig
    recommended = classmethod(recommended)
    _recommended_settings = staticmethod(maddpg_settings)
    _recommended_envs = 8
    _n_critics = 1

    def _check_game(self, game: Game, env: VecEnv) -> None:
        refuse_hidden_game(env, self.algorithm_name)
        if game.team.takes_turns:
            raise ValueError(
                f"This game is turn-based (AEC), but {self.algorithm_name}'s agents all act at once. Use MAPPO, or "
                "make the game with parallel_env() if its agents' moves take effect together."
            )

    def _role(self) -> Role:
        team = self.game.team
        return Role("differentiable", "q", n_context=team.n_agents, action_width=team.action_width)

    def _default_networks(self, policy_class: Any) -> dict[str, Any]:
        net_arch = {"pi": [64, 64] if issubclass(policy_class, FeedForwardPolicy) else [64], "qf": [64, 64]}
        own = {"activation_fn": "silu", "net_arch": net_arch, "n_critics": self._n_critics}
        return super()._default_networks(policy_class) | own

    def _update(self, batch: Batch, descent: Descent) -> None:
        ddpg_update(self, batch, descent)


class MATD3(MADDPG):
    """:class:`MADDPG` with TD3's three changes: twin critics, target smoothing and delayed actor updates.

    :param policy_delay: The number of critic updates for each update of the actors and the targets.
    :param target_policy_noise: The standard deviation of the noise on continuous target actions. Discrete target
        actions are sampled, where MADDPG takes the best one.
    :param target_noise_clip: The limit of that noise.
    """

    algorithm_name = "MATD3"
    Config = MATD3Config
    _n_critics = 2
