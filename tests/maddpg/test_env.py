import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.classic import rps_v2
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_stateful import MADDPG, MultiAgentEnv
from sb3_stateful.envs import games
from tests.maddpg.games import Clock, Game, Mixed, WithState, box, vectorised
from tests.processes import run_script


@pytest.mark.filterwarnings("ignore:.*(Box|spec)")
@pytest.mark.parametrize("make", [lambda: WithState(masks=None), simple_speaker_listener_v4.parallel_env])
def test_it_passes_gymnasiums_checker(make):
    check_env(MultiAgentEnv(make()))


def test_it_plays_the_same_episode_as_the_game_itself():
    env, game = MultiAgentEnv(simple_speaker_listener_v4.parallel_env()), simple_speaker_listener_v4.parallel_env()
    assert env.agents == ["speaker_0", "listener_0"]
    env.reset(seed=3), game.reset(seed=3)
    for step in range(25):
        row, reward, terminated, truncated, info = env.step([step % 3 + 0.3, step % 5 - 0.3])
        observations, rewards, *_ = game.step({"speaker_0": step % 3, "listener_0": step % 5})
        np.testing.assert_array_equal(row[:28], np.concatenate([*observations.values(), game.state()]))
        assert [reward, *info["rewards"]] == pytest.approx([rewards["speaker_0"]] * 3)
        assert (terminated, truncated) == (False, step == 24)


def test_termination_and_truncation_are_kept_apart_for_each_agent():
    actions = dict.fromkeys("abc", box(1))
    env = MultiAgentEnv(Clock(actions, lives={"a": (0, 1), "b": (0, 2), "c": (1, 3)}, truncated="b"))
    env.reset()
    steps = [env.step(np.zeros(3)) for _ in range(3)]
    assert [info["terminations"].tolist() for *_, info in steps] == [[1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert [info["truncations"].tolist() for *_, info in steps] == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert [info["rewards"].tolist() for *_, info in steps] == [[1, 1, 0], [0, 10, 10], [0, 0, 100]]
    assert [step[2:4] for step in steps] == [(False, False), (False, False), (True, False)]


def test_agents_with_the_same_spaces_are_put_side_by_side_and_keep_their_own_actions():
    game = Game({"a": box(1), "b": spaces.MultiBinary(2), "c": box(1)})
    env = MultiAgentEnv(game)
    env.reset()
    env.step([0.25, -0.5, 1, 0])
    assert env.agents == ["a", "c", "b"]
    assert {agent: list(action) for agent, action in game.played[0].items()} == {"a": [0.25], "b": [1, 0], "c": [-0.5]}


@pytest.mark.parametrize("masks", ["info", "observation"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.slow
def test_no_illegal_action_is_played_in_warm_up_or_exploration(masks, normalize):
    """The game asserts that."""
    env = vectorised(Mixed, 2, masks=masks, lives={"chooser": (0, 2), "dialler": (1, 5)})
    MADDPG("MlpPolicy", VecNormalize(env) if normalize else env, learning_starts=100, train_freq=20).learn(200)
    played = [step["chooser"] for step in env.envs[0].unwrapped.parallel_env.played if "chooser" in step]
    assert len(played) == 40 and set(played[:20]) == {2, 3, 4, 5}


def test_flags_survive_normalisation_however_long_they_have_been_constant():
    env = VecNormalize(vectorised(Clock, 1, lives={"b": (4, 5)}))
    team = env.get_attr("team_layout")[0]
    env.reset()
    for _ in range(10):
        env.obs_rms.update_from_moments(env.get_original_obs()[0].astype(float), 0, 10**8)
    assert games.Game(team, is_solo=False).observe(env.reset()).acting.tolist() == [[True, False]]


@pytest.mark.slow
def test_it_trains_in_subprocesses_as_it_does_in_one():
    weights = []
    for options in ({}, {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}):
        env = make_vec_env(lambda: MultiAgentEnv(Mixed()), 2, **options)
        model = MADDPG("MlpPolicy", env, learning_starts=20, batch_size=8, seed=1).learn(40)
        env.close()
        weights.append(model.policy.parameters_to_vector())
        assert [episode["l"] for episode in model.ep_info_buffer] == [5] * 8
    assert np.array_equal(*weights)


def broken(**methods):
    return type("Broken", (WithState,), methods)()


def without_possible_agents():
    game = Game()
    del game.possible_agents
    return game


def with_a_stranger():
    game = Game()
    game.lives["c"], game.sizes["c"] = (2, 5), 3
    return game


BAD_GAMES = {
    "turn-based .* parallel_env": simple_spread_v4.env,
    "no possible_agents.* Set possible_agents": without_possible_agents,
    "'c' has joined, but is not in possible_agents": with_a_stranger,
    "'b' has the unbounded .* finite bounds": lambda: Game({"a": box(1), "b": box(1, 0, np.inf)}),
    "'a' has the action space Text.* Use Box": lambda: Game({"a": spaces.Text(2)}),
    "'mover_0' has the observation space Seq.* Pad": lambda: broken(
        observation_space=lambda *_: spaces.Sequence(box(1))
    ),
    "'chooser' has no legal action.* Allow": lambda: broken(mask=lambda s, a: np.full(sum(s.axes(a)), s.t < 2)),
    "mask of Agent 'chooser' must have width 4": lambda: broken(mask=lambda *_: np.ones(3)),
    "'mover_0''s observation does not fit": lambda: broken(observe=lambda *_: [1.0]),
    "'dialler''s observation holds nan": lambda: broken(
        observe=lambda s, a: np.full(s.sizes[a], np.nan if a == "dialler" and s.t == 2 else 0)
    ),
    "'mover_1''s reward holds inf": lambda: broken(rewards=lambda *_: {"mover_0": 0, "mover_1": np.inf}),
    r"state\(\) holds nan": lambda: broken(state=lambda _: np.full(5, np.nan)),
    "A wrapper has changed": lambda: VecFrameStack(vectorised(Game), 2),
}


@pytest.mark.parametrize(("message", "make"), BAD_GAMES.items())
def test_a_bad_game_gets_an_error_that_names_the_agent_and_the_remedy(message, make):
    with pytest.raises(ValueError, match=message):
        MADDPG("MlpPolicy", make(), buffer_size=100).learn(10)


@pytest.mark.slow
def test_a_plain_env_trains_without_pettingzoo():
    script = (
        "import sys; sys.modules['pettingzoo'] = None; from sb3_stateful import MADDPG;"
        "MADDPG('MlpPolicy', 'CartPole-v1', learning_starts=4, batch_size=4).learn(8)"
    )
    run_script(script)


def test_an_attribute_named_state_is_no_state():
    assert MultiAgentEnv(rps_v2.parallel_env()).team_layout.state_space is None


def test_state_is_not_asked_for_once_all_have_terminated():
    class OfTheLiving(Game):
        def state(self):
            return np.concatenate([self.seen[agent] for agent in self.agents])

    env = MultiAgentEnv(OfTheLiving(length=1))
    env.reset()
    assert env.step(env.action_space.sample())[2]
    env = MultiAgentEnv(OfTheLiving(length=1, truncated="ab"))
    env.reset()
    with pytest.raises(ValueError, match=r"state\(\) raised.*use_state=False"):
        env.step(env.action_space.sample())


def test_a_dict_state_needs_a_space():
    with pytest.raises(ValueError, match=r"no state_space.*use_state=False"):
        MultiAgentEnv(type("Keyed", (Game,), {"state": lambda _: {"x": np.zeros(2)}})())


def test_a_truncation_without_a_final_observation_shows_the_last_one():
    class Silent(Game):
        def step(self, actions):
            return {}, *super().step(actions)[1:]

    env = MultiAgentEnv(Silent(length=1, truncated="a"))
    columns = env.team_layout.member("a").features
    first, _ = env.reset()
    final, _, terminated, truncated, _ = env.step(env.action_space.sample())
    assert truncated and not terminated
    assert first[columns].any() and np.array_equal(final[columns], first[columns])


def test_the_largest_float_counts_as_no_bound():
    largest = np.finfo(np.float32).max
    with pytest.raises(ValueError, match="'a' has the unbounded action space"):
        MultiAgentEnv(Game({"a": box(1, -largest, largest)}))
