"""What happens at a scan's first use on CUDA. CPU tensors are sent down that route."""

import sys
import types

import pytest
import torch

from sb3_stateful.kernels import backend, cuda, reference
from sb3_stateful.kernels.cuda import cudnn
from sb3_stateful.kernels.cuda.self_check import results_and_gradients, self_check
from tests.kernels import cuda_cases as cases


@pytest.fixture
def as_cuda(every_route, monkeypatch):
    """Of the routes, only cuDNN's also runs on CPU tensors."""
    monkeypatch.setattr(cuda, "_WIDEST", 0)


@pytest.fixture
def every_route(monkeypatch):
    monkeypatch.setattr(backend, "backend_for", lambda x: "cuda")
    monkeypatch.setattr(backend, "_checked_on_cuda", {})
    monkeypatch.setattr(backend, "_load", backend._load.__wrapped__)


def run(name, inputs):
    return results_and_gradients(getattr(backend, name), inputs, cases.some_starts(inputs[0]), cases.CPU)


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, "cuda"), (torch.float16, "reference")])
def test_float32_on_cuda_chooses_the_cuda_back_end(dtype, expected):
    assert backend.backend_for(types.SimpleNamespace(dtype=dtype, is_cpu=False, is_cuda=True)) == expected


@pytest.mark.filterwarnings("error")
def test_a_sound_scan_is_checked_once_for_each_width_and_then_used(as_cuda, monkeypatch):
    lengths, gru = [], cudnn.gru
    monkeypatch.setattr(cudnn, "gru", lambda x, *rest: lengths.append(len(x)) or gru(x, *rest))
    for steps, n_envs, width in [(7, 2, 5), (8, 4, 5), (9, 2, 6)]:
        inputs = cases.gated_inputs("gru", steps, n_envs, width)
        cases.assert_equals_reference("gru", inputs, run("gru", inputs))
    assert lengths == [5, 5, 7, 8, 5, 5, 9]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_check_passes_while_acting_and_draws_no_random_number(as_cuda, mode):
    x, *rest = cases.gated_inputs("lstm", 2, 2, width=256)
    before = torch.get_rng_state()
    with mode():
        backend.lstm(x, cases.some_starts(x), *rest)
    assert list(backend._checked_on_cuda.values()) == [cudnn.lstm] and torch.equal(torch.get_rng_state(), before)


def ignores_inner_resets(x, starts, *rest):
    return reference.gru(x, starts & (torch.arange(len(x)) == 0)[:, None], *rest)


def rounds_like_tf32(x, starts, h, weights):
    return reference.gru(x, starts, h, weights).half().float()


def cuts_the_gradient(x, starts, h, weights):
    return reference.gru(x, starts, h.detach(), weights)


def fails_to_build(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (ignores_inner_resets, "result 0 differs"),
        (rounds_like_tf32, "differs"),
        (cuts_the_gradient, "the gradient of input 1 differs"),
        (lambda *args: reference.gru(*args) * torch.nan, "error of nan"),
        (fails_to_build, "RuntimeError: no C compiler"),
    ],
)
def test_a_faulty_scan_gets_one_warning_and_the_reference_loop_runs(as_cuda, monkeypatch, faulty, cause):
    monkeypatch.setattr(cudnn, "gru", faulty)
    inputs = cases.gated_inputs("gru", 6, 3)
    with pytest.warns(UserWarning, match=f"fused gru scan.*reference loop.*{cause}") as caught:
        results = [run("gru", inputs) for _ in range(2)]
    assert len(caught) == 1
    for actual in results:
        cases.assert_equals_reference("gru", inputs, actual)


@pytest.mark.parametrize(("name", "make_inputs"), [("spiking", cases.spiking_inputs), ("affine", cases.affine_inputs)])
def test_without_triton_its_scans_warn_and_the_reference_loop_runs(as_cuda, monkeypatch, name, make_inputs):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"sb3_stateful.kernels.cuda.{name}", raising=False)
    inputs = make_inputs()
    with pytest.warns(UserWarning, match="ModuleNotFoundError.*triton"):
        cases.assert_equals_reference(name, inputs, run(name, inputs))


def test_without_triton_a_small_gru_warns_and_takes_cudnn(every_route, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "sb3_stateful.kernels.cuda.gated", raising=False)
    inputs = cases.gated_inputs("gru")
    with pytest.warns(UserWarning, match="so cuDNN runs instead.*ModuleNotFoundError.*triton"):
        cases.assert_equals_reference("gru", inputs, run("gru", inputs))
    assert list(backend._checked_on_cuda.values()) == [None, cudnn.gru]


@pytest.mark.parametrize(("shape", "first"), [((8, 64), "gated"), ((1, 1024), "cudnn"), ((4096, 256), "cudnn")])
def test_wide_layers_and_large_batches_go_to_cudnn(shape, first):
    assert cuda.modules_for("lstm", torch.empty(shape))[0] == first


def test_running_out_of_memory_is_not_blamed_on_the_kernel(as_cuda, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cudnn, "gru", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        run("gru", cases.gated_inputs("gru", 6, 3))
    assert not backend._checked_on_cuda


@pytest.mark.parametrize("width", [7, 1024])
def test_the_checks_voltages_are_exact_so_no_spike_can_flip(width):
    def compare(drive, starts, *rest):
        spikes, state = reference.spiking(drive, starts, *rest)
        exact = reference.spiking(
            drive.double(), starts, *torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, rest)
        )
        assert torch.equal(state.membrane.double(), exact[1].membrane) and 0.05 < spikes.mean() < 0.95
        return spikes, state

    drive, *rest = cases.spiking_inputs(width=width)
    self_check(compare, reference.spiking, drive, rest)


def test_the_user_can_choose_the_gated_route(monkeypatch):
    def routes(choice):
        monkeypatch.setenv(cuda.ROUTE_VARIABLE, choice)
        return [cuda.modules_for("lstm", torch.empty(2, width))[0] for width in (8, 1024)]

    assert [routes(choice) for choice in ("auto", "Triton", "cudnn")] == [
        ["gated", "cudnn"],
        ["gated"] * 2,
        ["cudnn"] * 2,
    ]
    with pytest.raises(ValueError, match="must be 'triton', 'cudnn' or 'auto', but is 'fast'"):
        routes("fast")
