"""A tensor env's data on a device that is not the CPU, against the same run through NumPy."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from torch.utils._pytree import tree_leaves

from sb3_stateful import MADDPG, StatefulDQN, StatefulPPO, StatefulSAC, StatefulTD3, evaluate_policy
from sb3_stateful._transfer import to_host
from sb3_stateful.data.device_replay import DeviceReplay
from sb3_stateful.data.windows import Sampling, Window
from sb3_stateful.training.on_device import OnDevice
from tests.algorithms import ALGORITHMS, each_algorithm, takes, tiny
from tests.envs import Counters, Recall
from tests.grids import in_turns
from tests.simulator_stand_ins import IsaacLab, ManiSkill, ManiSkillVectorEnv
from tests.stand_in import StandIn, stand_in
from tests.training import collect, weights

SAME_STEP = AutoresetMode.SAME_STEP
MODES = [SAME_STEP, AutoresetMode.NEXT_STEP]


def counters_for(algorithm, device, mode=SAME_STEP):
    return Counters(3, mode, "info" if takes(algorithm, spaces.Discrete(3)) else "box", device)


def events_between_steps(model, env, method, n_steps):
    step = getattr(env, method)
    setattr(env, method, lambda actions: StandIn.events.append("played") or step(actions))
    StandIn.events.clear()
    model.learn(n_steps * model.n_envs, lambda *_: True)
    return [each.split() for each in " ".join(StandIn.events).split("played")[1:-1]]


def in_both_ways(monkeypatch, run):
    ours = run()
    monkeypatch.setattr(OnDevice, "serves", lambda *_: False)
    return ours, run()


@each_algorithm
def test_no_step_waits_for_the_device_and_no_update_between_them(algorithm):
    env = counters_for(algorithm, stand_in())
    settings = {"train_freq": 8} if "train_freq" in ALGORITHMS[algorithm] else {"n_steps": 32, "batch_size": 96}
    options = {"normalize_observations": True}
    between = events_between_steps(
        tiny(algorithm, env, "mingru", options, device=stand_in(), **settings), env, "step", 34
    )
    # The first step and the first update send their constants.
    assert [step for step, events in enumerate(between[:33]) if "wait" in events and step not in (0, 7)] == [31]
    assert "step" in between[15 if "train_freq" in settings else 31]


@each_algorithm
def test_an_ordinary_env_costs_one_copy_and_one_wait_a_step_and_so_does_predict(algorithm):
    options = {"train_freq": 8} if "train_freq" in ALGORITHMS[algorithm] else {}
    env = partial(Recall, strict=False) if takes(algorithm, Recall().action_space) else None
    model = tiny(algorithm, env, "lstm", device=stand_in(), **options)
    model.train = lambda *_, **__: None
    assert events_between_steps(model, model.env, "step_async", 8)[1:] == [["copy", "wait"]] * 6
    inputs = {"observation": model.observation_space.sample()}
    inputs["action_masks"] = None if env is None else np.ones(model.action_space.n, bool)
    _, state = model.predict(**inputs)
    StandIn.events.clear()
    model.predict(**inputs, state=state)
    assert StandIn.events == ["copy", "wait"]


@pytest.mark.parametrize(("mode", "kind"), in_turns(MODES, ["method", "info", "observation", "box", "no final"] * 2))
def test_replay_holds_what_it_would_through_numpy(mode, kind, device, monkeypatch):
    def filled():
        algorithm, noise = (StatefulTD3, {"action_noise": 0.5}) if kind == "box" else (StatefulDQN, {})
        options = {"buffer_size": 45, "learning_starts": 21, "gradient_steps": 0, "device": device} | noise
        return tiny(algorithm, Counters(3, mode, kind, device), "mlp", **options).learn(48)

    ours, theirs = in_both_ways(monkeypatch, filled)
    assert list(ours.ep_info_buffer) and ours._episode_num == theirs._episode_num
    ours, theirs = ours.replay_buffer.on_host(), theirs.replay_buffer
    is_read = theirs.acting[..., 0] | theirs.truncated[..., 0]
    for name in ("written", "ended", "acting", "truncated", "rewards", "actions"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-6, err_msg=name)
    for found, expected in zip(*((each.masks, *each.observations.values()) for each in (ours, theirs)), strict=True):
        np.testing.assert_array_equal(found[is_read], expected[is_read])


@pytest.mark.parametrize(("window", "n_steps"), [(Window(2, 3), 3), (None, 1), (None, 4), (Window(0, 4), 1)])
@pytest.mark.parametrize("buffer_size", [45, 300], ids=["ring has turned", "partly blank"])
def test_every_window_of_replay_equals_that_of_the_cpus_kernels(window, n_steps, buffer_size):
    env = Counters(3, MODES[1], "observation")
    host = tiny(StatefulDQN, env, "mlp", buffer_size=buffer_size, gradient_steps=0).learn(60).replay_buffer
    envs, rows, _ = host.acting.nonzero()
    plan = Sampling(n_steps, 0.9, torch.device("cpu"), window)
    places = (torch.tensor(each, device=stand_in()) for each in (envs, rows))
    ours = to_host(DeviceReplay(host, stand_in()).batch_at(*places, plan._replace(device=stand_in())))
    for found, expected in zip(tree_leaves(ours), tree_leaves(to_host(host.batch_at(envs, rows, plan))), strict=True):
        if expected is not None:
            np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_each_transition_is_drawn_as_often_and_no_other_row_is():
    host = tiny(StatefulDQN, Counters(3, MODES[1], "info"), "mlp", gradient_steps=0).learn(24).replay_buffer
    host.rewards[:] = np.arange(host.rewards.size).reshape(host.rewards.shape)
    batch = DeviceReplay(host, stand_in()).sample(20_000, Sampling(1, 0.9, stand_in()))
    drawn, counts = np.unique(batch.returns.numpy(force=True), return_counts=True)
    assert drawn.tolist() == host.rewards[host.acting].tolist()
    np.testing.assert_allclose(counts, 20_000 / host.size(), rtol=0.15)


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulSAC])
def test_nested_observations_with_channels_last_stay_on_the_device(algorithm, device, monkeypatch):
    def stored():
        env = ManiSkillVectorEnv(ManiSkill(3, device, has_camera=True))
        options = {"features_extractor_kwargs": {"cnn_output_dim": 4}}
        if algorithm is StatefulPPO:
            return collect(tiny(algorithm, env, "mlp", options, device=device)).observations
        return (
            tiny(algorithm, env, "mlp", options, device=device, gradient_steps=0).learn(24).replay_buffer.observations
        )

    ours, theirs = in_both_ways(monkeypatch, stored)
    assert ours["sensor_data/rgb"].device == device
    np.testing.assert_equal(to_host(ours), theirs)


def test_actions_with_parts_stay_on_the_device(device):
    class InParts(IsaacLab):
        def step(self, action):
            return super().step(action["force"][:, 0] * action["gear"])

    actions = spaces.Dict(gear=spaces.Discrete(2), force=spaces.Box(-1, 1, (1,)))
    assert collect(tiny(StatefulPPO, InParts(3, device, actions), device=device)).actions.device == device
    env = InParts(3, device, spaces.Dict(gear=spaces.Box(0, 1, ()), force=actions["force"]))
    assert tiny(MADDPG, env, device=device).learn(12).replay_buffer.actions.device == device


def test_a_run_that_is_saved_between_two_reads_goes_on_as_if_it_had_not_stopped(device, tmp_path):
    def new():
        return tiny(StatefulSAC, counters_for(StatefulSAC, device), "mlp", device=device)

    whole = new().learn(48, CheckpointCallback(5, str(tmp_path), save_replay_buffer=True))
    half = new().learn(24)
    half.save(file := io.BytesIO(), include=["replay_buffer"])
    resumed = StatefulSAC.load(file, half.get_env(), device=device, force_reset=False).learn(48, resume=True)
    torch.testing.assert_close(weights(resumed), weights(whole))
    assert [each["l"] for each in resumed.ep_info_buffer] == [each["l"] for each in whole.ep_info_buffer]
    on_cpu = StatefulSAC.load(tmp_path / "rl_model_15_steps", Counters(3, SAME_STEP, "box"), device="cpu")
    on_cpu.load_replay_buffer(tmp_path / "rl_model_replay_buffer_15_steps")
    assert on_cpu.replay_buffer.size() == 12


def test_off_policy_a_callback_may_play_the_training_env(device):
    model = tiny(StatefulDQN, env := counters_for(StatefulDQN, device), "mlp", device=device)
    model.learn(36, lambda *_: model.num_timesteps != 15 or bool(evaluate_policy(model, env, 1)))
    replay = model.replay_buffer.on_host()
    ages = replay.observations[None][..., 0]
    has_next = (replay.acting[:, :-1] & (replay.acting | replay.truncated)[:, 1:])[..., 0]
    assert replay.size() == 36 and (ages[:, 1:] - ages[:, :-1])[has_next].max() == 1


@pytest.mark.parametrize(("fault", "message"), [("nan", "env 1 gave NaN.* reward"), ("empty", "env 1 has no legal")])
def test_a_fault_is_named_at_the_next_read_and_never_reaches_replay(fault, message):
    model = tiny(StatefulDQN, env := Counters(3, SAME_STEP, "info", stand_in()), "mlp", device=stand_in()).learn(12)
    env.fault = fault
    with pytest.raises(ValueError, match=message):
        model.learn(24, reset_num_timesteps=False)
    replay = model.replay_buffer.on_host()
    assert weights(model).isfinite().all() and np.isfinite(replay.rewards).all() and replay.acting[1].sum() <= 5


def test_steps_go_through_the_host_if_the_noise_has_state_or_replay_does_not_fit(monkeypatch):
    def trained(**options):
        return tiny(StatefulTD3, counters_for(StatefulTD3, stand_in()), "mlp", device=stand_in(), **options).learn(12)

    model = trained()
    model.action_noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
    assert model.learn(12, reset_num_timesteps=False).replay_buffer.acting.sum(dtype=int) == 24

    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(DeviceReplay, "__init__", no_room)
    with pytest.warns(UserWarning, match="no room for the replay buffer"):
        assert trained().replay_buffer.size() == 12
