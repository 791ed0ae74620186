"""Stopping changes nothing."""

import io
import math
import pickle
import random
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import MADDPG, MAPPO, MATD3, StatefulDQN, StatefulPPO, StatefulSAC, StatefulTD3
from tests.algorithms import each_algorithm, noise_for, tiny, with_algorithms
from tests.envs import Noise, Recall
from tests.maddpg.games import Mixed, vectorised
from tests.mappo.games import HiddenCue, Script, team
from tests.processes import new_process
from tests.training import logged, weights

pytestmark = pytest.mark.filterwarnings("ignore:The spiking layer", "ignore:The replay buffer is empty")

TOTAL, HALF = 96, 48
OFF_POLICY = pytest.mark.parametrize("algorithm", [StatefulSAC, StatefulDQN, MADDPG])


def cosine(remaining):
    return 0.01 * math.sin(remaining * math.pi / 2) ** 2


def demanding(algorithm):
    """Each has memory, a falling rate that is a function, and whatever else it can carry from step to step."""
    make = partial(tiny, algorithm, learning_rate=cosine)
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
    spiking = {"core": "spiking", "target_firing_rate": 0.02}
    statistics = {"normalize_observations": True, "normalize_values": True}
    return {
        StatefulPPO: lambda: make(
            VecNormalize(make_vec_env(noise_for(algorithm, prefers_box=True), 2)),
            use_sde=True,
            clip_range=lambda remaining: remaining / 3,
            policy_kwargs=statistics,
            **spiking,
        ),
        MAPPO: lambda: team(
            HiddenCue, 2, "RecurrentPolicy", n_steps=8, learning_rate=cosine, snapshot_share=0.5, snapshot_interval=16
        ),
        MADDPG: lambda: make(vectorised(Mixed, 2)),
        MATD3: lambda: make(VecNormalize(vectorised(Mixed, 2)), policy_delay=5),
        StatefulSAC: lambda: make(core="lstm", gradient_steps=-1, buffer_size=40),
        StatefulTD3: lambda: make(action_noise=noise, **spiking),
        StatefulDQN: lambda: make(Recall, exploration_fraction=0.9, target_update_interval=14),
    }[algorithm]()


class Saves(BaseCallback):
    """Keeps the model, its replay and its envs as they are at one moment."""

    def __init__(self, moment, at=HALF):
        super().__init__()
        self.at, self.files = at, None
        setattr(self, f"_on_{moment}", self.save)

    def _on_step(self):
        return True

    def save(self):
        if self.model.num_timesteps == self.at:
            self.model.save(file := io.BytesIO())
            getattr(self.model, "save_replay_buffer", id)(replay := io.BytesIO())
            env = self.model.get_env()
            inner = env.venv if isinstance(env, VecNormalize) else None
            self.files = file, replay, cloudpickle.dumps((env, inner, getattr(env, "returns", None)))
        return True


def finished(algorithm, file, replay, envs, **options):
    env, inner, returns = pickle.loads(envs)
    if inner is not None:  # A VecNormalize is pickled without these two.
        env.set_venv(inner)
        env.returns = returns
    model = algorithm.load(file, env, device="cpu", force_reset=False, **options)
    getattr(model, "load_replay_buffer", id)(replay)
    return model.learn(TOTAL, resume=True).num_timesteps, weights(model).numpy()


@pytest.fixture(scope="module")
def elsewhere():
    with new_process() as call:
        yield call


@with_algorithms("moment", ["rollout_start", "rollout_end"])
def test_a_run_that_is_resumed_in_a_new_process_ends_with_the_same_bits(algorithm, moment, elsewhere):
    never_stopped = demanding(algorithm).learn(TOTAL)
    stopped = demanding(algorithm).learn(TOTAL, saves := Saves(moment))
    assert weights(stopped).equal(weights(never_stopped))
    steps, resumed = elsewhere(finished, algorithm, *saves.files)
    assert steps == TOTAL and np.array_equal(resumed, weights(never_stopped))
    assert not np.array_equal(finished(algorithm, *saves.files, seed=1)[1], resumed)


def test_a_fixed_player_keeps_its_memory():
    rival = team(HiddenCue, policy="RecurrentPolicy", seed=5)
    for weight in rival.policy.parameters():
        weight.data.normal_()
    model = team(HiddenCue, 2, "RecurrentPolicy", n_steps=8, fixed_agents={"b": rival})
    model.learn(TOTAL, saves := Saves("rollout_start", at=16))
    loaded = MAPPO.load(saves.files[0], fixed_agents={"b": rival})
    assert any(part.any() for part in loaded._opponents.memories[0]["b"])
    assert np.array_equal(finished(MAPPO, *saves.files, fixed_agents={"b": rival})[1], weights(model))


def test_a_move_that_waits_for_its_reward_is_learned_from_after_a_load():
    model = team(Script, n_steps=2).learn(2)  # In "abbab", a has moved once, and is paid 1 + 2 + 4 by its next move.
    model.save(file := io.BytesIO())
    model = MAPPO.load(file, model.get_env(), force_reset=False).learn(4, resume=True)
    moves = model.rollout_buffer.buffers[0]
    assert moves.played[0, 0] and moves.rewards[0, 0] == 7 and moves.observations[0, 0].tolist() == [0, 0]


def rates_in(model):
    """A list that gets the learning rate of each update."""
    rates, train = [], model.train
    model.train = lambda **options: (train(**options), rates.append(logged(model, "train/learning_rate")))
    return rates


@each_algorithm
@pytest.mark.parametrize("save_freq", [19, 24, 43])
def test_a_checkpoint_from_within_a_rollout_goes_on_down_its_schedule_to_the_same_end(algorithm, save_freq, tmp_path):
    model = tiny(algorithm, learning_rate=LinearSchedule(0.01, 0, 1))
    model.learn(TOTAL - 1, CheckpointCallback(save_freq, tmp_path, save_replay_buffer=True))
    model = algorithm.load(tmp_path / f"rl_model_{2 * save_freq}_steps", model.get_env(), device="cpu")
    getattr(model, "load_replay_buffer", id)(tmp_path / f"rl_model_replay_buffer_{2 * save_freq}_steps")
    rates = rates_in(model)
    assert model.learn(TOTAL - 1, resume=True).num_timesteps == TOTAL
    assert rates == sorted(set(rates), reverse=True) and 0 < rates[-1] <= rates[0] < 0.01 * (1 - 2 * save_freq / TOTAL)
    assert model.learn(TOTAL - 1, resume=True).num_timesteps == TOTAL


def test_exploration_goes_on_falling():
    model = tiny(StatefulDQN, exploration_fraction=1, exploration_final_eps=0).learn(100, saves := Saves("step", 50))
    model, seen = StatefulDQN.load(saves.files[0], model.get_env()), []
    model.learn(100, lambda *_: seen.append(model.exploration_rate) or True, resume=True)
    assert seen[1:5] == pytest.approx([0.48, 0.46, 0.44, 0.42])


@each_algorithm
def test_on_a_new_model_resume_is_plain_learn(algorithm):
    assert weights(tiny(algorithm).learn(32, resume=True)).equal(weights(tiny(algorithm).learn(32)))


@each_algorithm
def test_every_update_of_short_calls_in_a_loop_has_a_rate_above_0(algorithm):
    model = tiny(algorithm, learning_rate=lambda remaining: 0.01 * remaining)
    rates = rates_in(model)
    for steps in (7, 16, 40):
        before = weights(model)
        model.learn(steps, reset_num_timesteps=False)
        assert not weights(model).equal(before)
    assert min(rates) > 0


@pytest.mark.slow
def test_recommended_learns_in_a_loop_of_single_rollouts():
    model = StatefulPPO.recommended("RecurrentPolicy", Recall, seed=0)
    for _ in range(15):
        model.learn(1000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.6  # Guessing earns 0.25.


@pytest.mark.parametrize("seed", [0, None])
def test_a_loaded_model_gets_as_many_envs_and_they_replay_nothing(seed):
    def first_observations(model, **options):
        model.learn(model.num_timesteps + 1, **options)
        return set(map(tuple, model.rollout_buffer.observations[0]))

    make_envs = partial(make_vec_env, "CartPole-v1", 16, seed=0)
    first = first_observations(model := tiny(StatefulPPO, make_envs(), seed=seed))
    model.save(file := io.BytesIO())
    for env in ("CartPole-v1", make_envs()):
        later = first_observations(StatefulPPO.load(file, env), resume=True)
        assert len(later) == 16 and not later & first


@OFF_POLICY
def test_without_its_replay_a_model_refills_it_before_it_updates(algorithm):
    (model := tiny(algorithm, learning_starts=40).learn(64)).save(file := io.BytesIO())
    model = algorithm.load(file, model.get_env(), device="cpu")
    before = model._n_updates
    with pytest.warns(UserWarning, match="plays 40 steps to refill it"):
        assert model.learn(104, resume=True)._n_updates == before
    assert model.learn(112, resume=True)._n_updates == before + 1


@OFF_POLICY
@pytest.mark.parametrize(("saved_size", "size"), [(500, 24), (40, 500), (40, 24)])
def test_a_buffer_size_that_load_is_given_keeps_the_newest_rows_in_order(algorithm, saved_size, size):
    def rewards(buffer):
        written = buffer.written[1]
        return buffer.rewards[1, np.arange(max(written - buffer.n_rows, 0), written) % buffer.n_rows, 0].tolist()

    model = tiny(algorithm, buffer_size=saved_size).learn(64)
    model.save(whole := io.BytesIO(), include=["replay_buffer"])
    model.save(bare := io.BytesIO())
    model.save_replay_buffer(replay := io.BytesIO())
    loaded = [algorithm.load(file, model.get_env(), buffer_size=size) for file in (whole, bare)]
    loaded[1].load_replay_buffer(replay)
    for each in loaded:
        assert each.replay_buffer.n_rows == size // 2
        assert rewards(each.replay_buffer) == rewards(model.replay_buffer)[-size // 2 :]
        each.learn(16, reset_num_timesteps=False)


def draws():
    return random.random(), np.random.normal(), np.random.random(), torch.rand(()).item()


def seed_the_program():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(7)
    np.random.normal()  # It keeps a spare.


@each_algorithm
def test_loading_leaves_the_programs_generators_alone(algorithm):
    model = demanding(algorithm).learn(16)
    model.save(file := io.BytesIO())
    model.policy.save(alone := io.BytesIO())
    seed_the_program()
    expected = draws()
    seed_the_program()
    algorithm.load(file, model.get_env(), seed=3).set_parameters(file)
    type(model.policy).load(alone)
    assert draws() == expected


@each_algorithm
def test_a_callback_draws_the_programs_numbers_and_changes_none_of_the_models(algorithm):
    model, seen = demanding(algorithm), []
    seed_the_program()
    model.learn(32, lambda *_: seen.append(draws()[3]) or True)
    seed_the_program()
    assert seen == [draws()[3] for _ in seen]
    assert weights(model).equal(weights(demanding(algorithm).learn(32)))


def test_an_env_that_seeds_numpy_itself_gets_the_usual_numbers():
    class Seeds(Noise):
        def step(self, action):
            np.random.seed(3)
            assert np.random.random() == np.random.RandomState(3).random()
            return super().step(action)

    assert tiny(StatefulPPO, Seeds).learn(16).num_timesteps == 16


@each_algorithm
def test_frozen_weights_stay_frozen(algorithm):
    def core_of(policy):
        return policy.groups[0].actor_core

    model = tiny(algorithm).learn(16)
    core_of(model.policy).requires_grad_(False)
    model.save(file := io.BytesIO(), include=["replay_buffer"])
    model.policy.save(alone := io.BytesIO())
    loaded = algorithm.load(file, model.get_env(), device="cpu").learn(48, resume=True)
    assert not weights(loaded).equal(weights(model))
    assert all(map(torch.equal, core_of(loaded.policy).parameters(), core_of(model.policy).parameters()))
    assert not any(each.requires_grad for each in core_of(type(model.policy).load(alone)).parameters())


def test_a_schedule_works_without_its_code_and_need_not_be_defined_at_0():
    def stairs(remaining):
        return 10.0 ** -math.ceil(-math.log2(remaining)) / 100

    tiny(StatefulPPO, learning_rate=stairs).learn(16).save(file := io.BytesIO())
    for _ in range(2):
        model = StatefulPPO.load(file)
        points = [0.9, 0.51, 0.49, 0.3, 0.1]
        assert list(map(model.learning_rate, points)) == pytest.approx(list(map(stairs, points)))
        model.save(file := io.BytesIO())


class Decays:
    rate = 0.01

    def __call__(self, _):
        self.rate *= 0.9
        return self.rate


@pytest.mark.parametrize("kind", ["counts its calls", "reads the model"])
def test_a_schedule_that_values_cannot_stand_for_is_left_alone_and_asked_for(kind):
    model, decays = tiny(StatefulPPO), Decays()
    model.learning_rate = decays if kind == "counts its calls" else lambda _: model.num_timesteps / 1e4
    rate = model.learn(32) and decays.rate
    model.save(file := io.BytesIO())
    assert decays.rate == rate
    with pytest.raises(ValueError, match=r"more than the progress.*learning_rate=\.\.\."):
        StatefulPPO.load(file, model.get_env()).learn(48, resume=True)


def test_an_assigned_lr_schedule_is_saved():
    model = tiny(StatefulPPO)
    model.lr_schedule = lambda remaining: 7e-5 * remaining
    model.save(file := io.BytesIO())
    assert StatefulPPO.load(file).lr_schedule(0.5) == pytest.approx(3.5e-5)


def test_envs_that_load_makes_are_reset_even_without_force_reset():
    tiny(StatefulPPO, make_vec_env("CartPole-v1", 1)).learn(8).save(file := io.BytesIO())
    assert StatefulPPO.load(file, "CartPole-v1", force_reset=False).learn(16, resume=True).num_timesteps == 16


def test_a_new_vec_normalize_clips_as_the_saved_one_did():
    tiny(StatefulPPO, VecNormalize(make_vec_env(Noise), clip_obs=0.2)).learn(8).save(file := io.BytesIO())
    for options, expected in (({}, 0.2), ({"clip_obs": 3}, 3)):
        assert StatefulPPO.load(file, VecNormalize(make_vec_env(Noise), **options)).get_env().clip_obs == expected
