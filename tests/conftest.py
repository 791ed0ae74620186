import collections
import gc
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from stable_baselines3.common import base_class

from sb3_stateful.plans.planner import Planner
from tests.stand_in import stand_in

# The cases of these tests take turns: compiled, on the stand-in device, and on the CPU in torch.
ON_ANY_DEVICE = (
    *(f"tests/behaviour/test_{name}.py" for name in ("every_core", "every_policy", "files", "firing", "pruning")),
    "tests/games/",
    "tests/policies/test_events.py",
    "tests/structure/test_training.py",
)
# Of these, every other case runs in torch. Most of a tiny model's time goes to recording its plans.
ON_ANY_ROUTE = (
    *(f"tests/behaviour/test_{name}.py" for name in ("options", "vector_envs")),
    *(f"tests/maddpg/test_{name}.py" for name in ("algorithm", "env")),
    "tests/cases/test_acting.py",
    "tests/cases/test_statistics.py",
    "tests/diagnostics/test_spike_report.py",
    "tests/export/",
    "tests/ppo/test_stock_ppo.py",
    "tests/test_saving_fixtures.py",
)


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run all that holds on any device on the stand-in")


def pytest_configure():
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # Compilers and tracers make objects by the million.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with Ctrl-C ignored.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A quick run takes the first case of each test for each algorithm, and a file stays with one worker.

    Workers that shared a file would start the same fixtures, and compile the same kernels at the same moment.
    """
    seen = set()
    n_cases = collections.Counter()
    for item in items:
        test = item.nodeid.partition("[")[0]
        if not item.get_closest_marker("compiled") and (route := route_of(test, n_cases[test], config)):
            item.add_marker(route)
        n_cases[test] += 1
        item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
        case = (test, algorithm_of(item))
        if case in seen:
            item.add_marker("slow")
        seen.add(case)


def route_of(test, turn, config):
    if test.startswith(ON_ANY_DEVICE):
        return "stand_in" if config.getoption("--stand-in") else (None, "stand_in", "in_torch")[turn % 3]
    return (None, "in_torch")[turn % 2] if test.startswith(ON_ANY_ROUTE) else None


def algorithm_of(item):
    return item.callspec.params.get("algorithm") if hasattr(item, "callspec") else None


def pytest_collection_finish():
    """The garbage collector takes half a second if it walks all that the imports made."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _deaf_to_earlier_tests():
    """SB3 never closes a logger's files. Collecting them must not fail a later test that makes warnings errors."""
    warnings.simplefilter("ignore", ResourceWarning)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One that is not the CPU."""
    return stand_in() if request.param == "stand-in" else torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _on_its_route(request, monkeypatch):
    if request.node.get_closest_marker("in_torch"):
        monkeypatch.setattr(Planner, "is_on", False)
    if request.node.get_closest_marker("stand_in"):
        monkeypatch.setattr(base_class, "get_device", lambda _: stand_in())
