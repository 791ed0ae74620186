"""CUDA graphs. Without a GPU, a record of the captured operators stands in for the graph, and is replayed."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_stateful import MAPPO, MATD3, StatefulDQN, StatefulPPO, StatefulSAC
from sb3_stateful.algorithms import ppo_update as ppo
from sb3_stateful.diagnostics import speed_report
from sb3_stateful.plans import graphs
from sb3_stateful.plans.planner import planners_in
from tests.algorithms import ALGORITHMS, noise_for, takes, tiny
from tests.envs import Noise, Recall
from tests.grids import in_turns
from tests.maddpg.games import Mixed, vectorised
from tests.training import assert_close, logged, weights

pytestmark = pytest.mark.filterwarnings("ignore:The spiking layer", "error:cuda_graphs cannot capture")

# An SnnTorchCore reads a value at each call, so it cannot be captured.
PAIRS = in_turns(ALGORITHMS, ["lstm", "gru", "mingru", "lru", "mlp", "attention", "spiking", "adaptive"])
# Each of the other algorithms has the update of one of these.
each_update = pytest.mark.parametrize("algorithm", [StatefulPPO, MATD3, StatefulSAC, StatefulDQN])


class Operators(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python of the function's, and works on the memory of the recorded run."""

    def __init__(self):
        super().__init__()
        self.record = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            self.record.append(
                (operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.record:
            for target, value in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


@pytest.fixture
def device(device, monkeypatch):
    def capture(run, _):
        with Operators() as operators:
            return operators.replay, run()

    def grad(*args, original=torch.autograd.grad, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):  # as in `stand_in`, which an inference mode undoes
            return original(*args, **kwargs)

    if device.type != "cuda":
        monkeypatch.setattr(torch.autograd, "grad", grad)
        monkeypatch.setattr(graphs, "capture", capture)
        monkeypatch.setattr(graphs, "serves", lambda _: True)
    return device


def env_for(algorithm):
    return Recall if takes(algorithm, Recall().action_space) else noise_for(algorithm)


def trained(algorithm, device, cuda_graphs, env=None, core="gru", between=lambda model: None, **settings):
    settings |= {"learning_rate": LinearSchedule(6e-3, 2e-3, 1), "device": device, "cuda_graphs": cuda_graphs}
    env = env or env_for(algorithm)
    if algorithm in (StatefulPPO, MAPPO):
        settings |= {"clip_range": LinearSchedule(0.2, 0.0005, 0.5), "bptt_steps": 4, "ent_coef": 0.01}
    model = tiny(algorithm, env, core, **settings).learn(48)
    between(model)
    return model.learn(16, reset_num_timesteps=False)


def assert_equals_eager(make, **options):
    ours, eager = make(cuda_graphs=True, **options), make(cuda_graphs=False, **options)
    assert_close(weights(ours), weights(eager), 1e-4)
    assert ours.logger.name_to_value == pytest.approx(eager.logger.name_to_value, rel=1e-2, abs=1e-4, nan_ok=True)
    return ours


@pytest.mark.parametrize(("algorithm", "core"), PAIRS)
def test_replays_on_new_data_equal_eager_steps_under_schedules(algorithm, core, device):
    model = assert_equals_eager(partial(trained, algorithm, device), core=core)
    assert speed_report(model).compiled == {"acting": True, "update": True}
    captured = [pair for planner in planners_in(model.policy) for pair in planner._graphs.items()]
    replayed = {key[0] for key, (_, graph) in captured if graph._replay is not None}
    assert replayed >= {"acting", "update", "step", *["refresh"] * (algorithm is StatefulPPO)}


def test_gsde_with_target_kl_and_a_team_whose_agents_leave_equal_eager_steps(device):
    continuous = partial(Noise, spaces.Discrete(4, start=2), spaces.Box(-1, 1, (2,)), truncates=True)
    assert_equals_eager(partial(trained, StatefulPPO, device), env=continuous, use_sde=True, target_kl=0.05)
    assert_equals_eager(
        lambda **graphs: trained(MATD3, device, env=vectorised(Mixed, 2, lives={"chooser": (1, 3)}), **graphs)
    )


@each_update
def test_a_steered_firing_penalty_is_an_input_of_the_graph(algorithm, device):
    assert_equals_eager(
        partial(trained, algorithm, device),
        core="spiking",
        policy_kwargs={"ticks": 1},
        target_firing_rate=lambda _: 0.01,
    )


@each_update
def test_weights_and_settings_that_change_after_the_capture_take_effect(algorithm, device):
    def between(model):
        model.set_parameters(tiny(algorithm, env_for(algorithm), seed=5, device=device).learn(16).get_parameters())
        model.max_grad_norm = 1e-3

    model = assert_equals_eager(partial(trained, algorithm, device), between=between)
    model.save(file := io.BytesIO())
    assert algorithm.load(file, device="cpu").cuda_graphs


def test_a_schedule_that_is_kept_as_a_number_would_be_noticed(device, monkeypatch):
    eager, original = trained(StatefulPPO, device, False), ppo.ppo_loss
    first = ppo.LossSettings(eager.clip_range(2 / 3), np.inf, 0.01, 0.5)
    monkeypatch.setattr(ppo, "ppo_loss", lambda *args: original(*args[:-1], first))
    with pytest.raises(AssertionError):
        assert_close(weights(trained(StatefulPPO, device, True)), weights(eager), 1e-4)


class ReadsOnTheHost(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations) / max(observations.sum().item(), 1)


class CountsInPython(FlattenExtractor):
    def forward(self, observations):
        vars(self).setdefault("calls", []).append(None)
        return super().forward(observations) + len(self.calls)


@pytest.mark.filterwarnings("default:cuda_graphs cannot capture")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"features_extractor_class": ReadsOnTheHost}, "reads a value on the host"),
        ({"features_extractor_class": CountsInPython}, "first replay differs"),
        ({"optimizer_class": torch.optim.RMSprop}, "only a fused Adam"),
    ],
)
def test_a_model_that_cannot_be_captured_says_why_and_trains_without(options, reason, device):
    with pytest.warns(UserWarning, match=f"cuda_graphs cannot capture.*{reason}"):
        model = trained(StatefulPPO, device, True, policy_kwargs=options)
    if reason != "first replay differs":
        assert_close(weights(model), weights(trained(StatefulPPO, device, False, policy_kwargs=options)), 1e-4)
        assert logged(model, "train/n_updates") == 8


@each_update
def test_a_step_that_is_not_finite_is_skipped_in_a_graph_too(algorithm, device):
    model = trained(algorithm, device, True)
    before = weights(model)
    rollout = getattr(model, "rollout_buffer", None)
    (getattr(rollout, "buffers", [rollout])[0].advantages if rollout else model.replay_buffer.rewards)[:] = np.inf
    with pytest.raises(FloatingPointError):
        model.train() if rollout else model.train(1, 16)
    assert weights(model).isfinite().all() and (algorithm is not StatefulPPO or torch.equal(weights(model), before))


@each_update
def test_on_the_cpu_the_option_gets_a_warning_and_its_file_opens_without_one(algorithm, recwarn):
    with pytest.warns(UserWarning, match="cuda_graphs has no effect, because the model is on the device cpu"):
        tiny(algorithm, cuda_graphs="yes").learn(16).save(file := io.BytesIO())
    assert (
        speed_report(algorithm.load(file, noise_for(algorithm)(), device="cpu").learn(8)).compiled["acting"]
        and not recwarn.list
    )
