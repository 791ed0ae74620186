import io
import logging
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import snntorch as snn
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from sb3_stateful import (
    PopSANPolicy,
    PopSANSACPolicy,
    PopSANTD3Policy,
    RecurrentPolicy,
    SpikingDQNPolicy,
    StatefulPPO,
)
from sb3_stateful.cores import Core, SnnTorchCore
from sb3_stateful.export import export_onnx, export_torch
from sb3_stateful.networks.actor import Actor
from tests.envs import Noise, Recall
from tests.episodes import predicted, random_episode
from tests.export import run_alone

pytestmark = pytest.mark.slow

WIDE = spaces.Box(-9, 9, (2,))
SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}
TINY_POPSAN = {"ticks": 2, "core_kwargs": {"hidden_size": [16]}}


class OwnCore(Core):
    """A learned initial state of three axes, and the `len` that users write."""

    def __init__(self, input_size):
        super().__init__(input_size)
        self.output_size, self.linear, self.start = 6, nn.Linear(input_size, 6), nn.Parameter(torch.randn(2, 3))

    def initial_state(self, batch_size):
        return self.start.expand(batch_size, 2, 3), torch.zeros(batch_size)

    def step(self, x, state):
        memory = (0.9 * state[0] + self.linear(x).view(len(x), 2, 3)).tanh()
        return memory.flatten(1) + state[1][:, None] / 50, (memory, state[1] + 1)


def snntorch_stack(input_size):
    return nn.Sequential(nn.Linear(input_size, 16), snn.Leaky(0.9, threshold=0.3, init_hidden=True))


class OwnSnnTorchNet(nn.Module):
    """Its `forward` keeps it off the fused path, and its membranes are on the module."""

    def __init__(self, input_size):
        super().__init__()
        self.linear, self.neurons = nn.Linear(input_size, 16), snn.Synaptic(0.5, 0.9, init_hidden=True)

    def forward(self, x):
        return self.neurons(self.linear(2 * x))


def ppo(env, policy="RecurrentPolicy", algorithm=StatefulPPO, use_sde=False, **options):
    if policy != "SpikingPolicy":
        options = {"core": "gru", "core_kwargs": {"hidden_size": 8}, "net_arch": [], "ortho_init": False} | options
    return algorithm(policy, env, policy_kwargs=options, use_sde=use_sde, **SMALL)


def recording(obs, starts, state_size, masks=None):
    parts = obs.values() if isinstance(obs, dict) else [obs]
    inputs = {f"obs{index}": part for index, part in enumerate(parts)} | ({} if masks is None else {"masks": masks})
    return inputs | {"starts": starts, "state_size": state_size}


def state_size(policy):
    return sum(part.numel() for part in policy.actor_core.initial_state(1))


def assert_file_acts_as(expected, model, inputs, folder, suffix="onnx", **options):
    """Both formats come from one trace, so each case tries one of them."""
    export, load = (export_onnx, run_alone.onnx_step) if suffix == "onnx" else (export_torch, run_alone.torch_step)
    export(model, folder / "actor", **options)
    actual = run_alone.play(load(folder / f"actor.{suffix}"), inputs)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def assert_exports(model, folder, masks=None, n_envs=3, **options):
    obs, starts = random_episode(getattr(model.policy, "actor_space", model.observation_space), n_envs)
    expected = predicted(model, obs, starts, masks)
    assert len(np.unique(expected)) > 1
    assert_file_acts_as(expected, model, recording(obs, starts, state_size(model.policy), masks), folder, **options)
    return expected


def onnx_inputs(folder):
    return {each.name: each for each in onnxruntime.InferenceSession(folder / "actor.onnx").get_inputs()}


def test_every_core_acts_as_predict_in_a_process_without_this_package(tmp_path, caplog):
    depths = {"lstm": 2, "gru": 1, "mingru": 1, "lru": 1, "matrix": 1, "mlp": 1, "attention": 1}
    cases = {core: {"core": core, "core_kwargs": {"hidden_size": 8, "n_layers": n}} for core, n in depths.items()}
    cases["attention"]["core_kwargs"]["clock"] = True
    cases["own"] = {"core": OwnCore, "core_kwargs": {}}
    cases["spiking"] = {"policy": "SpikingPolicy", "ticks": 2, "core_kwargs": {"hidden_size": 16, "alpha": 0.5}}
    cases["snntorch_fused"] = {"core": SnnTorchCore, "core_kwargs": {"net": snntorch_stack}}
    cases["snntorch_own"] = {"core": SnnTorchCore, "core_kwargs": {"net": OwnSnnTorchNet}}
    # An ONNX file is converted from the torch program, so it proves the trace too. Other tests convert a GRU.
    formats = {"gru": ["pt2"], "mlp": ["pt2"], "snntorch_fused": ["pt2"], "lstm": ["onnx", "pt2"]}
    expected = {}
    for name, options in cases.items():
        model = ppo(Noise(action_space=WIDE), **options)
        obs, starts = random_episode(model.observation_space)
        expected[name] = predicted(model, obs, starts)
        without_reset = predicted(model, obs, np.zeros_like(starts))
        assert name == "mlp" or np.abs(without_reset - expected[name]).max() > 1e-3
        np.savez(tmp_path / name, **recording(obs, starts, state_size(model.policy)))
        for suffix in formats.get(name, ["onnx"]):
            (export_onnx if suffix == "onnx" else export_torch)(model, tmp_path / name)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []

    subprocess.run([sys.executable, "-I", run_alone.__file__, tmp_path], check=True)
    for name, actions in expected.items():
        for suffix in formats.get(name, ["onnx"]):
            np.testing.assert_allclose(np.load(tmp_path / f"{name}.{suffix}.npy"), actions, atol=1e-5, err_msg=name)


def test_a_dict_gives_one_input_per_key_that_the_actor_reads(tmp_path):
    observations = spaces.Dict(
        cell=spaces.Discrete(4, start=-2),
        dials=spaces.MultiDiscrete([2, 3], start=[1, 0]),
        image=spaces.Box(0, 255, (1, 36, 36), np.uint8),
        lights=spaces.MultiBinary(2),
        secret=spaces.Box(-1, 1, (2,)),
        state=spaces.Box(-1, 1, (), np.float64),
    )
    env = Noise(observations, spaces.Box(-0.01, 0.2, (2, 3)))
    model = ppo(env, critic_only_keys=["secret"], features_extractor_kwargs={"cnn_output_dim": 4})
    actions = assert_exports(model, tmp_path, n_envs=1)
    assert actions.min() == np.float32(-0.01) and actions.max() == np.float32(0.2)
    inputs = onnx_inputs(tmp_path)
    assert list(inputs) == ["cell", "dials", "image", "lights", "obs_state", "episode_start", "state"]
    assert (inputs["state"].shape, inputs["state"].type) == (["batch", 8], "tensor(float)")
    assert (inputs["episode_start"].shape, inputs["episode_start"].type) == (["batch"], "tensor(bool)")


@pytest.mark.parametrize(
    ("space", "sizes"),
    [(spaces.MultiDiscrete([2, 4], start=[5, -1]), [2, 4]), (spaces.MultiBinary(2), [2, 2])],
    ids=["multi_discrete", "multi_binary"],
)
def test_a_model_trained_with_masks_takes_them_last(space, sizes, tmp_path):
    env = Noise(action_space=space)
    env.action_masks = lambda: np.ones(sum(sizes), bool)
    model = ppo(env).learn(8)
    scores = [np.random.rand(50, 3, size) for size in sizes]
    masks = np.concatenate([axis > axis.min(-1, keepdims=True) for axis in scores], -1)
    assert_exports(model, tmp_path, masks)
    assert list(onnx_inputs(tmp_path)) == ["obs", "episode_start", "state", "action_mask"]


def test_a_mask_in_the_observation_is_applied_under_stock_recurrent_ppo(tmp_path):
    model = ppo(Recall("observation"), RecurrentPolicy, RecurrentPPO)
    obs, starts = random_episode(model.observation_space)
    legal = np.random.randint(6, size=starts.shape)
    obs["action_mask"] = np.eye(6, dtype=np.float32)[legal]
    assert_file_acts_as(legal, model, recording(obs, starts, 8), tmp_path)
    assert list(onnx_inputs(tmp_path)) == [*obs, "episode_start", "state"]


def test_a_mask_that_only_the_critic_reads_is_still_an_input(tmp_path):
    model = ppo(Recall("observation"), critic_only_keys=["action_mask"])
    legal = np.random.randint(6, size=(50, 3))
    assert (assert_exports(model, tmp_path, np.eye(6, dtype=bool)[legal], suffix="pt2") == legal).all()


def test_squashed_gsde_actions_are_rescaled_and_raw_observations_normalised(tmp_path):
    raw = spaces.Dict(far=spaces.Box(1000, 1002, (2,), np.float64), near=spaces.Box(-1, 1, (2,)))
    env = DummyVecEnv([lambda: Noise(raw, spaces.Box(10, 20, (2,)))])
    env = VecNormalize(env, clip_obs=1.0, norm_obs_keys=["far"])
    model = ppo(env, use_sde=True, squash_output=True).learn(64)
    obs, starts = random_episode(raw)
    expected = predicted(model, env.normalize_obs(obs), starts)
    assert expected.min() > 10 and expected.max() < 20
    assert_file_acts_as(expected, model, recording(obs, starts, 8), tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "policy", "space", "options"),
    [
        (PPO, PopSANPolicy, spaces.Box(-0.3, 0.3, (2,)), {"encoder": "rate"}),
        (TD3, PopSANTD3Policy, spaces.Box(10, 20, (2,)), {}),
        (SAC, PopSANSACPolicy, spaces.Box(10, 20, (2,)), {"encoder": "direct"}),
        (DQN, SpikingDQNPolicy, spaces.Discrete(5), {}),
    ],
    ids=["PPO", "TD3", "SAC", "DQN"],
)
def test_policies_for_stock_algorithms_export_with_an_empty_state(algorithm, policy, space, options, tmp_path):
    buffer = {} if algorithm is PPO else {"buffer_size": 8}
    model = algorithm(policy, Noise(action_space=space), policy_kwargs=TINY_POPSAN | options, seed=0, **buffer)
    if algorithm is TD3:  # Learning sets the attribute that marks an on-policy model as normalised.
        model.learn(3)
    assert_exports(model, tmp_path, suffix="onnx" if algorithm is TD3 else "pt2")


def test_the_file_holds_no_critic_and_the_model_is_left_as_it_was():
    model = ppo(Noise(), net_arch={"vf": [512, 512]})
    model.policy.set_training_mode(True)
    before, file = torch.get_rng_state(), io.BytesIO()
    export_torch(model, file)
    assert 0 < len(file.getvalue()) < 512 * 512 * 4 / 4
    assert model.policy.training and all(each.requires_grad for each in model.policy.parameters())
    assert torch.equal(torch.get_rng_state(), before)


class KeepsItsMembrane(OwnCore):
    def step(self, x, state):
        self.hidden = getattr(self, "hidden", 0) + 1
        output, state = super().step(x, state)
        return output + self.hidden, state


class BranchesOnValues(OwnCore):
    def step(self, x, state):
        return super().step(x if x.sum() > 0 else -x, state)


@pytest.mark.parametrize(
    ("core", "error", "message"),
    [(KeepsItsMembrane, RuntimeError, "differs from predict"), (BranchesOnValues, ValueError, "BranchesOnValues")],
)
def test_a_core_that_would_export_wrongly_is_refused_and_the_old_file_kept(core, error, message, tmp_path):
    (tmp_path / "actor.pt2").write_text("old")
    with pytest.raises(error, match=message):
        export_torch(ppo(Noise(action_space=WIDE), core=core, core_kwargs={}), tmp_path / "actor")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_check_notices_a_lost_reset(tmp_path, monkeypatch):
    act = Actor.act
    monkeypatch.setattr(Actor, "act", lambda self, obs, state, starts, masks: act(self, obs, state, starts & False))
    with pytest.raises(RuntimeError, match="differs from predict"):
        export_torch(ppo(Noise()), tmp_path / "actor")


def test_what_cannot_be_exported_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"StatefulPPO\.load"):
        export_torch(RecurrentPPO("MlpLstmPolicy", Noise()), tmp_path / "actor")
    with pytest.raises(ValueError, match="only for"):
        export_torch(ppo(Noise()), tmp_path / "actor", agent="agent_0")
    with pytest.raises(ValueError, match="must be a VecNormalize"):
        export_torch(ppo(Noise()), tmp_path / "actor", vec_normalize="statistics.pkl")
    normalized = VecNormalize(DummyVecEnv([Noise]))
    with pytest.raises(ValueError, match="VecFrameStack"):
        export_torch(ppo(VecFrameStack(normalized, 2)), tmp_path / "actor", vec_normalize=normalized)


def test_a_key_may_have_the_name_of_an_operation(tmp_path):
    keys = ["linear", "view", "val_0"]
    assert_exports(ppo(Noise(spaces.Dict(dict.fromkeys(keys, WIDE)), WIDE)), tmp_path)
    assert set(keys) < onnx_inputs(tmp_path).keys()
