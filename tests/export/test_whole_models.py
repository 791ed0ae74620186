"""Whatever a model needs to act as it was trained goes into its exports and its `agent_actor`, once."""

import io

import nir
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from examples.to_a_chip import Simulator
from sb3_stateful import MADDPG, MAPPO, MATD3, PopSANPolicy, PopSANTD3Policy, RecurrentPolicy, StatefulDQN, StatefulPPO
from sb3_stateful.cores import check_core
from sb3_stateful.diagnostics import spike_report
from sb3_stateful.export import export_nir, export_onnx, export_torch
from tests.algorithms import ALGORITHMS, each_algorithm, noise_for, tiny
from tests.envs import Noise
from tests.episodes import predicted, random_episode
from tests.export.run_alone import onnx_step, play, torch_step
from tests.maddpg.games import Game, vectorised

OFF_CENTRE = spaces.Box(np.float32([-1, 40, 0]), np.float32([3, 50, 0.1]))
HUGE = spaces.Box(1e9, 1e9 + 1, (2,), np.float64)
NEURONS = {"hidden_size": 16, "reset_mechanism": "zero", "reset_delay": False}
FOR_NIR = {"encoder": "direct", "encoder_kwargs": {}, "decoder": "membrane", "core_kwargs": NEURONS}
each_team = pytest.mark.parametrize("algorithm", [MAPPO, MADDPG, MATD3])


def reloaded(model):
    model.save(file := io.BytesIO())
    return type(model).load(io.BytesIO(file.getvalue()), device="cpu")


def exported(model, obs, starts, as_onnx=False, **options):
    """The actions of the file, for a model with a GRU of 8."""
    (export_onnx if as_onnx else export_torch)(model, file := io.BytesIO(), **options)
    step = onnx_step(file.getvalue()) if as_onnx else torch_step(io.BytesIO(file.getvalue()))
    parts = {f"obs{index}": part for index, part in enumerate(obs if isinstance(obs, list) else [obs])}
    return play(step, parts | {"starts": starts, "state_size": 8})


def simulated(model, obs, **options):
    export_nir(model, file := io.BytesIO(), whole=True, **options)
    simulator = Simulator(nir.read(file))
    return np.array([simulator.act(x) for x in obs[:, 0]])


def outputs(core, obs):
    return core.unroll(torch.tensor(obs), core.initial_state(1), torch.zeros(len(obs), 1)).output[:, 0].detach().numpy()


def assert_same_and_varied(actual, expected):
    assert np.ptp(expected, axis=0).max() > 1e-3
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@each_algorithm
def test_a_loaded_models_export_takes_raw_observations(algorithm):
    env = VecNormalize(make_vec_env(noise_for(algorithm, OFF_CENTRE, prefers_box=True), 2), clip_obs=1.5)
    model = reloaded(tiny(algorithm, env, policy_kwargs={"normalize_observations": True}).learn(16))
    obs, starts = random_episode(OFF_CENTRE)
    expected = predicted(model, env.normalize_obs(obs), starts)
    assert np.abs(predicted(model, obs, starts) - expected).max() > 1e-3
    assert_same_and_varied(exported(model, obs, starts, as_onnx=algorithm is StatefulDQN), expected)


@pytest.mark.slow
def test_given_statistics_replace_the_models_and_false_leaves_them_out():
    own, other = (VecNormalize(make_vec_env(noise_for(StatefulPPO, OFF_CENTRE, prefers_box=True))) for _ in range(2))
    other.obs_rms.mean[:] = 0, 44, 1
    model = tiny(StatefulPPO, own).learn(16)
    obs, starts = random_episode(OFF_CENTRE)
    for given, seen in ((other, other.normalize_obs(obs)), (False, obs)):
        assert_same_and_varied(exported(model.policy, obs, starts, vec_normalize=given), predicted(model, seen, starts))


@each_algorithm
def test_a_loaded_models_nir_graph_and_agent_actor_take_raw_observations(algorithm):
    env = VecNormalize(make_vec_env(noise_for(algorithm, OFF_CENTRE), 2), clip_obs=np.inf)
    model = reloaded(tiny(algorithm, env, "spiking", FOR_NIR | {"normalize_observations": True}).learn(16))
    obs, _ = random_episode(OFF_CENTRE, 1)
    expected = model.policy.evaluate_sequence(env.normalize_obs(obs)).features[:, 0].detach().numpy()
    without_the_spread = expected[:, : model.policy.actions.width]
    assert_same_and_varied(simulated(model, obs), without_the_spread)
    assert_same_and_varied(outputs(model.agent_actor("agent"), obs), expected)


@each_team
def test_an_agent_gets_its_own_part_of_a_teams_statistics(algorithm):
    env = VecNormalize(vectorised(Game, 2), clip_obs=np.inf)
    model = reloaded(tiny(algorithm, env, "spiking", FOR_NIR | {"normalize_observations": True}).learn(16))
    obs, _ = random_episode(Game().observation_space("b"), 1)
    expected = []
    state = None
    for x in obs[:, 0]:
        actions, state = model.predict_agents({"b": x}, None, state, deterministic=True)
        expected.append(actions["b"])
    for values in (simulated(model, obs, agent="b"), outputs(model.agent_actor("b"), obs)):
        assert_same_and_varied(np.clip(values, -1, 1) if algorithm is MAPPO else np.tanh(values), expected)


def test_statistics_that_are_unknown_or_do_not_fit_are_an_error(tmp_path):
    def normalized(**options):
        return VecNormalize(make_vec_env(Noise, env_kwargs=options))

    options = {"policy_kwargs": {"net_arch": [4]}, "device": "cpu"}
    on_policy = PPO(PopSANPolicy, normalized(), n_steps=8, batch_size=8, n_epochs=1, **options).learn(8)
    off_policy = TD3(PopSANTD3Policy, normalized(action_space=spaces.Box(-1, 1, (1,))), buffer_size=8, **options)
    cases = {
        "its file lacks the statistics": reloaded(on_policy),
        "TD3 does not know whether": reloaded(off_policy),
        "PopSANPolicy does not know whether": on_policy.policy,
        "VecFrameStack came after it": tiny(StatefulPPO, VecFrameStack(normalized(), 2)),
    }
    for message, model in cases.items():
        for export in (export_onnx, export_torch, lambda *given: export_nir(*given, whole=True)):
            with pytest.raises(ValueError, match=message):
                export(model, tmp_path / "actor")
    assert not list(tmp_path.iterdir())


@each_team
def test_a_fixed_agent_has_no_actor(algorithm):
    model = reloaded(tiny(algorithm, vectorised(Game, 1), fixed_agents={"b": "random"}))
    for export in (export_onnx, export_torch, export_nir):
        with pytest.raises(ValueError, match="'b' is in fixed_agents"):
            export(model, io.BytesIO(), agent="b")
    with pytest.raises(ValueError, match="'b' is in fixed_agents"):
        model.agent_actor("b")
    check_core(model.agent_actor("a"))


class Mirrored(RecurrentPolicy):
    def unroll(self, obs, state, starts, masks):
        return super().unroll(-obs, state, starts, masks)


@pytest.mark.parametrize("algorithm", [StatefulPPO, MATD3])
def test_a_subclasss_unroll_is_obeyed_or_else_refused(algorithm):
    plain = tiny(algorithm, noise_for(algorithm, prefers_box=True))
    model = algorithm(Mirrored, plain.get_env(), policy_kwargs=plain.policy_kwargs, **ALGORITHMS[algorithm])
    model.set_parameters(plain.get_parameters())
    obs, starts = random_episode(model.observation_space)
    assert_same_and_varied(exported(model, obs, starts), predicted(plain, -obs, starts))
    for use in (lambda: model.agent_actor("agent"), lambda: spike_report(model, model.get_env())):
        with pytest.raises(ValueError, match="Mirrored overrides unroll"):
            use()


NESTED = spaces.Dict(observation=spaces.Tuple([spaces.Discrete(3), OFF_CENTRE]))


@pytest.mark.parametrize("algorithm", [StatefulPPO, MATD3])
def test_a_nested_observation_gives_one_input_per_leaf(algorithm):
    model = tiny(algorithm, noise_for(algorithm, NESTED, prefers_box=True)())
    obs, starts = random_episode(model.observation_space)
    assert list(obs) == ["observation/0", "observation/1"]
    actual = exported(model, list(obs.values()), starts, as_onnx=algorithm is StatefulPPO)
    assert_same_and_varied(actual, predicted(model, obs, starts))


class NestedGame(Game):
    def observation_space(self, agent):
        return spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 255, (1, 2, 2), np.uint8), OFF_CENTRE])

    def _show(self, acted):
        observations, infos = super()._show(acted)
        return {agent: self.observation_space(agent).sample() for agent in observations}, infos


@pytest.mark.slow
def test_an_agents_tuple_gives_one_input_per_leaf():
    model = tiny(MADDPG, NestedGame(), policy_kwargs={"normalize_observations": True}).learn(16)
    parts = [random_episode(part, 1, 10)[0] for part in NestedGame().observation_space("b")]
    moves = [model.predict_agents({"b": [part[t, 0] for part in parts]}, deterministic=True)[0]["b"] for t in (0, 1, 2)]
    assert_same_and_varied(exported(model, parts, np.ones((3, 1), bool), agent="b")[:, 0], moves)


class HugeGame(Game):
    def observation_space(self, agent):
        return HUGE

    def _show(self, acted):
        observations, infos = super()._show(acted)
        return {agent: 1e9 + self.rng.random(2) for agent in observations}, infos


@pytest.mark.parametrize("algorithm", [StatefulPPO, MATD3])
def test_float64_observations_keep_their_last_bits(algorithm):
    env = noise_for(algorithm, HUGE, prefers_box=True)
    obs, starts = random_episode(HUGE, 1)
    model = tiny(algorithm, env, policy_kwargs={"normalize_observations": True}).learn(16)
    assert_same_and_varied(exported(model, obs, starts, algorithm is StatefulPPO), predicted(model, obs, starts))
    model = tiny(algorithm, env, "spiking", FOR_NIR | {"normalize_observations": True}).learn(16)
    assert_same_and_varied(simulated(model, obs), model.policy.evaluate_sequence(obs).features[:, 0].detach().numpy())


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [MADDPG, MAPPO])
def test_an_agents_float64_observations_keep_their_last_bits(algorithm):
    model = tiny(algorithm, HugeGame(), policy_kwargs={"normalize_observations": True}).learn(16)
    obs, _ = random_episode(HUGE, 1, 4)
    moves = [model.predict_agents({"a": x, "b": x}, deterministic=True)[0]["b"] for x in obs[:, 0]]
    assert_same_and_varied(exported(model, obs, np.ones((4, 1), bool), agent="b")[:, 0], moves)
