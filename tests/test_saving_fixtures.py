"""Files that a release saved must keep opening. A failure here calls for a conversion on load, not for new fixtures."""

import base64
import copy
import io
import json
import pickle
import re
import zipfile

import numpy as np
import pytest
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.save_util import load_from_zip_file
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful import MADDPG, MATD3, PopSANTD3Policy, RecurrentPolicy, StatefulPPO, StatefulSAC, StatefulTD3
from sb3_stateful.networks.popsan import SACActor
from sb3_stateful.networks.q_critic import q_value
from sb3_stateful.policies.team import TeamPolicy
from tests.devices import DEVICES
from tests.episodes import predicted
from tests.fixtures.make import as_rows
from tests.fixtures.models import CASES, FOLDER, Case, continuous, snntorch_net
from tests.test_architecture import PERMANENT_MODULES

CRITIC_VALUES = dict(np.load(FOLDER / "critic-values.npz"))
"""What the release of format 2 gave for `critic_values`: as loaded, and after one `step_on_sines`."""


def loaded(name, env=None, **options):
    needs = {"snntorch": {"custom_objects": {"snntorch_net": snntorch_net}}, "matd3-shared": {"trusted": True}}
    return CASES[name].algorithm.load(FOLDER / name, env, **{"device": "cpu"} | needs.get(name, {}) | options)


def recorded(name):
    steps = dict(np.load(FOLDER / f"{name}.npz"))
    keys = {key.removeprefix("obs/"): part for key, part in steps.items() if key.startswith("obs/")}
    return keys or steps["obs"], steps["starts"], steps["actions"]


def assert_gives_recorded_actions(model, name):
    obs, starts, expected = recorded(name)
    masks = np.ones((*starts.shape, 6), bool) if name == "info-masked" else None
    actions = predicted(model, obs, starts, masks)
    actions = np.array([as_rows(model, step) for step in actions])
    game = getattr(model, "game", None)
    if game is not None and not game.is_solo:  # The columns of an agent that does not act mean nothing.
        acting = game.observe(np.concatenate(obs)).acting.reshape(*starts.shape, -1)
        actions = np.where(acting.repeat([each.actions.size for each in game.team.members], 2), actions, expected)
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    assert len(np.unique(actions, axis=0)) > 1 or name == "2-mappo"  # That one is kept for its turns and snapshots.


@pytest.mark.filterwarnings("ignore:The replay buffer is empty", "error:The saved value is kept")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_released_model_gives_its_recorded_actions_and_trains_on(name, device):
    model = loaded(name, CASES[name].make_env(), device=device)
    assert_gives_recorded_actions(model, name)
    updates = model._n_updates
    refill = max(model.learning_starts, model.batch_size) if hasattr(model, "replay_buffer") else 0
    assert model.learn(refill + 16, reset_num_timesteps=False)._n_updates > updates
    assert all(each.isfinite().all() for each in model.policy.parameters())


def q_values(model):
    """Each agent's critics and then its targets, on two windows of the replay. The normaliser takes those in first."""
    learners = model._learners
    batch = learners.normalized(model.replay_buffer.batch_at(np.array([0, 1]), np.array([2, 9]), model._sampling()))
    now = batch.now
    actions = learners.critic_actions(now, now.encoded[now.burn_in :])
    by_agent = []
    for group, view, taken in zip(learners.groups, learners.views(now), actions, strict=True):
        critics = group.recall(group.policy, now, view) + group.recall(group.policy.target.policy, now, view)
        values = torch.stack([q_value(*critic, taken) for critic in critics]) * (group.weights(batch) > 0)
        by_agent += values.chunk(len(group.agents), 2)
    return torch.stack(by_agent).flatten()


def first_values(policy, rows):
    n_rows = len(tree_leaves(rows)[0])
    starts = torch.ones(1, n_rows, dtype=torch.bool)
    return policy.unroll(tree_map(torch.as_tensor, rows), policy.initial_state(n_rows), starts, None).values


@torch.no_grad()
def critic_values(model, name):
    """On policy, those of the first recorded step, by each group and then by each snapshot of it."""
    if hasattr(model, "replay_buffer"):
        return q_values(model)
    obs = tree_map(lambda part: part[0], recorded(name)[0])
    if model.game.is_solo:
        return first_values(model.policy, obs)
    teams = [model.policy.groups]
    for snapshot in model._snapshots.kept:
        teams.append(copy.deepcopy(teams[0]))
        snapshot.load_into(teams[-1])
    observed = model.game.observe(obs)
    own = (group.observations(observed.observations) for group in model.policy.layout)
    rows = [model.acting.rows(index, each, observed) for index, each in enumerate(own)]
    return torch.cat([first_values(*pair) for team in teams for pair in zip(team, rows, strict=True)])


def step_on_sines(model):
    """Each weight's step depends only on itself and its moments, whatever it is called and wherever it lies."""
    for optimizer in model._optimizers().values():
        for group in optimizer.param_groups:
            group["lr"] = 0.02
            for weight in group["params"]:
                weight.grad = 0.01 * weight.detach().sin()
        optimizer.step()


@pytest.mark.parametrize("name", CRITIC_VALUES)
def test_a_released_model_keeps_its_critics_targets_snapshots_replay_and_moments(name):
    model = loaded(name)
    np.testing.assert_allclose(critic_values(model, name), CRITIC_VALUES[name][0], atol=1e-4)
    step_on_sines(model)
    np.testing.assert_allclose(critic_values(model, name), CRITIC_VALUES[name][1], atol=1e-4)


@pytest.mark.parametrize("name", ["lstm", "maddpg", "2-dqn", "2-mappo", "3-dqn", "3-mappo"])
def test_a_released_model_has_no_attribute_that_a_new_one_lacks(name):
    new = CASES[name].trained()
    assert vars(loaded(name)).keys() <= vars(new).keys()


@pytest.mark.parametrize("name", ["2-team-spiking", "2-dqn", "2-mappo-mixed"])
def test_set_parameters_takes_a_released_file(name):
    model = CASES[name].built()
    model.set_parameters(FOLDER / name)
    assert_gives_recorded_actions(model, name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("2-dqn", {"net_arch": [3]}),
        ("2-team-spiking", {"net_arch": {"qf": [4, 4]}}),
        ("2-sac-assorted", {"net_arch": {"pi": [64], "qf": [4]}}),  # A new model gives its small image statistics.
        ("2-mappo-solo", {"net_arch": {"pi": [4], "vf": []}}),  # A new model gives its one-hots none.
    ],
)
def test_set_parameters_refuses_a_released_file_of_another_network(name, changes):
    model = CASES[name]._replace(policy_kwargs=CASES[name].policy_kwargs | changes).built()
    with pytest.raises(ValueError, match="another network"):
        model.set_parameters(FOLDER / name)


@pytest.mark.parametrize("name", ["matd3", "2-team", "2-dqn", "2-sac"])
def test_a_released_replay_buffer_keeps_its_transitions_and_is_learned_from(name):
    model = loaded(name)
    model.load_replay_buffer(FOLDER / f"{name}-replay.pkl")
    replay = model.replay_buffer
    with np.load(FOLDER / f"{name}-replay.pkl") as released:
        acting = released["acting"]
        filled = slice(acting.shape[1])
        assert replay.size() == acting.any(2).sum() > 0
        envs, rows = np.indices(acting.shape[:2]).reshape(2, -1)
        encoded = replay.batch_at(envs, rows, model._sampling()._replace(window=None)).now.encoded
        np.testing.assert_equal(encoded.numpy().reshape(released["actions"].shape), released["actions"])
        np.testing.assert_equal(replay.rewards[:, filled], released["rewards"])
    model.set_logger(Logger(None, []))
    model.train(2, batch_size=16)
    assert all(each.isfinite().all() for each in model.policy.parameters())


@pytest.mark.parametrize("name", ["3-dqn", "3-team"])
def test_a_replay_buffer_of_format_3_keeps_every_column(name):
    model = loaded(name)
    model.load_replay_buffer(FOLDER / f"{name}-replay.pkl")
    with np.load(FOLDER / f"{name}-replay.pkl") as released:
        assert model.replay_buffer.size() == released["acting"].any(2).sum() > 0
        for column, values in model.replay_buffer._archived().items():
            np.testing.assert_equal(values[:, : released[column].shape[1]], released[column])


def test_settings_that_format_1_had_derived_follow_again_and_given_ones_stay():
    def settings(name, **changes):
        model = StatefulPPO.load(FOLDER / name, **changes)
        return model.bptt_steps, model.refresh_states

    assert settings("lstm", n_steps=64, batch_size=64) == (64, False)
    assert settings("lstm", custom_objects={"n_steps": 64, "batch_size": 64}) == (64, False)
    assert settings("lstm", bptt_steps=4) == (4, True)
    assert settings("gsde-keyed", n_steps=64, batch_size=64) == (4, True)
    assert settings("info-masked", n_steps=64, batch_size=64) == (64, True)


def saved_data(name):
    return load_from_zip_file(FOLDER / name, custom_objects={"env": None, "rollout_buffer": None})[0]


@pytest.mark.parametrize("name", ["info-masked", "2-sac", "2-mappo", "2-mappo-solo"])
def test_a_released_model_keeps_its_episodes_in_progress(name):
    data = saved_data(name)
    record = loaded(name).collector.record
    np.testing.assert_equal((record.observations, record.info_masks), (data["_last_obs"], data["_last_masks"]))
    state = [part.numpy() for part in tree_leaves(record.state)]
    np.testing.assert_equal(state, tree_leaves(data.get("_saved_state", data.get("_last_state")))[: len(state)])
    assert state[0].any()


def test_each_agent_of_a_released_team_keeps_its_memory_and_each_group_its_firing_weight():
    data = saved_data("2-team-spiking")
    model = loaded("2-team-spiking")
    pair, single = (each.actor for each in model.collector.record.state.groups)
    by_agent = [part[0::2] for part in pair] + [part[1::2] for part in pair] + list(single)
    np.testing.assert_equal([part.numpy() for part in by_agent], data["_last_state"])
    first, second, third = data["_firing_penalty_state"]["weight"]
    np.testing.assert_allclose(model._firing_penalty.weight, [(first + second) / 2, third])


@pytest.mark.slow
def test_an_env_and_a_replay_inside_a_released_file_go_on():
    model = MATD3.load(FOLDER / "matd3-shared", trusted=True)
    assert model.learn(4, reset_num_timesteps=False).replay_buffer.size() == 36


def test_a_team_of_format_1_keeps_its_statistics():
    mean, std, _ = saved_data("maddpg-keyed")["_saved_normalizer"]
    (key, scaling), *others = MADDPG.load(FOLDER / "maddpg-keyed").statistics.scalings().items()
    assert (key, scaling.limit, others) == ("far", 10, [])
    np.testing.assert_allclose([scaling.mean, scaling.std], [mean[-2:], std[-2:]], rtol=1e-6)


def test_a_bare_env_gets_the_statistics_of_a_released_model():
    data = saved_data("2-sac")
    mean, std, _ = data["_statistics"]["far"]
    env = StatefulSAC.load(FOLDER / "2-sac", CASES["2-sac"].make_env().venv).get_env()
    np.testing.assert_allclose(env.normalize_obs({"far": mean + std})["far"], 1, rtol=1e-6)
    assert env.obs_rms["far"].count == 32
    assert env.norm_reward and env.ret_rms.var == data["_returns"]["moments"].var


@pytest.mark.parametrize(
    ("policy_class", "file"),
    [
        (RecurrentPolicy, "shared-unmasked-policy"),
        (TeamPolicy, "matd3-shared-policy"),
        (TeamPolicy, "2-team-pruned-policy"),
        (TeamPolicy, "2-mappo-scaled-policy"),
        (RecurrentPolicy, "2-sac-assorted-policy"),
        (TeamPolicy, "3-team-policy"),
        (RecurrentPolicy, "3-matrix-policy"),
        (SACActor, "popsan-keyed-actor"),
    ],
)
def test_a_released_policy_that_was_saved_alone_gives_its_recorded_actions(policy_class, file):
    assert_gives_recorded_actions(policy_class.load(FOLDER / f"{file}.pth", "cpu"), file.rpartition("-")[0])


def modules_named_in(pickled):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

        def persistent_load(self, _):
            return torch.zeros(10**6).storage()

    Recorder(io.BytesIO(pickled)).load()
    return modules


FRESH = ("gsde-keyed", "snntorch", "popsan-sac", "2-team-spiking", "2-sac", "2-dqn", "2-mappo-scaled")
NEW_CASES = {name: CASES[name] for name in FRESH} | {"popsan-actor": Case(StatefulTD3, PopSANTD3Policy, continuous, {})}


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("name", NEW_CASES)
def test_a_file_names_only_permanent_modules_and_holds_no_code(name):
    """Code is pickled through cloudpickle's helpers, and opens only in the Python version that wrote it."""
    model = NEW_CASES[name].trained()
    model.save(whole := io.BytesIO())
    model.policy.save(alone := io.BytesIO())
    with zipfile.ZipFile(whole) as archive:
        pickles = list(map(base64.b64decode, re.findall(rb'":serialized:": "(.*?)"', archive.read("data"))))
    with zipfile.ZipFile(alone) as archive:
        pickles.append(archive.read("archive/data.pkl"))
    modules = set().union(*map(modules_named_in, pickles))
    assert any(module.startswith("gymnasium.spaces") for module in modules)
    ours = {module for module in modules if module.startswith(("sb3_stateful", "cloudpickle"))}
    assert ours <= {f"sb3_stateful.{module}" for module in PERMANENT_MODULES}


def test_a_file_holds_its_options_as_json():
    CASES["2-dqn"]._replace(settings={"gamma": 0.5}).built().save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        config = json.loads(archive.read("data"))["_config"]
    assert (config["gamma"], config["policy_kwargs"]) == (0.5, CASES["2-dqn"].policy_kwargs)
