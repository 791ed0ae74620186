import random

import numpy as np
import pytest
import torch


def pytest_configure():
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A quick run takes only the first case of each test."""
    seen = set()
    for item in items:
        if (test := item.nodeid.partition("[")[0]) in seen:
            item.add_marker("slow")
        seen.add(test)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
