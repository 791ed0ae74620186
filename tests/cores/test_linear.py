import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import RecurrentPolicy, StatefulPPO, evaluate_policy
from sb3_stateful.cores import LRUCore, MinGRUCore, check_core
from tests.envs import Recall


def min_gru_layer(layer, x, starts):
    h, outputs = 0, []
    for x_now, start in zip(x, starts, strict=True):
        z = torch.sigmoid(x_now @ layer.gate.weight.double().T + layer.gate.bias)
        candidate = x_now @ layer.candidate.weight.double().T + layer.candidate.bias
        h = (1 - z) * h * ~start[:, None] + z * candidate
        outputs.append(h)
    return torch.stack(outputs)


def lru_layer(layer, x, starts):
    eigenvalues = torch.exp(-torch.exp(layer.nu_log.double()) + 1j * torch.exp(layer.theta_log.double()))
    b = torch.complex(*layer.B.double()) * torch.exp(layer.gamma_log)[:, None]
    c = torch.complex(*layer.C.weight.double().chunk(2, dim=1)).conj()
    h, outputs = 0, []
    for x_now, start in zip(x, starts, strict=True):
        h = eigenvalues * h * ~start[:, None] + (x_now + 0j) @ b.T
        outputs.append((h @ c.T).real + x_now @ layer.D.weight.double().T)
    return torch.stack(outputs)


def by_the_paper(core, x, starts):
    """In float64, and for the LRU in complex numbers."""
    x = x.double()
    for index, layer in enumerate(core.layers):
        if isinstance(core, LRUCore):
            x = lru_layer(layer, torch.nn.functional.gelu(x) if index else x, starts)
        else:
            x = min_gru_layer(layer, x, starts)
    return x


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


each_core = pytest.mark.parametrize("core_class", [MinGRUCore, LRUCore])


@each_core
@pytest.mark.parametrize("n_layers", [1, 2])
def test_core_keeps_the_invariants(core_class, n_layers):
    check_core(core_class(5, 7, n_layers))


@each_core
@pytest.mark.parametrize("n_layers", [1, 2])
def test_outputs_and_gradients_equal_the_papers_equations(core_class, n_layers):
    core = core_class(5, 7, n_layers)
    x, starts, weights = torch.randn(20, 3, 5, requires_grad=True), torch.rand(20, 3) < 0.2, torch.randn(20, 3, 7)
    outputs = core.unroll(x, core.initial_state(3), starts).output, by_the_paper(core, x, starts)
    gradients = [torch.autograd.grad((output * weights).sum(), [x, *core.parameters()]) for output in outputs]
    for actual, expected in [outputs, *zip(*gradients, strict=True)]:
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.slow
@each_core
def test_core_follows_the_equations_for_10000_steps(core_class):
    core = core_class(3, 16, **({"r_min": 0.99, "r_max": 0.9999} if core_class is LRUCore else {}))
    x, starts = torch.randn(10_000, 1, 3) + 1, torch.zeros(10_000, 1, dtype=torch.bool)
    output = core.unroll(x, core.initial_state(1), starts).output
    with torch.no_grad():
        assert relative_error(output[-100:], by_the_paper(core, x, starts)[-100:]) < 1e-3


@each_core
@pytest.mark.parametrize("shift", [-8, 0, 8])
def test_no_learned_decay_makes_10000_steps_overflow(core_class, shift):
    core = core_class(3, 16, n_layers=2)
    with torch.no_grad():
        for layer in core.layers:
            (layer.nu_log if core_class is LRUCore else layer.gate.bias).add_(shift)
    output = core.unroll(torch.randn(10_000, 2, 3), core.initial_state(2), torch.zeros(10_000, 2)).output
    output.square().mean().backward()
    assert all(tensor.isfinite().all() for tensor in [output, *(weight.grad for weight in core.parameters())])


def test_lru_starts_on_the_ring_that_was_asked_for():
    (layer,) = LRUCore(3, 500, r_min=0.8, r_max=0.9, max_phase=1.0).layers
    eigenvalues = torch.complex(*layer.eigenvalues())
    extremes = [extreme.item() for part in (eigenvalues.abs(), eigenvalues.angle()) for extreme in part.aminmax()]
    assert extremes == pytest.approx([0.8, 0.9, 0, 1], abs=0.01)
    torch.testing.assert_close(layer.gamma_log.exp(), (1 - eigenvalues.abs() ** 2).sqrt())


@pytest.mark.parametrize("options", [{"r_max": 1}, {"r_min": -0.1}, {"r_min": 0.9, "r_max": 0.8}, {"max_phase": 0}])
def test_lru_refuses_an_impossible_ring(options):
    with pytest.raises(ValueError, match="r_min <= r_max < 1 and max_phase > 0"):
        LRUCore(3, 4, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "core"), [(StatefulPPO, "mingru"), (StatefulPPO, "lru"), (RecurrentPPO, "mingru")]
)
def test_core_learns_to_recall_a_cue(algorithm, core):
    env = make_vec_env(lambda: Recall(masks=None), 16, seed=0)
    options = {"core": core, "core_kwargs": {"hidden_size": 32}, "net_arch": []}
    settings = {"n_steps": 16, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-2, "seed": 0}
    # Without the entropy bonus, a run now and then settles on three of the four cues.
    model = algorithm(RecurrentPolicy, env, ent_coef=0.1, policy_kwargs=options, **settings).learn(6000)
    assert evaluate_policy(model, env, 100)[0] > 0.95  # Guessing earns 0.25.
