import gc
import random

import numpy as np
import pytest
import torch
from stable_baselines3.common import base_class

from tests.stand_in import stand_in


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="build every model on the stand-in device")


def pytest_configure():
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # Compilers and tracers make objects by the million.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A quick run takes the first case of each test for each algorithm, and a file stays with one worker.

    Workers that shared a file would start the same fixtures, and compile the same kernels at the same moment.
    """
    seen = set()
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
        case = (item.nodeid.partition("[")[0], algorithm_of(item))
        if case in seen:
            item.add_marker("slow")
        seen.add(case)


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


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One that is not the CPU."""
    return stand_in() if request.param == "stand-in" else torch.device("cuda", 0)


@pytest.fixture
def on_the_stand_in(monkeypatch):
    """Whatever device a model is given."""
    monkeypatch.setattr(base_class, "get_device", lambda _: stand_in())


@pytest.fixture(autouse=True)
def _where_the_option_says(request):
    if request.config.getoption("--stand-in"):
        request.getfixturevalue("on_the_stand_in")
