"""Files that a release saved must keep opening. A failure here calls for a conversion on load, not for new fixtures."""

import base64
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
from stable_baselines3.common.logger import Logger

from sb3_stateful import MATD3
from tests.devices import DEVICES
from tests.episodes import predicted
from tests.fixtures.models import CASES, FOLDER, REPLAY


@pytest.mark.filterwarnings("error:Could not deserialize")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_released_model_gives_its_recorded_actions_and_trains_on(name, device):
    model = CASES[name].algorithm.load(FOLDER / name, CASES[name].make_env(), device=device)
    recorded = dict(np.load(FOLDER / f"{name}.npz"))
    keys = {key.removeprefix("obs/"): part for key, part in recorded.items() if key.startswith("obs/")}
    actions = predicted(model, keys or recorded["obs"], recorded["starts"])
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-5)
    assert len(np.unique(actions, axis=0)) > 1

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
def test_a_file_names_only_public_modules_and_holds_no_code(name):
    """Code is pickled through cloudpickle's helpers, and opens only in the Python version that wrote it."""
    fresh = io.BytesIO()
    CASES[name].trained().save(fresh)
    for modules in map(modules_named_in, (fresh, FOLDER / f"{name}.zip")):
        assert any(module.startswith("gymnasium.spaces") for module in modules)
        ours = {module for module in modules if module.startswith(("sb3_stateful", "cloudpickle"))}
        assert ours <= {"sb3_stateful", "sb3_stateful.cores"}
