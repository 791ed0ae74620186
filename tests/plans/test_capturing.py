"""What surrounds a capture, with torch's CUDA calls mocked, and the check for what would break one."""

import contextlib
import gc
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch

from sb3_stateful.plans import capturing
from sb3_stateful.plans.capturing import capture, rehearsal


class Stream:
    def wait_stream(self, other):
        pass


class Graph:
    def replay(self):
        pass


@pytest.fixture
def captures(monkeypatch):
    """The pool and the stream of each. As in torch, a new stream is the next of 32 with that priority."""
    pools = {priority: itertools.cycle([Stream() for _ in range(32)]) for priority in (0, -1)}
    seen = []

    def graph(_, pool, stream, capture_error_mode):
        seen.append((pool, stream))
        return contextlib.nullcontext()

    cuda = mock.MagicMock(CUDAGraph=Graph, graph=graph, graph_pool_handle=object)
    cuda.Stream = lambda priority: next(pools[priority])
    monkeypatch.setattr(capturing, "torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(gc, "collect", lambda: None)
    return seen


def test_each_living_graph_has_its_own_stream_and_pool(captures):
    replays = [capture(dict, "cuda") for _ in range(64)]
    assert [len(set(column)) for column in zip(*captures, strict=True)] == [64, 64]
    with pytest.raises(RuntimeError, match="64 other graphs hold all of torch's streams"):
        capture(dict, "cuda")
    del replays[5]
    capture(dict, "cuda")
    assert captures[-1][1] is captures[5][1]


def test_nothing_is_collected_during_a_capture_even_one_that_fails(captures):
    assert capture(gc.isenabled, "cuda")[1] is False
    with pytest.raises(ZeroDivisionError):
        capture(lambda: 1 / 0, "cuda")
    assert gc.isenabled()


ON_CPU = torch.ones(3)
BREAKERS = {
    "item": (lambda x: x.sum().item(), "reads a value"),
    "branch": (lambda x: bool(x.any()), "reads a value"),
    "nonzero": (lambda x: x.nonzero(), "reads a value"),
    "mask": (lambda x: x[x > 0], "reads a value"),
    "unique": (lambda x: x.unique(), "reads a value"),
    "to the host": (lambda x: x.cpu(), "copies between|synchronizing"),
    "from the host": (lambda x: ON_CPU.to(x.device), "copies between|synchronizing"),
    "index of the host": (lambda x: x[torch.tensor([0, 2])], "copies between"),
    "what torch.tensor calls": (torch.ops.aten.lift_fresh, "Python's numbers"),
    "work on the CPU": (lambda _: ON_CPU.mul_(1), "works on the CPU"),
    "torch's numbers on the CPU": (lambda x: x * torch.rand(()), "works on the CPU"),
    "own generator": (lambda _: torch.rand(3, generator=torch.Generator()), "generator of its own"),
    "NumPy's numbers": (lambda x: x * np.random.random(), "NumPy or Python"),
    "Python's numbers": (lambda x: x * random.random(), "NumPy or Python"),
}


@pytest.mark.parametrize("name", BREAKERS)
def test_what_a_graph_cannot_hold_is_found_before_the_capture(name, device):
    breaker, reason = BREAKERS[name]
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match=reason), rehearsal(device):
        breaker(x)


def test_what_a_graph_can_hold_passes(device):
    x = torch.ones(3, device=device)
    with rehearsal(device):
        result = torch.where(x > 0, 2 * x + torch.rand_like(x), 0.0)[torch.arange(2, device=device)]
    assert result.floor().tolist() == [2, 2]


def test_autocast_is_refused_only_with_its_cache():
    with torch.autocast("cpu", cache_enabled=False), rehearsal(torch.device("cpu")):
        pass
    with pytest.raises(RuntimeError, match="cache_enabled=False"), torch.autocast("cpu"):
        rehearsal(torch.device("cpu")).__enter__()
