"""Small games that only a correct learner wins."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import MADDPG, MATD3, RecurrentPolicy, SpikingPolicy, evaluate_policy
from sb3_stateful.algorithms.q_losses import mean
from sb3_stateful.networks.q_critic import lowest_value
from tests.maddpg.games import Game, Match, box, play, vectorised

pytestmark = pytest.mark.slow

QUICK = {"train_freq": 1, "learning_starts": 200, "batch_size": 128, "buffer_size": 10_000, "seed": 0}


@pytest.mark.parametrize("algorithm", [MADDPG, MATD3])
def test_zero_sum_agents_move_in_opposite_directions(algorithm):
    class TugOfWar(Game):
        def rewards(self, actions):
            rope = float(actions["a"][0] + actions["b"][0])
            return {"a": rope, "b": -rope}

    model = algorithm("MlpPolicy", vectorised(TugOfWar, length=1), **QUICK).learn(600)
    actions, _ = model.predict_agents(TugOfWar().reset()[0])
    assert actions["a"] > 0.9 and actions["b"] < -0.9


@pytest.mark.parametrize(("algorithm", "n_steps"), [(MADDPG, 1), (MATD3, 3)])
def test_q_approaches_r_over_one_minus_gamma_under_a_time_limit(algorithm, n_steps):
    class Constant(Game):
        def observe(self, agent):
            return np.zeros(3)

        def rewards(self, actions):
            return {"a": 1.0, "b": -2.0, "c": 1.0}

    # Agent c terminates after its one step, so it alone has nothing to come.
    game = Constant(dict.fromkeys("abc", box(1)), length=2, lives={"c": (0, 1)}, truncated="ab")
    options = QUICK | {"gamma": 0.75, "tau": 0.3, "n_steps": n_steps, "policy_kwargs": {"net_arch": [16]}}
    model = algorithm("MlpPolicy", game, **options).learn(200)
    model.train(200, 64)
    batch = model._sample(256)
    learners = model._learners
    inputs = learners.groups, learners.views(batch.now), learners.critic_actions(batch.now, batch.now.encoded)
    values = [
        mean(group, batch, lowest_value(group.recall(group.policy, batch.now, view), actions)).item()
        for group, view, actions in zip(*inputs, strict=True)
    ]
    assert values == pytest.approx([4, -8, 1], rel=0.1)


def test_the_speakers_message_depends_on_the_goal():
    class Signals(Game):
        """Only the speaker sees the goal. The listener hears its message, and is paid a step later for the goal."""

        def __init__(self):
            super().__init__(dict.fromkeys(["speaker", "listener"], spaces.Discrete(2)), length=2)

        def begin(self):
            self.goal, self.heard = self.rng.integers(2), np.zeros(3)

        def observe(self, agent):
            return np.eye(3)[self.goal] if agent == "speaker" else self.heard

        def rewards(self, actions):
            self.heard = np.eye(3)[actions["speaker"]]
            return dict.fromkeys(actions, float(self.t == 1 and actions["listener"] == self.goal))

    model = MADDPG("MlpPolicy", vectorised(Signals), **QUICK).learn(1600)
    messages = [model.predict_agents({"speaker": goal}, deterministic=True)[0]["speaker"] for goal in np.eye(3)[:2]]
    assert sorted(messages) == [0, 1] and play(model, Signals(), 20)["listener"] == 1


@pytest.mark.parametrize("core", ["lstm", "mingru"])
def test_recurrent_actors_recall_a_cue_from_three_steps_earlier(core):
    options = {"core": core, "core_kwargs": {"hidden_size": 32}, "net_arch": {"pi": [], "qf": [32]}}
    env = vectorised(Match, delay=3)
    model = MADDPG(RecurrentPolicy, env, policy_kwargs=options, bptt_steps=4, burn_in=3, **QUICK).learn(2400)
    assert min(play(model, Match(delay=3), 20).values()) > 0.9
    assert evaluate_policy(model, env, 16)[0] > 0.9


def test_feed_forward_actors_stay_at_chance_in_that_game():
    model = MADDPG("MlpPolicy", vectorised(Match, delay=3), **QUICK).learn(2400)
    assert list(play(model, Match(delay=3), 400).values()) == pytest.approx([0.5, 0.5], abs=0.12)


@pytest.mark.filterwarnings("ignore:This model has memory")  # every step here is an episode's first
def test_a_spiking_team_learns_a_game_with_mixed_action_spaces():
    actions = {"a": box(2), "b": spaces.Discrete(2), "c": spaces.MultiDiscrete([2, 2])}
    options = {"net_arch": [32], "lstm_hidden_size": 8}
    env = vectorised(Match, actions=actions, scale=2.0)
    model = MADDPG(SpikingPolicy, env, policy_kwargs=options, bptt_steps=1, burn_in=0, logit_penalty=0.01, **QUICK)
    model.learn(1600)
    assert min(play(model, Match(actions, scale=2.0), 20).values()) > 0.9


def test_a_team_trained_on_normalised_observations_plays_on_raw_ones_even_after_loading(tmp_path):
    options = {"scale": 1e-2, "offset": 50.0}
    env = VecNormalize(vectorised(Match, **options))
    model = MADDPG("MlpPolicy", env, share_parameters=[["a", "b"]], logit_penalty=0.01, **QUICK).learn(1600)
    model.save(tmp_path / "team")
    for team in (model, MADDPG.load(tmp_path / "team")):
        assert play(team, Match(**options), 20) == {"a": 1, "b": 1}
