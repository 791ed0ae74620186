"""Exporting one agent of MADDPG."""

import nir
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import MADDPG, MATD3
from sb3_stateful.export import export_nir, export_onnx, export_torch
from tests.envs import Noise
from tests.episodes import predicted, random_episode
from tests.export.run_alone import onnx_step, play, torch_step
from tests.maddpg.games import Game, Mixed, vectorised

pytestmark = pytest.mark.slow

SMALL = {"buffer_size": 200, "learning_starts": 16, "batch_size": 16, "seed": 0}
GRU = {"core": "gru", "core_kwargs": {"hidden_size": 8}}


def predicted_for(model, agent, obs, starts, masks):
    """What `predict_agents` does in each world, in which the other agents act too."""
    actions, state = [], None
    for world in range(starts.shape[1]):
        actions.append([])
        for t, start in enumerate(starts[:, world]):
            everyone, infos = Mixed().reset(seed=t)
            infos[agent] = {} if masks is None else {"action_mask": masks[t, world]}
            state = None if start else state
            chosen, state = model.predict_agents(everyone | {agent: obs[t, world]}, infos, state, deterministic=True)
            actions[-1].append(chosen[agent])
    return np.array(actions).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("agent", "sizes", "export", "load"),
    [
        ("mover_1", None, export_torch, torch_step),
        ("chooser", [4], export_torch, torch_step),
        ("dialler", [2, 3], export_onnx, onnx_step),
    ],
)
def test_an_agent_of_a_loaded_team_acts_alone_on_raw_observations(agent, sizes, export, load, tmp_path):
    env = VecNormalize(vectorised(Mixed, 2), clip_obs=1.5)
    MATD3("RecurrentPolicy", env, policy_kwargs=GRU, **SMALL).learn(32).save(tmp_path / "team")
    model = MATD3.load(tmp_path / "team")
    obs, starts = random_episode(Mixed().observation_space(agent), n_envs=2)
    recording, masks = {"obs": obs, "starts": starts, "state_size": 8}, None
    if sizes:
        scores = [np.random.rand(*starts.shape, size) for size in sizes]
        recording["masks"] = masks = np.concatenate([x > x.min(-1, keepdims=True) for x in scores], -1)
    path = tmp_path / ("actor.onnx" if export is export_onnx else "actor.pt2")
    export(model, path, agent=agent)
    expected = predicted_for(model, agent, obs, starts, masks)
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(play(load(path), recording), expected, atol=1e-5)


def test_a_lone_agent_needs_no_name_and_takes_no_mask_if_it_never_had_one(tmp_path):
    observations = spaces.Dict(cell=spaces.Discrete(3, start=1), image=spaces.Box(0, 255, (2, 2, 3), np.uint8))
    model = MADDPG("MlpPolicy", Noise(observations, spaces.MultiBinary(4)), **SMALL).learn(20)
    export_torch(model, tmp_path / "actor")
    obs, starts = random_episode(model.observation_space)
    recording = {"obs0": obs["cell"], "obs1": obs["image"], "starts": starts, "state_size": 0}
    assert (play(torch_step(tmp_path / "actor.pt2"), recording) == predicted(model, obs, starts)).all()


def test_a_spiking_agents_own_layers_go_to_nir(tmp_path):
    options = {"core_kwargs": {"hidden_size": 8, "recurrent": False, "reset_mechanism": "zero"}}
    model = MADDPG("SpikingPolicy", Mixed(), policy_kwargs=options, **SMALL)
    export_nir(model, tmp_path / "actor", agent="mover_1")
    layer = model.policy.of("mover_1").actor_core.core.layers[0]
    assert (nir.read(tmp_path / "actor.nir").nodes["affine"].weight == layer.linear.weight.numpy(force=True)).all()


@pytest.mark.parametrize("agent", [None, "nobody"])
def test_a_missing_or_unknown_agent_gets_the_list(agent, tmp_path):
    with pytest.raises(ValueError, match="'mover_0', 'mover_1', 'chooser', 'dialler'"):
        export_torch(MADDPG("MlpPolicy", Mixed(), **SMALL), tmp_path / "actor", agent=agent)


def test_a_teams_statistics_are_neither_dropped_nor_taken_from_another_game(tmp_path):
    model = MADDPG("MlpPolicy", VecNormalize(vectorised(Game, 1)), **SMALL)
    with pytest.raises(ValueError, match="Export the model itself"):
        export_torch(model.policy, tmp_path / "actor", agent="a")
    with pytest.raises(ValueError, match="Give the VecNormalize that the model was trained with"):
        export_torch(model, tmp_path / "actor", agent="a", vec_normalize=VecNormalize(vectorised(Mixed, 1)))
