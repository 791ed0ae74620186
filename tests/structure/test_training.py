from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common import evaluation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_stateful import (
    MADDPG,
    MAPPO,
    EvalCallback,
    MaskInObservation,
    MultiAgentEnv,
    PadSequences,
    PreviousActionReward,
    RecurrentPolicy,
    StatefulDQN,
    StatefulPPO,
    StatefulSAC,
    StatefulTD3,
    evaluate_agents,
    evaluate_policy,
)
from sb3_stateful.diagnostics import speed_report
from sb3_stateful.export import export_onnx, export_torch
from tests.algorithms import tiny
from tests.envs import Noise
from tests.structure.tasks import STRUCTURE, AnyActions, Archery, Shop, Table, TwoShops
from tests.training import assert_close, in_torch, weights

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 2, "seed": 0}
DEPENDS_ON = {"depends_on": STRUCTURE["depends_on"]}


def on_shop(env=Shop, policy="MlpPolicy", **overrides):
    making = {"n_envs": 2} if callable(env) else {}
    return StatefulPPO.recommended(policy, env, policy_kwargs=STRUCTURE, **making | SMALL | overrides)


def replay_error(model):
    return model.logger.name_to_value["train/replay_error"]


@pytest.mark.parametrize(
    ("policy", "masks"),
    [("MlpPolicy", "method"), ("RecurrentPolicy", "info"), ("SpikingPolicy", "observation"), ("MlpPolicy", None)],
)
@pytest.mark.filterwarnings("error")
@pytest.mark.compiled
def test_it_trains_compiled_as_in_torch_and_plays_legally_from_its_file(policy, masks, tmp_path):
    make = partial(Shop, masks=masks)
    model = on_shop(make, policy).learn(48)
    assert replay_error(model) < 1e-5
    report = speed_report(model)
    assert all(report.compiled.values()) and not report.in_torch
    assert_close(weights(model), weights(in_torch(on_shop(make, policy)).learn(48)), 1e-3)
    model.save(tmp_path / "model")
    loaded = StatefulPPO.load(tmp_path / "model")
    assert (
        evaluate_policy(loaded, make(), 3, deterministic=False, return_episode_rewards=True, warn=False)[1] == [5] * 3
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: on_shop(gym.vector.SyncVectorEnv([partial(Shop, masks="info")] * 2)),
        lambda: on_shop(gym.vector.SyncVectorEnv([Shop] * 2)),
        lambda: on_shop(n_workers=1),
        lambda: on_shop(vec_env_cls=partial(SubprocVecEnv, start_method="fork")),
        lambda: on_shop(wrapper_class=PreviousActionReward),
        lambda: on_shop(wrapper_class=partial(MaskInObservation, **DEPENDS_ON)),
        lambda: on_shop().with_memory(core_kwargs={"hidden_size": 4}),
    ],
)
def test_every_kind_of_env_carries_the_actions_and_the_masks(make):
    model = make().learn(32)
    assert replay_error(model) < 1e-5
    assert np.isfinite(evaluate_policy(model, model.get_env(), 2, warn=False)[0])
    model.get_env().close()


def test_sb3s_own_evaluation_plays_the_actions():
    model = on_shop(partial(Shop, masks="observation"))
    assert evaluation.evaluate_policy(model, model.get_env(), 2, return_episode_rewards=True)[1] == [5, 5]


@pytest.mark.parametrize(
    ("sizes", "masks", "options"),
    [((3, 4), "method", {}), ((2, 3, 2), "observation", {}), ((2, 2), "observation", {"depends_on": {1: 0}})],
)
@pytest.mark.compiled
def test_only_the_combinations_in_a_table_are_played_and_exported(sizes, masks, options, tmp_path):
    env = Table(sizes, masks)
    model = StatefulPPO("MlpPolicy", env, policy_kwargs=options, **SMALL).learn(64)
    assert replay_error(model) < 1e-5 and all(speed_report(model).compiled.values())
    export_torch(model, tmp_path / "actor")
    actor = torch.export.load(tmp_path / "actor.pt2").module()
    for _ in range(20):
        obs, _ = env.reset()
        inputs = (
            [obs, True, np.zeros(0, np.float32), env.table]
            if masks == "method"
            else [obs["action_mask"], True, np.zeros(0, np.float32)]
        )
        assert env.table[tuple(actor(*(torch.tensor(each)[None] for each in inputs))[0][0])]


def test_stock_recurrent_ppo_obeys_a_table_in_the_observation():
    options = {"depends_on": {1: 0}, "lstm_hidden_size": 4}
    env = Table(masks="observation")
    assert RecurrentPPO(RecurrentPolicy, env, policy_kwargs=options, **SMALL).learn(32) and len(env.actions) == 32


def test_a_model_loads_onto_more_rows_and_gives_the_same_rows_the_same_chances(tmp_path):
    model = on_shop(policy="RecurrentPolicy").learn(32)
    model.save(tmp_path / "model")
    larger = StatefulPPO.load(tmp_path / "model", make_vec_env(partial(Shop, 9), 2), force_reset=False)
    obs = {key: part[None, None] for key, part in Shop().reset(seed=0)[0].items()}
    padded = obs | {
        key: np.concatenate([obs[key], np.zeros_like(obs[key][:, :, [0] * 5])], 2) for key in ("jobs", "present")
    }
    before = model.policy.evaluate_sequence(obs, action_masks={"job": np.ones((1, 1, 4))})
    after = larger.policy.evaluate_sequence(padded, action_masks={"job": np.ones((1, 1, 9))})
    assert_close(after.distribution.probs[..., :4], before.distribution.probs[..., :4])
    assert_close(after.values, before.values)
    assert replay_error(larger.learn(32, reset_num_timesteps=False)) < 1e-5
    with pytest.raises(ValueError, match=r"another number of rows.*load\(path, env\)"):
        evaluate_policy(model, Shop(9))
    with pytest.raises(ValueError, match="do not match"):
        StatefulPPO.load(tmp_path / "model", PreviousActionReward(Shop(9)))


def test_vec_normalize_may_not_scale_a_set():
    with pytest.raises(ValueError, match="their order would matter"):
        on_shop(VecNormalize(make_vec_env(Shop, 2), norm_obs_keys=["jobs"])).learn(16)


def test_an_extra_loss_gets_the_actions_in_their_structure_with_the_rollouts_probabilities():
    seen = []

    class Watching(StatefulPPO):
        def extra_loss(self, batch, output):
            seen.append((batch.actions, output.log_prob.detach()))

    model = Watching("MlpPolicy", Shop(), policy_kwargs=STRUCTURE, **SMALL).learn(8)
    actions, log_prob = seen[0]
    assert actions["more"][0].shape == (1, 8, 2) and actions["machine"].min() >= 1
    assert_close(log_prob.flatten().sort().values, torch.tensor(model.rollout_buffer.log_probs).flatten().sort().values)


@pytest.mark.parametrize(("policy", "masks"), [("RecurrentPolicy", "info"), ("MlpPolicy", "observation")])
def test_mappo_plays_tables_and_sets_beside_a_random_player(policy, masks, tmp_path):
    def make():
        return MultiAgentEnv(TwoShops(masks), **DEPENDS_ON)

    options = {"entities": STRUCTURE["entities"], "points_at": STRUCTURE["points_at"], "normalize_observations": True}
    model = MAPPO(policy, make_vec_env(make, 2), share_parameters=True, policy_kwargs=options, **SMALL).learn(48)
    assert replay_error(model) < 1e-5
    assert all(2 < each.mean.mean() < 4 for each in model.policy.groups[0].normalizer.sets)
    model.save(tmp_path / "model")
    loaded = MAPPO.load(tmp_path / "model")
    assert set(evaluate_agents(loaded, make(), 2)) == {"shop_0", "shop_1"}
    game = TwoShops(masks)
    game.step(loaded.predict_agents(*game.reset(seed=0))[0])
    for shop in (with_all := make()).parallel_env.shops.values():
        shop._observe = partial(_all_present, shop)
    assert len(evaluate_agents(loaded, with_all, 6, fixed_agents={"shop_1": "random"})["shop_1"]) == 6
    export_torch(loaded, tmp_path / "actor", agent="shop_0")


def _all_present(shop):
    """A random player goes by the mask alone."""
    observed = Shop._observe(shop)
    shop.present[:] = True
    return observed


def test_a_bare_game_gets_the_policys_depends_on_and_a_wrapped_one_asks_for_it():
    model = MAPPO("MlpPolicy", TwoShops(), policy_kwargs=STRUCTURE, **SMALL)
    model.learn(8, EvalCallback(TwoShops(), eval_freq=4, n_eval_episodes=1, verbose=0))
    assert len(evaluate_agents(model, TwoShops(), 2)["shop_0"]) == 2
    with pytest.raises(ValueError, match=r"'shop_0'.*'machine'.*MultiAgentEnv"):
        MAPPO("MlpPolicy", MultiAgentEnv(TwoShops()), policy_kwargs=STRUCTURE, **SMALL).learn(8)


def with_flat_mask():
    env = Shop(masks=None)
    env.action_masks = lambda: np.ones(11, bool)
    return env


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (with_flat_mask, {}, "must have the structure of the action, but is one array"),
        (lambda: gym.wrappers.FrameStackObservation(Shop(masks="observation"), 4), DEPENDS_ON, "Frames are stacked"),
        (lambda: MaskInObservation(Shop(3), **DEPENDS_ON), {"depends_on": {"job": "machine"}}, "'machine'.*depends_on"),
        (lambda: PadSequences(Noise(spaces.Sequence(spaces.Discrete(2))), 99), {"entities": "observation"}, "_present"),
        (lambda: AnyActions(action_space=spaces.Tuple([spaces.Box(0, 5, (1,), int)])), {}, "gives no integers"),
    ],
)
def test_what_could_be_misread_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        StatefulPPO("MlpPolicy", make(), policy_kwargs=options, **SMALL).learn(8)


BOXES = spaces.Dict(a=spaces.Box(0, 5, (2,)), b=spaces.Tuple([spaces.Box(-3, -1, (1, 2))]))
CHOICES = spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiBinary(2)])


@pytest.mark.parametrize(("algorithm", "space"), [(StatefulSAC, BOXES), (StatefulTD3, BOXES), (MADDPG, CHOICES)])
def test_an_off_policy_algorithm_takes_the_parts_that_its_method_allows(algorithm, space):
    settings = {"learning_starts": 8, "batch_size": 8, "buffer_size": 100, "policy_kwargs": {"net_arch": [8]}}
    env = AnyActions(action_space=space)
    model = algorithm("MlpPolicy", env, **settings).learn(16)
    assert model._n_updates and model.predict(env.reset()[0])[0] in space


@pytest.mark.parametrize("algorithm", [StatefulSAC, StatefulDQN, MADDPG])
def test_the_others_name_the_algorithm_for_mixed_actions(algorithm):
    with pytest.raises(ValueError, match="StatefulPPO"):
        algorithm("MlpPolicy", Shop(masks=None))


def test_maddpg_names_the_algorithm_for_a_table():
    with pytest.raises(ValueError, match=r"cannot obey a table\. Use StatefulPPO"):
        MADDPG("MlpPolicy", Table(), buffer_size=100).learn(8)


def test_dqn_reads_sets_but_does_not_pick_rows():
    env = partial(Noise, Shop().observation_space)
    options = {"entities": {"jobs": "present"}}
    assert tiny(StatefulDQN, env, policy_kwargs=options).learn(24)._n_updates
    with pytest.raises(ValueError, match=r"points_at.*StatefulPPO"):
        tiny(StatefulDQN, env, policy_kwargs=options | {"points_at": "jobs"})


@pytest.mark.slow
def test_onnx_takes_a_mask_and_gives_an_action_for_each_part(tmp_path):
    model = on_shop().learn(16)
    export_onnx(model, tmp_path / "actor")
    session = onnxruntime.InferenceSession(tmp_path / "actor.onnx")
    assert [each.name for each in session.get_inputs()][-3:] == [
        f"action_mask/{x}" for x in ("job", "machine", "more/1")
    ]
    assert [each.name for each in session.get_outputs()][:-1] == [
        f"action/{x}" for x in ("job", "machine", "more/0", "more/1")
    ]


@pytest.mark.slow
def test_a_choice_and_its_parameter_are_recalled_and_onnx_plays_the_same(tmp_path):
    settings = {"n_steps": 32, "batch_size": 128, "policy_kwargs": {"depends_on": {"range": "target"}}, "seed": 0}
    model = StatefulPPO.recommended("RecurrentPolicy", Archery, **settings).learn(50_000)
    assert evaluate_policy(model, model.get_env(), 100)[0] > 0.85
    export_onnx(model, tmp_path / "actor")
    session = onnxruntime.InferenceSession(tmp_path / "actor.onnx")
    env = DummyVecEnv([Archery] * 8)
    obs, starts, ours = env.reset(), np.ones(8, bool), None
    state = np.zeros((8, session.get_inputs()[-1].shape[1]), np.float32)
    for _ in range(9):
        ranges, targets, state = session.run(
            ["action/range", "action/target", "next_state"], {"obs": obs, "episode_start": starts, "state": state}
        )
        actions, ours = model.predict(obs, ours, starts, deterministic=True)
        assert targets.tolist() == [action["target"] for action in actions]
        np.testing.assert_allclose(ranges, [action["range"] for action in actions], atol=1e-4)
        obs, _, starts, _ = env.step(actions)


@pytest.mark.parametrize("stack", [False, True])
def test_sequences_become_padded_rows(stack):
    item = spaces.Dict(kind=spaces.Discrete(2), size=spaces.Box(1, 2, (1,)))
    env = Noise(spaces.Dict(shop=spaces.Dict(jobs=spaces.Sequence(item, stack=stack)), time=spaces.Discrete(3)))
    jobs = {"kind": np.array([1, 0]), "size": np.float32([[1.5], [2]])}
    jobs = jobs if stack else ({"kind": 1, "size": [1.5]}, {"kind": 0, "size": [2]})
    obs = (padded := PadSequences(env, 3)).observation({"shop": {"jobs": jobs}, "time": 2})
    assert obs in padded.observation_space
    assert obs["shop/jobs"].tolist() == [[0, 1, 1.5], [1, 0, 2], [0, 0, 0]]
    assert obs["shop/jobs_present"].tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match="'shop/jobs' has 2 items, but max_length is 1"):
        PadSequences(env, {"shop/jobs": 1}).observation({"shop": {"jobs": jobs}, "time": 2})


def test_a_bare_sequence_that_is_often_empty_trains_a_head_that_picks_from_it():
    class Short(Noise):
        def _observe(self):
            return tuple(self.np_random.random((self.np_random.integers(3), 2), np.float32))

    env = PadSequences(Short(spaces.Sequence(spaces.Box(0, 1, (2,)))), 3)
    options = {"entities": {"observation": "observation_present"}, "points_at": "observation"}
    model = StatefulPPO.recommended("MlpPolicy", env, policy_kwargs=options, **SMALL).learn(32)
    assert replay_error(model) < 1e-5


@pytest.mark.parametrize("space", [spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Box(0, 1, (2,)), None)])
def test_an_observation_of_no_fixed_size_names_the_wrapper(space):
    for observed in (space, spaces.Dict(things=space)):
        with pytest.raises(ValueError, match="PadSequences"):
            StatefulPPO("MlpPolicy", Noise(observed))
