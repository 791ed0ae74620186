"""A plan gives what the torch modules give."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, FeedForwardPolicy, StatefulPPO
from sb3_stateful.diagnostics import speed_report
from sb3_stateful.kernels.cpu.products import product_calls
from sb3_stateful.kernels.cpu.programs import program
from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.plans import lanes
from tests.algorithms import tiny
from tests.envs import Noise
from tests.episodes import predicted, random_episode
from tests.maddpg.games import Mixed, vectorised
from tests.plans.plans import plan_of
from tests.training import assert_close, in_torch, weights

pytestmark = pytest.mark.filterwarnings("ignore:The spiking layer")

CORES = ["lstm", "gru", "mingru", "lru", "matrix", "mlp", "spiking", "SpikingPolicy", "MlpPolicy"]
BOX = spaces.Box(-2, 3, (2,))
ACTIONS = [spaces.Discrete(5, start=2), spaces.MultiDiscrete([2, 20, 3]), spaces.MultiBinary(3), BOX, BOX]
OBSERVATIONS = [
    spaces.Box(-1, 1, (3,)),
    spaces.Box(-1, 1, (2, 17), np.float64),
    spaces.Discrete(7, start=-1),
    spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 255, (3, 3, 1), np.uint8), c=spaces.MultiBinary(2)),
]


class Masked(Noise):
    def action_masks(self):
        return np.concatenate([np.arange(size) != self.t % 3 for size in MaskLayout(self.action_space).sizes])


def random_model(seed):
    """Seeds go through the cores and the kinds of action, and draw the rest."""
    rng, core, actions = random.Random(seed), CORES[seed % 8], ACTIONS[seed % 5]
    flip, width = lambda: rng.random() < 0.5, partial(rng.choice, [1, 5, 16, 64, 70])
    options = {"net_arch": [width() for _ in range(rng.randrange(3))], "normalize_observations": flip()}
    options |= {"activation_fn": rng.choice(["tanh", "relu", "gelu", "leakyrelu"]), "ortho_init": False}
    options |= {"optimizer_class": torch.optim.SGD}
    settings = {"n_steps": rng.choice([7, 16]), "batch_size": rng.choice([6, 64]), "n_epochs": 2, "learning_rate": 0.02}
    settings |= {"ent_coef": rng.choice([0, 0.1]), "clip_range_vf": rng.choice([None, 0.1]), "seed": seed}
    settings |= {"clip_range": lambda progress: 0.01 + 0.1 * progress}
    if seed % 5 == 4:
        settings |= {"use_sde": True, "sde_sample_freq": 3}
        options |= {"squash_output": flip(), "use_expln": flip(), "log_std_init": -2}
    if core != "MlpPolicy":
        sizes = {"hidden_size": width(), "n_layers": rng.choice([1, 2])}
        options |= rng.choice([{}, {"enable_critic_lstm": False}, {"enable_critic_lstm": False, "shared_lstm": True}])
        settings |= {"bptt_steps": rng.choice([None, 1, 3])}
        if core in ("spiking", "SpikingPolicy"):
            sizes |= {"recurrent": flip(), "alpha": rng.choice([None, 0.5]), "learn_threshold": flip()}
            sizes |= {"adaptation": [None, "threshold", "current"][seed % 3], "weight_bits": [None, 6][seed // 3 % 2]}
            settings |= {"firing_rate_coef": rng.choice([0, 0.5])}
        if core == "SpikingPolicy":
            options |= {"ticks": rng.choice([1, 3]), "carry_state": flip(), "net_arch": None, "lstm_hidden_size": 8}
            options |= {"encoder": rng.choice(["population", "rate", "direct"])}
            options |= {"decoder": rng.choice(["population", "membrane"]), "core_kwargs": sizes}
        else:
            options |= {"core": core, "core_kwargs": sizes, "skip_connection": flip()}
    env_class = Masked if actions is not BOX and flip() else Noise
    env = make_vec_env(partial(env_class, rng.choice(OBSERVATIONS), actions, truncates=flip()), rng.choice([1, 3]))
    policy = {"MlpPolicy": FeedForwardPolicy, "SpikingPolicy": core}.get(core, "RecurrentPolicy")
    return StatefulPPO(policy, env, policy_kwargs=options, device="cpu", **settings)


@pytest.mark.parametrize("seed", range(3 * len(CORES)))
def test_rollouts_gradients_and_predictions_equal_those_of_torch(seed):
    def trained(route):
        model = route(random_model(seed))
        return model.learn(2 * model.n_steps * model.n_envs)

    ours, theirs = trained(lambda model: model), trained(in_torch)
    assert speed_report(ours).compiled == {"acting": True, "update": True}
    assert speed_report(theirs).compiled == {"acting": False, "update": False}
    for column in ("actions", "values", "log_probs", "advantages"):
        np.testing.assert_allclose(*(getattr(m.rollout_buffer, column) for m in (ours, theirs)), rtol=2e-3, atol=2e-4)
    for our_weight, their_weight in zip(ours.policy.parameters(), theirs.policy.parameters(), strict=True):
        if their_weight.grad is None:
            assert our_weight.grad is None
        else:
            torch.testing.assert_close(our_weight.grad, their_weight.grad, rtol=2e-3, atol=2e-5)
    assert_close(weights(ours), weights(theirs), 1e-5)
    assert ours.logger.name_to_value == pytest.approx(theirs.logger.name_to_value, rel=2e-3, abs=1e-4, nan_ok=True)
    episode = random_episode(ours.observation_space, n_steps=6)
    masks = ours.rollout_buffer.action_masks
    masks = None if masks is None else masks[:6, [0] * 3]
    np.testing.assert_allclose(predicted(ours, *episode, masks), predicted(theirs, *episode, masks), atol=1e-4)
    assert ours.policy.planner.obstacles["predict"] is None


@pytest.mark.parametrize("core", ["mlp", "lstm", "spiking"])
@pytest.mark.slow
def test_a_team_acts_as_in_torch_while_agents_join_and_leave(core):
    def played(route):
        env = vectorised(Mixed, 2, lives={"chooser": (1, 3)})
        return route(tiny(MADDPG, env, core, learning_rate=0)).learn(40)

    ours, theirs = played(lambda model: model), played(in_torch)
    assert speed_report(ours).compiled["acting"] and not speed_report(theirs).compiled["acting"]
    np.testing.assert_allclose(ours.replay_buffer.actions, theirs.replay_buffer.actions, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_product_of_any_shapes_and_strides_equals_numpys(seed):
    rng = np.random.default_rng(seed)

    def matrix(*shape):
        wide = rng.normal(size=(2 * shape[0], 2 * shape[1])).astype(np.float32)
        part = wide[: shape[0], : shape[1]]
        return [part, part.copy(), part.copy("F"), wide[::2, ::2]][rng.integers(4)]

    for _ in range(100):
        n_rows, depth, width = rng.choice([1, 2, 3, 7, 16, 33, 64, 130, 300], 3)
        left, right, out, bias = matrix(n_rows, depth), matrix(depth, width), matrix(n_rows, width), matrix(1, width)[0]
        bias = [None, bias, bias.copy(), matrix(n_rows, width)][rng.integers(4)]
        program(product_calls(out, left, right, bias))()
        np.testing.assert_allclose(out, np.float64(left) @ right + (0 if bias is None else bias), atol=2e-4)


@pytest.mark.parametrize("seed", [0, 6, 9, 23])
@pytest.mark.slow
def test_two_threads_give_the_same_weights_as_one(seed, monkeypatch):
    expected, used = weights(random_model(seed).learn(64)), []
    monkeypatch.setattr(lanes, "_WAKING", 0)
    monkeypatch.setattr(lanes, "_LEAST_GAIN", 0)
    monkeypatch.setattr(lanes, "_run", lambda both, run=lanes._run: used.append(len(both)) or run(both))
    model = random_model(seed)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert torch.equal(weights(model.learn(64)), expected) and set(used) == {2}


@pytest.mark.parametrize("compare", [torch.eq, torch.lt, torch.ne])
@pytest.mark.parametrize("with_number", [False, True])
def test_an_operation_without_a_stage_is_replayed_by_its_own_overload(compare, with_number):
    def function(a, b):
        return compare(a.cumsum(0), 3 if with_number else b)

    plan, new = plan_of(function, [np.zeros(3, int)] * 2), [np.array([1, 2, 3]), np.array([2, 3, 4])]
    for target, source in zip(plan.inputs, new, strict=True):
        target[:] = source
    plan.replay()
    assert torch.equal(plan.result, function(*map(torch.from_numpy, new)))
