"""The real RL Zoo, run by the commands in the manual."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml

pytest.importorskip("rl_zoo3")

from benchmarks.hyperparams import FOLDER, zoo_files
from sb3_stateful import RecurrentPolicy, SpikingPolicy, StatefulPPO
from sb3_stateful.cores import GRUCore

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[1] / "docs" / "rl-zoo.md"
BRIEFLY = "-n 128 -params n_envs:2 n_steps:32 batch_size:32 n_epochs:1 --eval-freq 64 --eval-episodes 1 --seed 0"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `python -m ...` in this process, since starting one takes longer than these trainings do."""
    (tmp_path / FOLDER.name).symlink_to(FOLDER)
    monkeypatch.chdir(tmp_path)

    def run(command):
        _, _, module, *arguments = shlex.split(command)
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        monkeypatch.delitem(sys.modules, module, raising=False)
        runpy.run_module(module, run_name="__main__")

    return run


def documented(algo):
    lines = MANUAL.read_text().replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("python -m") and f"--algo {algo} " in line]


@pytest.mark.parametrize("algo", ["stateful_ppo", "ppo_lstm"])
@pytest.mark.parametrize("policy", [RecurrentPolicy, SpikingPolicy])
def test_the_zoo_trains_evaluates_and_replays(algo, policy, run, capsys):
    train, enjoy = documented(algo)
    lstm = Path("hyperparams/cartpole-novel/lstm.yml").read_text()
    Path("settings.yml").write_text(lstm.replace("RecurrentPolicy", policy.__name__))
    run(re.sub(r"hyperparams/\S+", f"settings.yml {BRIEFLY}", train))
    folder = Path("logs", algo, "CartPoleNoVel-v1_1")
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [64, 128]
    model = StatefulPPO.load(folder / "CartPoleNoVel-v1.zip")
    assert type(model.policy) is policy and model.num_timesteps == 128

    capsys.readouterr()
    run(f"{enjoy} -n 501")
    assert re.search(r"Mean reward: \d", capsys.readouterr().out)


def test_the_launcher_trains_on_from_the_zoos_own_lstm_agent(run):
    run(f"python -m rl_zoo3.train --algo ppo_lstm --env CartPoleNoVel-v1 {BRIEFLY}")
    run(f"{documented('stateful_ppo')[0]} {BRIEFLY} -i logs/ppo_lstm/CartPoleNoVel-v1_1/CartPoleNoVel-v1.zip")
    assert StatefulPPO.load("logs/stateful_ppo/CartPoleNoVel-v1_1/CartPoleNoVel-v1.zip")._n_updates == 4


def test_the_trials_of_an_optimisation_keep_the_files_core(run, monkeypatch):
    cores = []
    monkeypatch.setattr("optuna.Study.trials_dataframe", mock.Mock())  # Its report would need pandas.
    monkeypatch.setattr(StatefulPPO, "learn", lambda model, *_, **__: cores.append(type(model.policy.actor_core)))
    settings = {"policy": "RecurrentPolicy", "n_timesteps": 64, "policy_kwargs": {"core": "gru"}}
    Path("gru.yml").write_text(yaml.safe_dump({"CartPole-v1": settings}))
    search = "-conf gru.yml --optimize --n-trials 2 --sampler random --no-optim-plots --seed 0"
    run(f"python -m sb3_stateful.zoo train --algo stateful_ppo --env CartPole-v1 {search}")
    assert cores == [GRUCore] * 2


@pytest.mark.parametrize("command", ["", "fly"])
def test_an_unknown_command_prints_the_usage(command, run):
    with pytest.raises(SystemExit, match=r"train\|enjoy"):
        run(f"python -m sb3_stateful.zoo {command}")


def test_the_shipped_files_hold_the_benchmarks_settings():
    shipped = {path: path.read_text() for path in FOLDER.glob("*/*.yml")}
    assert shipped == zoo_files(), "Run: python -m benchmarks.hyperparams"
