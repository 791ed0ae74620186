"""Two gloo ranks on this machine, started with the variables that torchrun sets."""

import os
import pickle
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.envs import Recall
from tests.ppo.ranks_worker import ONE_UPDATE
from tests.training import assert_close, collect, logged, small_model, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.ppo.ranks_worker", folder]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        errors = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert processes[1].returncode == 9, errors
    ranks = [pickle.loads((folder / f"results{rank}").read_bytes()) for rank in range(2)]
    return {"ranks": ranks, "folder": folder, "survivor": (processes[0].returncode, errors[0])}


def test_one_update_equals_a_single_process_on_the_joined_data(run):
    first, second = run["ranks"]
    assert not np.array_equal(first["buffer"].observations, second["buffer"].observations)
    model = small_model(Recall, 4, **ONE_UPDATE)
    torch.nn.utils.vector_to_parameters(first["start"].clone(), model.policy.parameters())
    buffer, halves = collect(model), (first["buffer"], second["buffer"])
    for name, value in vars(buffer).items():
        if isinstance(value, np.ndarray):
            value[:] = np.concatenate([getattr(half, name) for half in halves], 1)
    buffer.states = [
        a._make(tuple(map(torch.cat, zip(*pair, strict=True))) for pair in zip(a, b, strict=True))
        for a, b in zip(*(half.states for half in halves), strict=True)
    ]
    model.train()
    assert_close(first["updated"] - first["start"], weights(model) - first["start"])
    assert first["loss"] == pytest.approx(logged(model, "train/loss"), rel=1e-4)


def test_a_run_resumes_on_its_schedule_with_other_seeds_on_each_rank(run):
    steps, rates, trained, observations, draws = zip(*(rank["resumed"] for rank in run["ranks"]), strict=True)
    # It stopped at 80, and its rollouts end at 192 and 256. Each counts half of what remained before it.
    assert steps == (256, 256) and rates[0] == rates[1] == pytest.approx(
        [(11 / 32) ** 2 / 100, (1 / 8) ** 2 / 100], 1e-5
    )
    assert trained[0].equal(trained[1])
    assert not np.array_equal(*observations) and not set(draws[0]) & set(draws[1])


def test_ranks_stop_together_with_identical_weights(run):
    first, second = run["ranks"]
    assert first["trained"].equal(second["trained"])
    assert first["steps"] == second["steps"] == 5 * 64


def test_normalisation_counts_every_ranks_observations_once(run):
    everything = np.concatenate([obs for rank in run["ranks"] for obs in rank["raw"]])
    for rank in run["ranks"]:
        assert rank["statistics"].count == pytest.approx(len(everything), abs=1e-3)
        np.testing.assert_allclose(rank["statistics"].mean, everything.mean(0), rtol=1e-4)
        np.testing.assert_allclose(rank["statistics"].var, everything.var(0), rtol=1e-4)


def test_the_policys_own_statistics_count_every_ranks_observations(run):
    everything = np.concatenate([rank["observed"] for rank in run["ranks"]]).reshape(-1, 3)
    for rank in run["ranks"]:
        np.testing.assert_allclose(rank["scale"]["mean"], everything.mean(0), atol=1e-6)
        np.testing.assert_allclose(rank["scale"]["scale"], 1 / everything.std(0), rtol=1e-5)


def test_a_callback_on_rank_0_may_outlast_the_process_groups_timeout(run):
    assert [rank["patient"] for rank in run["ranks"]] == [64, 64]


def test_only_rank_0_logs_and_saves(run):
    assert {path.name for path in run["folder"].iterdir()} == {
        "log0",
        "model0.zip",
        "results0",
        "results1",
        "stopped.zip",
    }


def test_when_a_rank_dies_the_other_ends_with_an_error(run):
    code, error = run["survivor"]
    assert code != 0 and "Error" in error


def test_a_game_stays_in_step_although_each_rank_has_its_own_number_of_moves(run):
    (before, first, variances, steps), (_, second, their_variances, _) = (each["game"] for each in run["ranks"])
    assert torch.equal(first, second) and first.isfinite().all() and not torch.equal(first, before)
    assert variances.tolist() == their_variances.tolist() and steps == 72
