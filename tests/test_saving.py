import io
import os
import warnings
import zipfile

import pytest
import torch
from stable_baselines3 import A2C, TD3

from sb3_stateful import MATD3, StatefulPPO
from sb3_stateful._files import FORMAT_VERSION, atomic_write
from tests.envs import Noise
from tests.episodes import predicted, random_episode
from tests.killed_saves import N_KILLS, kill_saves, matd3, ppo
from tests.processes import new_process


def loaded_replay(path):
    model = matd3()
    model.load_replay_buffer(path)
    return model.replay_buffer


STEPS_IN = {
    "ppo": lambda path: StatefulPPO.load(path).num_timesteps,
    "matd3": lambda path: MATD3.load(path).num_timesteps,
    "replay": lambda path: loaded_replay(path).size(),
}


def saved(kind, path):
    model = (ppo if kind == "ppo" else matd3)().learn(8)
    (model.save_replay_buffer if kind == "replay" else model.save)(path)
    return model


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_kill_or_a_full_disk_leaves_a_file_that_loads(tmp_path):
    with new_process(CUDA_VISIBLE_DEVICES="") as call:  # CUDA cannot fork
        call(kill_saves, tmp_path)
    for kind, steps_in in STEPS_IN.items():
        steps = [steps_in(tmp_path / f"{kind}-{kill}.file") for kill in range(N_KILLS)]
        assert steps == sorted(steps) and set(steps) == {8, 16}  # the old file, until the new one is whole
        assert len(list(tmp_path.glob(f".{kind}-*.tmp"))) >= N_KILLS - 3  # so the kills did land mid-save
        assert (tmp_path / f"{kind}-full.file").read_bytes() == (tmp_path / f"{kind}-old.file").read_bytes()
        assert not list(tmp_path.glob(f".{kind}-full*"))


@pytest.mark.parametrize("kind", STEPS_IN)
def test_a_truncated_damaged_or_foreign_file_gets_a_clear_error(kind, tmp_path):
    path = tmp_path / "saved.file"
    saved(kind, path)
    whole = path.read_bytes()
    middle, foreign_zip, weights = len(whole) // 2, io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(foreign_zip, "w") as archive:
        archive.writestr("data", "not JSON")
        archive.writestr("policy.pth", "not weights")
    torch.save({"weight": torch.zeros(1)}, weights)
    damaged = whole[:middle] + bytes(byte ^ 255 for byte in whole[middle : middle + 300]) + whole[middle + 300 :]
    for content in (b"", whole[:middle], whole[:-1], damaged, b"text", foreign_zip.getvalue(), weights.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"saved\.file is not a whole .* truncated, damaged or another kind"):
            STEPS_IN[kind](path)


def test_a_model_of_another_algorithm_gets_a_clear_error(tmp_path):
    models = {"ppo": ppo(), "matd3": matd3(), "a2c": A2C("MlpPolicy", Noise())}
    models["td3"] = TD3("MlpPolicy", "Pendulum-v1", buffer_size=1)
    for name, model in models.items():
        model.save(tmp_path / name)
    for algorithm, name in (
        (StatefulPPO, "matd3"),
        (StatefulPPO, "td3"),
        (StatefulPPO, "a2c"),
        (MATD3, "ppo"),
        (MATD3, "td3"),
    ):
        with pytest.raises(ValueError, match=f"another algorithm, which {algorithm.__name__} cannot open"):
            algorithm.load(tmp_path / name)
        with pytest.raises(ValueError, match=f"another algorithm, which {algorithm.__name__} cannot open"):
            models["ppo" if algorithm is StatefulPPO else "matd3"].set_parameters(tmp_path / name)


@pytest.mark.parametrize("make", [ppo, matd3])
def test_a_newer_format_asks_for_an_upgrade(make, tmp_path):
    model = make()
    model.policy.format_version.fill_(FORMAT_VERSION + 1)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="upgrade sb3-stateful"):
        type(model).load(tmp_path / "model")


@pytest.mark.parametrize("make", [ppo, matd3])
def test_a_file_from_a_gpu_loads_and_trains_without_one(make, tmp_path, monkeypatch):
    model = make().learn(8)
    if make is ppo:
        model.policy.optimizer.param_groups[0].update(capturable=True, fused=False)
    with monkeypatch.context() as patch:  # every tensor that is written, pickled ones too, says that it is on a GPU
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        model.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert b"cuda:7" in archive.read("policy.pth")
    with warnings.catch_warnings(action="error"):
        loaded = type(model).load(tmp_path / "model", Noise(), device="cpu")
    episode = random_episode(model.observation_space)
    assert (predicted(loaded, *episode) == predicted(model, *episode)).all()
    assert loaded.learn(8, reset_num_timesteps=False).num_timesteps == 16


def test_an_open_file_is_written_and_read_in_place():
    file = io.BytesIO()
    saved("ppo", file)
    file.seek(0)
    assert StatefulPPO.load(file).num_timesteps == 8 and not file.closed


def test_a_save_follows_a_link_and_keeps_the_permissions(tmp_path):
    real, link = tmp_path / "real.zip", tmp_path / "latest.zip"
    real.touch(0o600)
    link.symlink_to(real)
    with atomic_write(link, "zip") as file:
        file.write(b"new")
    assert link.is_symlink() and real.read_bytes() == b"new" and real.stat().st_mode & 0o777 == 0o600


def test_a_save_makes_its_folder_and_takes_the_longest_name(tmp_path):
    with atomic_write(tmp_path / "new" / ("x" * 251), "zip") as file:
        file.write(b"new")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["x" * 251 + ".zip"]


def test_a_folder_is_not_replaced(tmp_path):
    (tmp_path / "run.1").mkdir()
    with pytest.raises(ValueError, match="folder"):
        ppo().save(tmp_path / "run.1")
