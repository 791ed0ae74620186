"""A user's module costs its own time and no more, and its Python runs whenever its result could depend on that."""

import io
import random
import time
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from sb3_stateful import MADDPG, MAPPO, StatefulDQN, StatefulPPO, StatefulSAC
from sb3_stateful.cores import Core
from sb3_stateful.diagnostics import speed_report
from sb3_stateful.plans import jobs
from sb3_stateful.plans.purity import ImpureError, prove
from tests.algorithms import ALGORITHMS, SHORT_WINDOW, each_algorithm, noise_for
from tests.grids import in_turns
from tests.maddpg.games import Mixed, vectorised
from tests.plans import users
from tests.plans.plans import plan_of, replayed
from tests.plans.users import CALLS
from tests.training import assert_close, in_torch, weights

pytestmark = pytest.mark.filterwarnings("ignore:The spiking layer", "error:The compiled", "error:A plan's first")

EXTRACTOR = "features_extractor_class"
# Each with its policy, its options, and the end of the name of what must run in torch
CASES = {
    "plain extractor": ("RecurrentPolicy", {EXTRACTOR: users.Plain}, None),
    "counting extractor": ("RecurrentPolicy", {EXTRACTOR: users.Counting}, "extractor"),
    "noisy extractor": ("RecurrentPolicy", {EXTRACTOR: users.Noisy}, "extractor"),
    "branching extractor": ("RecurrentPolicy", {EXTRACTOR: users.Branching}, "extractor"),
    "normalizing extractor": ("RecurrentPolicy", {EXTRACTOR: users.Normalizing}, "extractor"),
    "core": ("RecurrentPolicy", {"core": users.Leaky}, None),
    "spiking core": ("RecurrentPolicy", {"core": users.Spiking}, None),
    "counting core": ("RecurrentPolicy", {"core": users.CountingCore}, "core"),
    "complex core": ("RecurrentPolicy", {"core": users.Turning}, "core"),
    "core after an island": ("RecurrentPolicy", {"core": users.Leaky, EXTRACTOR: users.Counting}, "extractor"),
    "empty subclasses": (users.Empty, {"core": users.EmptyGRU, "activation_fn": type("Act", (nn.Tanh,), {})}, None),
    "unroll": (users.Halved, {"core": users.Leaky}, None),
    "counting unroll": (users.CountingPolicy, {}, "policy"),
}


def build(algorithm, policy="RecurrentPolicy", options=None, env=None, **settings):
    settings = ALGORITHMS[algorithm] | (SHORT_WINDOW if "buffer_size" in ALGORITHMS[algorithm] else {}) | settings
    options = {"core_kwargs": {"hidden_size": 5}, "net_arch": [7], "ortho_init": False} | (options or {})
    options |= {"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {"weight_decay": 0.1}}  # No gradient, no decay.
    env = env or make_vec_env(noise_for(algorithm), 2)
    return algorithm(policy, env, policy_kwargs=options, seed=0, device="cpu", **settings | {"learning_rate": 0.02})


def assert_trains_as_in_torch(make, callback=None):
    """Return the model that had plans."""

    def trained(route):
        CALLS.clear()
        model = route(make())
        model.learn(48, callback and (lambda *_: callback(model) or True))
        return model, dict(CALLS)

    (theirs, their_calls), (ours, our_calls) = trained(in_torch), trained(lambda model: model)
    assert_close(weights(ours), weights(theirs), 2e-5)
    assert our_calls == their_calls
    assert speed_report(ours).compiled == {"acting": True, "update": True}, speed_report(ours)
    return ours


@pytest.mark.parametrize(
    ("algorithm", "case"), [(StatefulPPO, case) for case in CASES] + in_turns(2 * list(ALGORITHMS)[1:], CASES)
)
def test_a_users_module_trains_as_in_torch_and_only_it_runs_there(algorithm, case):
    policy, options, part = CASES[case]
    settings = {"firing_rate_coef": 0.5} if case == "spiking core" else {}
    names = speed_report(assert_trains_as_in_torch(lambda: build(algorithm, policy, options, **settings))).in_torch
    assert bool(names) == bool(part) and all(name.endswith((part, "net")) for name in names)


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG])
def test_a_game_trains_as_in_torch_with_a_users_core(algorithm):
    model = assert_trains_as_in_torch(
        lambda: build(algorithm, options={"core": users.CountingCore}, env=vectorised(Mixed, 2))
    )
    assert "policy.actor_core" in speed_report(model).in_torch


def with_extra_loss(algorithm):
    class Predictive(algorithm):
        def _setup_model(self):
            super()._setup_model()
            for policy in self.policy.groups:
                policy.predictor = nn.Linear(5, 1)

        def extra_loss(self, batch, output):
            CALLS["extra_loss"] += 1
            if CALLS["extra_loss"] % 5 == 0:
                return None
            costs = batch.policy.predictor(output.features)[..., 0].square() * CALLS["extra_loss"]
            return ((costs if output.log_prob is None else costs + output.log_prob.exp()) * batch.weights).sum()

    return Predictive


@each_algorithm
def test_an_extra_loss_that_sometimes_gives_nothing_runs_between_compiled_parts(algorithm, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, own := with_extra_loss(algorithm), ALGORITHMS[algorithm])
    model = assert_trains_as_in_torch(lambda: build(own, env=make_vec_env(noise_for(algorithm), 2)))
    assert list(speed_report(model).in_torch) == ["extra_loss"]


@pytest.mark.parametrize("algorithm", [StatefulPPO, with_extra_loss(StatefulPPO)])
def test_a_head_with_a_distribution_of_its_own_runs_in_torch_alone(algorithm, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, algorithm, ALGORITHMS[StatefulPPO])
    model = assert_trains_as_in_torch(lambda: build(algorithm, users.WithHead, ent_coef=0.1))
    assert speed_report(model).in_torch.keys() - {"extra_loss"} == {"policy.head"} and CALLS["entropy"]


def test_a_network_outside_the_policy_gets_its_gradient_from_an_extra_loss():
    class Taught(StatefulPPO):
        def extra_loss(self, batch, output):
            return self.critic(output.features).square().mean()

    def gradient(route):
        model = route(Taught("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=8, n_epochs=1, seed=0))
        model.critic = nn.Linear(4, 1)
        with pytest.warns(UserWarning, match="critic"):
            return model.learn(16).critic.weight.grad

    assert_close(gradient(lambda model: model), gradient(in_torch))


def test_hooks_see_what_they_would_in_torch_and_may_keep_it():
    def seen(route):
        model = route(build(StatefulPPO))
        kept = []
        layer = model.policy.mlp_extractor.policy_net[0]
        layer.register_forward_hook(lambda _, inputs, output: kept.extend([inputs[0], output]))
        layer.register_full_backward_hook(lambda _, d_inputs, d_outputs: kept.extend([*d_inputs, *d_outputs]))
        model.learn(32)
        return torch.cat([each.detach().flatten() for each in kept])

    assert_close(seen(lambda model: model), seen(in_torch))


def kept_from(layer):
    return lambda model, kept: layer(model.policy).register_forward_hook(lambda _, __, output: kept.update(x=output))


def first_layer(policy):
    return policy.mlp_extractor.policy_net[0]


def add_a_skip(model, kept):
    kept_from(first_layer)(model, kept)
    model.policy.action_net.register_forward_pre_hook(lambda _, inputs: inputs[0] + kept["x"])


def keep_and_cut(model, kept):
    first_layer(model.policy).register_forward_hook(lambda _, __, output: kept.update(x=output) or output.detach())


def prune_a_layer(model, kept):
    prune.l1_unstructured(first_layer(model.policy), "weight", 0.3)


def gradient_norm(model, output, _):
    trained = model.policy.optimizer.param_groups[0]["params"]
    gradients = torch.autograd.grad(output.features.square().sum(), trained, retain_graph=True, allow_unused=True)
    return output.features.mean() * sum(each.norm() for each in gradients if each is not None)


def penalty(model, output, kept):
    return kept["x"].square().mean()


# What is done to the model, its extra loss, and whether the update stays compiled
ENTANGLED = {
    "a layer's output": (kept_from(first_layer), penalty, True),
    "an activation": (kept_from(lambda policy: policy.mlp_extractor.policy_net[1]), penalty, True),
    "an output that is cut off": (keep_and_cut, penalty, True),
    "a skip": (add_a_skip, lambda *_: None, True),
    "a pruned weight": (prune_a_layer, lambda model, *_: first_layer(model.policy).weight.abs().sum(), True),
    "a gradient's norm": (lambda *_: None, gradient_norm, False),
    "a hook on features": (
        lambda *_: None,
        lambda _, output, __: output.features.register_hook(torch.neg) and None,
        False,
    ),
}


@pytest.mark.parametrize(
    ("algorithm", "case"), [(each, case) for case in ENTANGLED for each in (StatefulPPO, StatefulSAC)]
)
def test_tensors_that_pass_between_a_users_parts_carry_their_gradients(algorithm, case, monkeypatch):
    change, extra_loss, stays_compiled = ENTANGLED[case]

    class Entangled(algorithm):
        def extra_loss(self, batch, output):
            return extra_loss(self, output, self.kept)

    def trained(route):
        model = route(build(Entangled, env=make_vec_env(noise_for(algorithm), 2)))
        model.kept = {}
        change(model, model.kept)
        return model.learn(48)

    monkeypatch.setitem(ALGORITHMS, Entangled, ALGORITHMS[algorithm])
    ours = trained(lambda model: model)
    assert_close(weights(ours), weights(trained(in_torch)), 2e-5)
    assert speed_report(ours).compiled["update"] == stays_compiled


def test_a_graph_that_an_extractor_keeps_is_freed_by_its_update_as_in_torch():
    kept = []

    class Keeping(FlattenExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.gain = torch.nn.Parameter(torch.ones(()))

        def forward(self, observations):
            kept.append(features := (observations * self.gain).tanh())
            return features

    options = {"features_extractor_class": Keeping, "share_features_extractor": False}
    StatefulPPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=8, n_epochs=2, policy_kwargs=options).learn(16)
    with_graphs = [each for each in kept if each.requires_grad]
    assert len(with_graphs) == 8  # The actor's and the critic's, in four minibatches
    for features in with_graphs:
        with pytest.raises(RuntimeError, match="a second time"):
            features.sum().backward()


def test_a_reentrant_checkpoint_trains_as_in_torch():
    class Checkpointed(users.Plain):
        def forward(self, observations):
            return checkpoint(self.other, super().forward(observations), use_reentrant=True)

    def trained(route):
        with warnings.catch_warnings(action="ignore"):
            return weights(route(build(StatefulPPO, options={EXTRACTOR: Checkpointed})).learn(32))

    assert_close(trained(lambda model: model), trained(in_torch), 2e-5)


def test_a_hook_that_comes_and_goes_is_recorded_once(monkeypatch):
    recordings = []
    monkeypatch.setattr(jobs, "Plan", lambda *args, real=jobs.Plan: recordings.append(1) or real(*args))
    model = build(StatefulPPO)
    for _ in range(4):
        with model.policy.action_net.register_forward_hook(lambda *_: CALLS.update(["hook"])):
            model.predict(np.ones(3))
        model.predict(np.ones(3))
    assert len(recordings) == 2


def test_a_hook_may_call_predict():
    def hook(*_):
        if not CALLS["inside"]:
            CALLS["inside"] = 1
            inner.append(model.predict(-np.ones(3), None, [True])[1][0])
            CALLS["inside"] = 0

    CALLS.clear()
    model = build(StatefulPPO)
    inner = []
    expected = [model.predict(sign * np.ones(3), None, [True])[1][0] for sign in (1, -1)]
    model.policy.action_net.register_forward_hook(hook)
    for _ in range(3):
        np.testing.assert_allclose([model.predict(np.ones(3), None, [True])[1][0], inner.pop()], expected, atol=1e-6)


def resize(sizes):
    sizes[0] = sizes[0] % 5 + 1
    sizes[1] = 6 - sizes[0]


CHANGES = {
    "a global": lambda model, value: vars(users).update(SCALE=value),
    "a function": lambda model, value: vars(users).update(_scaled=lambda x: x * value),
    "an attribute": lambda model, value: setattr(model.policy.features_extractor, "gain", value),
    "a setting": lambda model, value: setattr(model.policy.features_extractor.settings, "offset", value),
    "a class's constant": lambda model, value: setattr(users.Settings, "FACTOR", value),
    "a list": lambda model, value: resize(model.policy.features_extractor.sizes),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("every_step", [False, True])
def test_a_recorded_module_follows_what_a_callback_changes_and_leaves_the_plan_if_that_goes_on(
    change, every_step, monkeypatch
):
    def make():
        monkeypatch.setattr(users, "SCALE", 1.0)
        monkeypatch.setattr(users.Settings, "FACTOR", 1.0)
        monkeypatch.setattr(users, "_scaled", original)
        return build(StatefulPPO, options={EXTRACTOR: users.Plain})

    def callback(model):
        if every_step or model.num_timesteps == 20:
            CHANGES[change](model, 1 + model.num_timesteps / 10)

    original = users._scaled
    report = speed_report(assert_trains_as_in_torch(make, callback))
    assert list(report.in_torch) == ["policy.features_extractor"] * every_step


def test_a_temperature_on_the_policy_that_changes_at_every_step_costs_only_the_method_that_reads_it():
    class Tempered(users.Empty):
        temperature = 1.0

        def distribution(self, actor, masks):
            return super().distribution(actor._replace(parameters=actor.parameters / self.temperature), masks)

    def cool(model):
        model.policy.temperature = 1 / model.num_timesteps

    model = assert_trains_as_in_torch(lambda: build(StatefulPPO, Tempered), cool)
    assert list(speed_report(model).in_torch) == ["policy.distribution"]


def test_a_result_whose_shape_changes_gets_a_new_plan():
    class Sometimes(nn.Module):
        def forward(self, x):
            CALLS["sometimes"] += 1
            return x[..., :1] if CALLS["narrow"] else x

    model = build(StatefulPPO, options={"core": "mlp"})
    model.policy.actor_core.net.append(Sometimes())
    CALLS.clear()
    model.predict(np.ones(3))
    CALLS["narrow"] = 1
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.predict(np.ones(3))


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulSAC, StatefulDQN])
def test_a_run_with_a_users_modules_resumes_bit_for_bit(algorithm):
    class Still(users.Noisy):
        pass

    def make():
        env = make_vec_env(noise_for(algorithm, spaces.Box(1, 1, (3,)), length=4), 2)
        return build(algorithm, options={EXTRACTOR: Still, "core": users.Leaky}, env=env)

    whole = make().learn(32).learn(32, reset_num_timesteps=False)
    halves = make().learn(32)
    halves.save(file := io.BytesIO(), include=["replay_buffer"])
    halves = algorithm.load(file, halves.env, force_reset=False, trusted=True).learn(32, reset_num_timesteps=False)
    assert torch.equal(weights(halves), weights(whole))


def test_a_users_step_is_called_once_for_each_plan_however_long_the_chunks(monkeypatch):
    def n_calls(bptt_steps):
        model = build(StatefulPPO, options={"core": users.Leaky}, n_steps=64, batch_size=64, bptt_steps=bptt_steps)
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(torch._VF, "gru_cell", lambda *args: calls.append(1) or torch.gru_cell(*args), raising=False)
            model.learn(256)
        return len(calls)

    assert 0 < n_calls(4) == n_calls(32) < 20


HISTORY = []
ARRAY = np.ones(3, np.float32)
OUTSIDE = nn.Linear(3, 3)


def remembering():
    total = 0

    def forward(self, x):
        nonlocal total
        total = total + x
        return total

    return forward


def appending(self, x):
    alias = HISTORY
    alias += [x]
    return x


def importing(self, x):
    import time

    return x * time.time()


IMPURE = {
    "clock": lambda self, x: x * time.time(),
    "Python's generator": lambda self, x: x * random.random(),
    "NumPy's generator": lambda self, x: x * np.random.rand(),
    "an array": lambda self, x: x * torch.as_tensor(ARRAY),
    "a list that grows": lambda self, x: HISTORY.append(x) or x,
    "a list under another name": appending,
    "a nonlocal": remembering(),
    "an import": importing,
    "getattr": lambda self, x: x * getattr(self, "ga" + "in"),
    "vars": lambda self, x: x * self.__dict__["gain"],
    "a gradient": lambda self, x: x * (self.other.weight.grad is None),
    "a weight from elsewhere": lambda self, x: OUTSIDE(x),
    "a setting of torch's": lambda self, x: x * torch.get_num_threads(),
    "a method that is impure": lambda self, x: self.net.clocked(x),
    "a module's other methods": lambda self, x: self.eval().net(x),
    "a default": lambda self, x, clock=time.time: x * clock(),
    "inside a comprehension": lambda self, x: [each * time.time() for each in x],
    "print": lambda self, x: print(x) or x,
}


@pytest.mark.parametrize("name", IMPURE)
def test_code_that_depends_on_more_than_its_tensors_fails_the_proof(name):
    module = users.Plain(spaces.Box(0, 1, (3,)))
    module.net.__class__ = type("Clocked", (nn.Sequential,), {"clocked": IMPURE["clock"]})
    prove(users.Plain.forward, module)
    with pytest.raises(ImpureError):
        prove(IMPURE[name], module)


@pytest.mark.parametrize("seed", range(3))
def test_a_recorded_loop_has_the_outputs_and_gradients_of_the_loop_itself(seed):
    def function(x, h, starts):
        x, h = (each.detach().requires_grad_() for each in (x, h))
        output, state, stats = Core.unroll(core, x, (h, h.sin()), starts)
        loss = (output * x[..., :1]).sum() * (seed != 1) + state[1].square().sum() + stats["spikes/layer_0"].mean()
        gradients = torch.autograd.grad(loss, [x, h, *core.parameters()], allow_unused=True)
        return output.detach(), [part.detach() for part in state], gradients

    torch.manual_seed(seed)
    core = users.Spiking(3)
    first, second = (
        (torch.randn(3 + 4 * seed, 4, 3), torch.randn(4, 5), torch.rand(3 + 4 * seed, 4) < 0.3) for _ in "12"
    )
    plan = plan_of(function, first)
    torch.testing.assert_close(plan.result, function(*first))
    torch.testing.assert_close(replayed(plan, *second), function(*second))
