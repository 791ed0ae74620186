"""MAPPO (Yu et al., arXiv 2103.01955), for simultaneous and turn-based games."""

from collections.abc import Mapping
from typing import Any, Self

from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._values import Count, Flag, Maybe, Number, Scheduled, Share
from sb3_stateful.algorithms import files
from sb3_stateful.algorithms.config import GameOptions, LearningRate, Option
from sb3_stateful.algorithms.on_policy import OnPolicy, OnPolicyConfig
from sb3_stateful.algorithms.policy_classes import small_core_for
from sb3_stateful.algorithms.recommended.building import recommended
from sb3_stateful.algorithms.recommended.games import mappo_settings
from sb3_stateful.envs.games import Game, refuse_hidden_game
from sb3_stateful.training.snapshots import Snapshots, sides_of

_ROLLOUT = 2048


class MAPPOConfig(GameOptions, OnPolicyConfig):
    learning_rate: LearningRate = 1e-3
    n_steps: Maybe[Count] = None  # type: ignore[assignment]
    batch_size: Maybe[Count] = 256
    n_epochs: Count = 5
    gamma: Share = 0.95
    gae_lambda: Share = 0.9
    ent_coef: Maybe[Scheduled[Number]] = None  # type: ignore[assignment]
    centralized_critic: Flag = True
    snapshot_share: Share = 0.0
    snapshot_interval: Count = 20_000
    n_snapshots: Count = 20


def _ent_coef(model: "MAPPO", given: Any) -> Any:
    return (0.15 if model.game.team.takes_turns else 0.01) if given is None else given


class MAPPO(OnPolicy):
    """PPO for each agent of a game, with an actor that sees its own observation, and a critic that sees everything.

    The arguments that are not described here mean what they do in :class:`StatefulPPO`. A timestep is one step of one
    env, which in a turn-based game is one move. Under ``torchrun`` it trains data-parallel.

    :param policy: As in :class:`MADDPG`, and so is ``env``, which here may also be a PettingZoo ``AECEnv``.
    :param n_steps: The steps of each env in a rollout. By default there are 2048 over all envs.
    :param batch_size: The number of moves in a minibatch of one network.
    :param ent_coef: By default 0.01, or 0.15 in a turn-based game, where self-play must explore more.
    :param centralized_critic: Whether a critic also reads the game's state, or else every observation. Without it,
        this is independent PPO.
    :param share_parameters: As in :class:`MADDPG`, and so is ``fixed_agents``. In a competitive game it is self-play.
    :param snapshot_share: In a game with two sides, the share of episodes in which an earlier snapshot plays one.
        The more a snapshot wins, the more often it is drawn.
    :param snapshot_interval: The timesteps between two snapshots.
    :param n_snapshots: How many are kept.
    :param policy_kwargs: Those of the policy under :class:`StatefulPPO`. Here ``normalize_values`` is on, the layers
        are ReLUs, and the default core is a GRU of 64.
    """

    algorithm_name = "MAPPO"
    Config = MAPPOConfig
    n_steps: Any = Option(lambda model, given: given or -(-_ROLLOUT // model.n_envs))
    ent_coef: Any = Option(_ent_coef)
    _snapshots: Snapshots
    recommended = classmethod(recommended)
    _recommended_settings = staticmethod(mappo_settings)
    _recommended_envs = 32

    def _check_game(self, game: Game, env: VecEnv) -> None:
        refuse_hidden_game(env, self.algorithm_name)

    def _setup_model(self) -> None:
        if "game" in vars(self):
            self._snapshots = Snapshots(self.n_envs, len(self.agents))
            self._option_changed("snapshot_share")
        super()._setup_model()

    def _default_networks(self, policy_class: Any) -> dict[str, Any]:
        return {"normalize_values": True, "activation_fn": "relu"} | small_core_for(policy_class, [64])

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if name == "snapshot_share" and self.config.snapshot_share:
            sides_of(self.game.team)

    def _unused_options(self) -> dict[str, str]:
        of_snapshots = () if self.config.snapshot_share else ("snapshot_interval", "n_snapshots")
        return super()._unused_options() | dict.fromkeys(of_snapshots, "snapshot_share is 0")

    @property
    def snapshots(self) -> list[Self]:
        """The past selves of self-play, oldest first. Each is a model without an env, and so can be a player.

        Its ``num_timesteps`` is the model's of that time, which a ``learn`` that does not resume counts from 0.
        """
        selves = [files.without_env(self) for _ in self._snapshots.kept]
        for model, snapshot in zip(selves, self._snapshots.kept, strict=True):
            snapshot.load_into(model.policy.groups)
            model.num_timesteps = snapshot.num_timesteps
        return selves

    def _choose_players(self) -> None:
        config = self.config
        snapshots = self._snapshots
        snapshots.share = config.snapshot_share
        age = self.num_timesteps - snapshots.kept[-1].num_timesteps if snapshots.kept else -1
        if snapshots.share and not 0 <= age < config.snapshot_interval:
            snapshots.take(self.policy.groups, self.num_timesteps, config.n_snapshots)
        if snapshots.kept:
            snapshots.choose_rival(self.policy.groups)

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        """Write SB3's log, with the Elo rating against the snapshots, of which the first has 0."""
        if self._snapshots.kept:
            self.logger.record("self_play/rating", self._snapshots.rating)
        super().dump_logs(*args, **kwargs)

    def _saved_parts(self, include: set[str]) -> dict[str, Any]:
        return super()._saved_parts(include) | {"snapshots": self._snapshots.saved()}

    def _restore_parts(self, data: Mapping[str, Any]) -> None:
        super()._restore_parts(data)
        if data["snapshots"] is not None:
            self._snapshots.restore(data["snapshots"])
