"""Opening a file runs none of its code. Each call that is planted here only makes an empty file."""

import base64
import io
import json
import os
import pickle
import sys
import zipfile
from functools import partial

import cloudpickle
import numpy as np
import pytest
import snntorch as snn
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_stateful import MATD3, RecurrentPolicy, StatefulPPO, StatefulSAC, _unpickling
from sb3_stateful.cores import SnnTorchCore
from tests.algorithms import tiny
from tests.envs import Noise, Recall
from tests.fixtures.models import CASES, FOLDER, snntorch_net
from tests.processes import run_script
from tests.training import logged, weights

pytestmark = pytest.mark.filterwarnings("ignore:The spiking layer")


def touch(path):
    open(path, "w").close()


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "ran"


def entry(value):
    return {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}


def saved(model, **options):
    model.save(file := io.BytesIO(), **options)
    return file


def members_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


def by_torch(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def with_a_call_in_each_place(file, call):
    """Yield the name of a place, and a file that has the call there."""
    members = members_of(file)
    data = json.loads(members["data"])
    for name in [*data.keys() - {"_algorithm", "_config"}, "new"]:
        yield name, zipped(members | {"data": json.dumps(data | {name: entry(call)})})
    for name in data.get("_config", ()):
        yield name, zipped(members | {"data": json.dumps(data | {"_config": data["_config"] | {name: entry(call)}})})
    for name in [*(name for name in members if name.endswith(".pth")), "new.pth"]:
        yield name, zipped(members | {name: by_torch(call)})


@pytest.mark.parametrize("algorithm", [StatefulPPO, MATD3])
def test_a_call_anywhere_in_a_model_is_refused_by_name_and_runs_only_if_trusted(algorithm, mark):
    model = tiny(algorithm)
    files = dict(with_a_call_in_each_place(saved(model), Call(touch, str(mark))))
    assert len(files) > 40
    for name, file in files.items():
        with pytest.raises(ValueError, match=f"{name}.*trusted=True"):
            algorithm.load(file)
        if name not in ("policy_kwargs", "action_noise"):  # It has its own of these.
            with pytest.raises(ValueError, match=f"{name}.*trusted=True"):
                model.set_parameters(file)
    assert not mark.exists()
    model.set_parameters(files["new"], trusted=True)
    mark.unlink()
    algorithm.load(files["new"], trusted=True)
    assert mark.exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "stock-recurrent", "maddpg", "2-sac"])
def test_no_call_in_an_earlier_format_runs(name, mark):
    opened, refusals = set(), {}
    for place, file in with_a_call_in_each_place(FOLDER / f"{name}.zip", Call(touch, str(mark))):
        try:
            (StatefulPPO if "stock" in name else CASES[name].algorithm).load(file)
            opened.add(place)
        except ValueError as error:
            refusals[place] = str(error)
    assert all(place in message and "trusted=True" in message for place, message in refusals.items())
    schedules = {"learning_rate", "clip_range", "clip_range_vf", "ent_coef", "target_firing_rate"}
    assert not mark.exists() and opened <= schedules | {"lr_schedule", "_last_lstm_states", "_mid_step"}


def test_a_call_in_a_policy_or_a_replay_buffer_is_refused(mark):
    call = Call(touch, str(mark))
    model = tiny(StatefulSAC).learn(8)
    model.policy.save(policy := io.BytesIO())
    policy.seek(0)
    policy = io.BytesIO(by_torch(torch.load(policy, weights_only=False) | {"more": call}))
    model.save_replay_buffer(replay := io.BytesIO())
    replay.seek(0)
    arrays = dict(np.load(replay))
    np.savez(replay := io.BytesIO(), **arrays, more=np.array([call]))
    for load in (partial(RecurrentPolicy.load, policy), partial(model.load_replay_buffer, replay)):
        with pytest.raises(ValueError, match="trusted=True"):
            load()
        with pytest.raises(ValueError, match="another kind of file"):
            load.func(io.BytesIO(pickle.dumps(call)))
        assert not mark.exists()
        load(trusted=True)
        mark.unlink()


class Touches(nn.Module):
    def __init__(self, path):
        touch(path)


def test_what_a_file_may_name_it_may_not_call_or_change(mark):
    path = str(mark)
    rebuild = torch._tensor._rebuild_from_type_v2
    pickles = [
        *map(pickle.dumps, [Call(touch, path), Call(Touches, path), Call(os.mkdir, path)]),
        pickle.dumps(Call(rebuild, touch, torch.Tensor, (path,), {})),
        pickle.dumps(Call(rebuild, rebuild, torch.Tensor, (partial(touch, path), torch.Tensor, (), {}), {})),
        pickle.dumps(Call(torch.storage._load_from_bytes, by_torch(Call(touch, path)))),
        pickle.dumps(Call(getattr, nn.Identity(), "__class__")),
        pickle.dumps(torch.fx.GraphModule),
        f"(V{path}\ni{__name__}\nTouches\n.".encode(),  # The oldest way to call a class
        b"ctorch.nn\nIdentity\n(N(Vforward\nNdtb.",  # It would set Identity.forward to None.
        b"cthis\ns\n.",  # Importing that module prints.
    ]
    for data in pickles:
        with pytest.raises(pickle.UnpicklingError):
            _unpickling.loads(data, given=[touch])
    assert not mark.exists() and nn.Identity.forward and "this" not in sys.modules


def test_the_text_of_a_file_imports_nothing():
    members = members_of(saved(tiny(StatefulPPO)))
    data = json.dumps(json.loads(members["data"]) | {"env": "this:CartPole-v1"})
    assert StatefulPPO.load(zipped(members | {"data": data})).env is None and "this" not in sys.modules


SCRIPT = """
from stable_baselines3.common.torch_layers import FlattenExtractor
from sb3_stateful import StatefulPPO
from sb3_stateful.cores import SnnTorchCore
import snntorch, torch
{definitions}
{use}
"""
DEFINITIONS = """
class Doubled(FlattenExtractor):
    def forward(self, obs):
        return 2 * obs

def net(size):
    return torch.nn.Sequential(torch.nn.Linear(size, 4), snntorch.Leaky(0.5, init_hidden=True))
"""
SAVE = """
options = dict(features_extractor_class=Doubled, core=SnnTorchCore, core_kwargs=dict(net=net))
StatefulPPO("SpikingPolicy", "CartPole-v1", policy_kwargs=options).save("model")
"""
LOAD = """
try:
    extractor = StatefulPPO.load("model").policy.features_extractor
    print(type(extractor) is Doubled)
except ValueError as error:
    print(error, StatefulPPO.load("model", trusted=True).policy.features_extractor(1))
"""


@pytest.mark.slow
def test_a_class_and_a_function_of_the_main_script_are_found_by_name_or_else_need_trust(tmp_path):
    def run(definitions, use):
        return run_script(SCRIPT.format(definitions=definitions, use=use), tmp_path)

    run(DEFINITIONS, SAVE)
    assert run(DEFINITIONS, LOAD) == "True"
    refusal = run("", LOAD)
    assert "'policy_kwargs'" in refusal and "__main__.Doubled" in refusal and refusal.endswith(". 2")


def test_classes_of_one_name_are_told_apart():
    def scaling(factor):
        return type("Scaling", (FlattenExtractor,), {"forward": lambda _, obs: factor * obs, "__module__": __name__})

    classes = scaling(2), scaling(3)
    for cls in classes:
        file = saved(tiny(StatefulPPO, policy_kwargs={"features_extractor_class": cls}))
        assert type(StatefulPPO.load(file).policy.features_extractor) is cls
    with pytest.raises(_unpickling.Refused, match="several classes"):
        _unpickling._module_class(__name__, "Scaling", None)


def test_a_function_of_another_module_must_be_passed_in():
    model = tiny(StatefulPPO, core="snntorch")
    file = saved(model)
    with pytest.raises(ValueError, match=r"'policy_kwargs'.*models\.snntorch_net.*trusted=True"):
        StatefulPPO.load(file)
    for given in ({"custom_objects": {"snntorch_net": snntorch_net}}, {"policy_kwargs": model.policy_kwargs}):
        assert weights(StatefulPPO.load(file, device="cpu", **given)).equal(weights(model))
    model.set_parameters(file)


def test_a_lambda_among_the_options_is_given_again_or_trusted():
    model = tiny(StatefulPPO, policy_kwargs={"activation_fn": lambda: nn.LeakyReLU(0.3)})
    file = saved(model)
    with pytest.raises(ValueError, match=r"'policy_kwargs'.*lambda.*trusted=True"):
        StatefulPPO.load(file)
    for given in ({"trusted": True}, {"policy_kwargs": model.policy_kwargs}):
        assert StatefulPPO.load(file, **given).policy.mlp_extractor.policy_net[1].negative_slope == 0.3


@pytest.mark.parametrize(
    "surrogate", [None, snn.surrogate.spike_rate_escape(2, 7), snn.surrogate.StraightThroughEstimator.apply]
)
def test_an_snntorch_network_itself_needs_no_trust(surrogate):
    net = nn.Sequential(nn.LazyLinear(4), snn.Leaky(0.5, spike_grad=surrogate, init_hidden=True))
    model = tiny(StatefulPPO, core="spiking", policy_kwargs={"core": SnnTorchCore, "core_kwargs": {"net": net}})
    model.policy.save(alone := io.BytesIO())
    loaded = StatefulPPO.load(saved(model), device="cpu")
    assert weights(loaded).equal(weights(model)) and type(model.policy).load(alone)
    if surrogate is not None and surrogate.__name__ == "inner":
        cells = loaded.policy_kwargs["core_kwargs"]["net"][1].spike_grad.__closure__
        assert [cell.cell_contents for cell in cells] == [2, 7]


@pytest.mark.parametrize("stock", [PPO, MaskablePPO, RecurrentPPO])
def test_ordinary_stock_files_need_no_trust(stock, tmp_path):
    options = {"activation_fn": partial(nn.LeakyReLU, 0.2), "optimizer_class": RMSpropTFLike}
    policy = "MlpLstmPolicy" if stock is RecurrentPPO else "MlpPolicy"
    model = stock(
        policy, Recall(strict=False), n_steps=8, batch_size=8, policy_kwargs=options, tensorboard_log=tmp_path
    )
    assert StatefulPPO.load(saved(model.learn(8)), Recall()).learn(16, resume=True).num_timesteps == 16


def test_an_earlier_file_whose_only_code_is_a_schedule_acts_and_asks_for_it_to_learn():
    stock = saved(PPO("MlpPolicy", Noise(), lambda remaining: remaining / 100, n_steps=8, batch_size=8))
    for file in (stock, saved(StatefulPPO.load(stock))):  # Saving it again loses nothing.
        model = StatefulPPO.load(file, Noise())
        assert model.predict(np.zeros(3))[0] in range(3)
        with pytest.raises(ValueError, match=r"learning_rate=\.\.\..*trusted=True"):
            model.learn(8)
        for given, rate in (({"learning_rate": 0.1}, 0.1), ({"trusted": True}, 0.005)):
            assert logged(StatefulPPO.load(file, Noise(), **given).learn(8), "train/learning_rate") == rate


def test_a_schedule_that_was_renamed_since_is_an_error_and_never_the_default():
    members = members_of(FOLDER / "lstm.zip")
    gone = {":serialized:": base64.b64encode(b"cmath\nrenamed\n.").decode()}
    file = zipped(members | {"data": json.dumps(json.loads(members["data"]) | {"learning_rate": gone})})
    with pytest.raises(ValueError, match="learning_rate as code"):
        StatefulPPO.load(file, CASES["lstm"].make_env(), trusted=True).learn(8)


def test_an_object_in_the_log_of_episodes_needs_no_trust():
    model = tiny(StatefulPPO, partial(Noise, length=3)).learn(16)
    model.ep_info_buffer[0]["ending"] = Call(touch)
    episode = StatefulPPO.load(saved(model)).ep_info_buffer[0]
    assert episode["l"] == 3 and "Call" in episode["ending"]
