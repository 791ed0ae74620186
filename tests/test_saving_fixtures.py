"""Files that a release saved must keep opening. A failure here calls for a conversion on load, not for new fixtures."""

import base64
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.save_util import load_from_zip_file
from torch.utils._pytree import tree_leaves

from sb3_stateful import MADDPG, MATD3, RecurrentPolicy, StatefulPPO
from sb3_stateful.networks.popsan import SACActor
from sb3_stateful.policies.team import TeamPolicy
from tests.devices import DEVICES
from tests.episodes import predicted
from tests.fixtures.models import CASES, FOLDER, REPLAY
from tests.test_architecture import PERMANENT_MODULES


def assert_gives_recorded_actions(model, name):
    recorded = dict(np.load(FOLDER / f"{name}.npz"))
    keys = {key.removeprefix("obs/"): part for key, part in recorded.items() if key.startswith("obs/")}
    actions = predicted(model, keys or recorded["obs"], recorded["starts"])
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-5)
    assert len(np.unique(actions, axis=0)) > 1 or name == "2-mappo"  # That one is kept for its turns and snapshots.


@pytest.mark.filterwarnings("ignore:This model was trained with action masks", "error:Could not deserialize")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_released_model_gives_its_recorded_actions_and_trains_on(name, device):
    model = CASES[name].algorithm.load(FOLDER / name, CASES[name].make_env(), device=device)
    assert_gives_recorded_actions(model, name)
    updates = model._n_updates
    assert model.learn(16, reset_num_timesteps=False)._n_updates > updates
    assert all(each.isfinite().all() for each in model.policy.parameters())


def test_a_released_replay_buffer_keeps_its_transitions_and_is_learned_from(tmp_path):
    model = MATD3.load(FOLDER / "matd3")
    model.load_replay_buffer(REPLAY, truncate_last_traj=False)
    assert model.replay_buffer.size() == model.num_timesteps == 32
    model.save_replay_buffer(tmp_path / "again")
    with np.load(REPLAY) as released, np.load(tmp_path / "again.pkl") as again:
        assert all((again[name] == released[name]).all() for name in ("features", "actions", "rewards", "masks"))

    model.set_logger(Logger(None, []))
    model.train(2, batch_size=16)
    assert 0 < model.logger.name_to_value["train/critic_loss"] < np.inf


def test_settings_that_format_1_had_derived_follow_again_and_given_ones_stay():
    def settings(name, **changes):
        model = StatefulPPO.load(FOLDER / name, **changes)
        return model.bptt_steps, model.refresh_states

    assert settings("lstm", n_steps=64, batch_size=64) == (64, False)
    assert settings("lstm", custom_objects={"n_steps": 64, "batch_size": 64}) == (64, False)
    assert settings("lstm", bptt_steps=4) == (4, True)
    assert settings("gsde-keyed", n_steps=64, batch_size=64) == (4, True)
    assert settings("info-masked", n_steps=64, batch_size=64) == (64, True)


@pytest.mark.parametrize("name", ["info-masked", "matd3-shared"])
def test_a_released_model_keeps_its_episodes_in_progress_through_a_new_file(name):
    def saved_state(file):
        data = load_from_zip_file(file, custom_objects={"env": None, "rollout_buffer": None})[0]
        return tree_leaves(data.get("_saved_state", data.get("_last_state"))), data["_last_obs"], data["_last_masks"]

    CASES[name].algorithm.load(FOLDER / name).save(again := io.BytesIO())
    np.testing.assert_equal(saved_state(again), expected := saved_state(FOLDER / name))
    assert expected[0][0].any()


@pytest.mark.slow
def test_an_env_and_a_replay_inside_a_released_file_go_on():
    model = MATD3.load(FOLDER / "matd3-shared")
    assert model.learn(4, reset_num_timesteps=False).replay_buffer.size() == 36


@pytest.mark.parametrize("name", ["maddpg", "maddpg-keyed"])
def test_a_released_team_keeps_its_statistics(name):
    released = load_from_zip_file(FOLDER / name)[0]["_saved_normalizer"]
    np.testing.assert_equal(tuple(MADDPG.load(FOLDER / name).normalizer), released)


@pytest.mark.parametrize(
    ("policy_class", "file"),
    [
        (RecurrentPolicy, "shared-unmasked-policy"),
        (TeamPolicy, "matd3-shared-policy"),
        (SACActor, "popsan-keyed-actor"),
    ],
)
def test_a_released_policy_that_was_saved_alone_gives_its_recorded_actions(policy_class, file):
    assert_gives_recorded_actions(policy_class.load(FOLDER / f"{file}.pth", "cpu"), file.rpartition("-")[0])


def modules_named_in(file):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    with zipfile.ZipFile(file) as archive:
        for value in json.loads(archive.read("data")).values():
            if isinstance(value, dict) and ":serialized:" in value:
                Recorder(io.BytesIO(base64.b64decode(value[":serialized:"]))).load()
    return modules


@pytest.mark.parametrize("name", CASES)
def test_a_file_names_only_permanent_modules_and_holds_no_code(name):
    """Code is pickled through cloudpickle's helpers, and opens only in the Python version that wrote it."""
    CASES[name].trained().save(fresh := io.BytesIO())
    modules = modules_named_in(fresh)
    assert any(module.startswith("gymnasium.spaces") for module in modules)
    ours = {module for module in modules if module.startswith(("sb3_stateful", "cloudpickle"))}
    assert ours <= {f"sb3_stateful.{module}" for module in PERMANENT_MODULES}
