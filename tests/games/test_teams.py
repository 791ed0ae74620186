"""Who shares what: a policy for each agent, ids, boards, and teams of another size."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3
from torch import nn

from sb3_stateful import MADDPG, MAPPO, MATD3, BoardExtractor, FeedForwardPolicy, RecurrentPolicy, SpikingPolicy
from sb3_stateful.export import export_onnx
from tests.algorithms import ALGORITHMS, tiny
from tests.maddpg.games import Game, Mixed, box, play, vectorised

each_algorithm = pytest.mark.parametrize("algorithm", [MAPPO, MADDPG, MATD3])
SMALL = {"net_arch": [8]}


def reloaded(model, env=None):
    model.save(file := io.BytesIO())
    return type(model).load(file, env, device="cpu")


def moves_of(model, game):
    play(model, game, 1)
    return [{agent: np.asarray(action).tolist() for agent, action in step.items()} for step in game.played]


@each_algorithm
def test_a_spiking_agent_plays_beside_a_recurrent_one(algorithm):
    policies = {"mover": "SpikingPolicy", "chooser": RecurrentPolicy, "dialler": "MlpPolicy"}
    options = SMALL | {"mover": {"encoder": "direct"}, "chooser": {"core": "lstm", "normalize_observations": True}}
    settings = ALGORITHMS[algorithm] | {"share_parameters": True, "target_firing_rate": 0.2, "seed": 0}
    model = algorithm(policies, vectorised(Mixed, 2), policy_kwargs=options, **settings)
    before = [nn.utils.parameters_to_vector(policy.parameters()) for policy in model.policy.groups]
    groups = model.learn(32).policy.groups
    assert list(map(type, groups)) == [SpikingPolicy, RecurrentPolicy, FeedForwardPolicy]
    assert type(groups[1].actor_core).__name__ == "LSTMCore"
    after = [nn.utils.parameters_to_vector(policy.parameters()) for policy in groups]
    assert not any(map(torch.equal, before, after))
    assert moves_of(reloaded(model), Mixed()) == moves_of(model, Mixed())


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ({"a": "MlpPolicy"}, {}, "none for 'b'"),
        ({"a": "MlpPolicy", "c": "MlpPolicy"}, {}, "no agent 'c'"),
        ("MlpPolicy", {"policy_kwargs": {"a": SMALL, "c": SMALL}}, "no agent 'c'"),
        ("MlpPolicy", {"policy_kwargs": {"a": SMALL}, "share_parameters": [["a", "b"]]}, "other policy_kwargs"),
        ({"a": "MlpPolicy", "b": "SpikingPolicy"}, {"share_parameters": True}, "finds no two agents"),
    ],
)
def test_a_mistake_in_who_gets_which_policy_is_named(policy, settings, message):
    with pytest.raises(ValueError, match=message):
        MAPPO(policy, Game(), **settings)


def test_agents_with_the_same_spaces_share_where_their_names_form_no_group():
    go = Game(dict.fromkeys(["black_0", "white_0"], spaces.Discrete(2)))
    assert len(MAPPO("MlpPolicy", go, share_parameters=True).policy.groups) == 1
    tag = Game(dict.fromkeys(["hunter_0", "hunter_1", "prey_0"], spaces.Discrete(2)))
    assert [group.agents for group in MAPPO("MlpPolicy", tag, share_parameters=True).policy.layout] == [[0, 1], [2]]


class Places(Game):
    """All see the same, and each is paid for its own number. One actor that is not told who it is earns 1/3."""

    def __init__(self, n_agents=3):
        super().__init__({f"agent_{index}": spaces.Discrete(3) for index in range(n_agents)}, length=1)

    def observe(self, agent):
        return np.ones(3)

    def rewards(self, actions):
        return {agent: float(action == int(agent[-1])) for agent, action in actions.items()}


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG])
@pytest.mark.slow
def test_agents_that_share_an_actor_learn_to_act_apart_and_export_so(algorithm, tmp_path):
    settings = {"n_steps": 16, "batch_size": 32} if algorithm is MAPPO else {"train_freq": 1, "learning_starts": 64}
    model = algorithm("MlpPolicy", vectorised(Places, 2), share_parameters=True, seed=0, **settings).learn(600)
    assert moves_of(model, Places()) == [{"agent_0": 0, "agent_1": 1, "agent_2": 2}]
    ones = np.ones((1, 3), np.float32)
    assert model.policy.evaluate_sequence(ones[None], agent="agent_1").distribution.mode().item() == 1
    assert model.agent_actor("agent_1").step(torch.tensor(ones), ())[0].argmax() == 1
    export_onnx(model, tmp_path / "actor.onnx", agent="agent_2")
    inputs = {"obs": ones, "episode_start": np.ones(1, bool), "state": ones[:, :0]}
    assert onnxruntime.InferenceSession(tmp_path / "actor.onnx").run(None, inputs)[0] == 2


def crowd(n_agents, **options):
    return Game({f"agent_{index}": box(2) for index in range(n_agents)} | {"boss": spaces.Discrete(2)}, **options)


def first_moves(model, observations):
    return model.predict_agents(observations, deterministic=True)[0]


@each_algorithm
@pytest.mark.parametrize("n_agents", [2, 5])
def test_a_team_that_shares_its_actor_loads_into_another_size_acts_alike_and_learns(algorithm, n_agents):
    options = {"normalize_observations": True}
    model = tiny(algorithm, vectorised(lambda: crowd(3), 2), policy_kwargs=options, share_parameters=True).learn(32)
    loaded = reloaded(model, crowd(n_agents))
    observations, _ = crowd(2).reset(seed=0)
    ours, theirs = (first_moves(each, observations) for each in (model, loaded))
    assert all(np.allclose(ours[agent], theirs[agent], atol=1e-6) for agent in observations)
    assert len(loaded.agents) == n_agents + 1 and loaded.learn(32)._n_updates > model._n_updates
    assert reloaded(loaded).agents == loaded.agents


class Flock(Game):
    """Each sees itself, and a row for each of the others."""

    def __init__(self, n_agents):
        super().__init__({f"bird_{index}": spaces.Discrete(9) for index in range(n_agents)})

    def observation_space(self, agent):
        return spaces.Dict(others=spaces.Box(-9, 9, (len(self.possible_agents) - 1, 2)), own=box(3, -9, 9))

    def _show(self, acted):
        observations, infos = super()._show(acted)
        rows = len(self.possible_agents) - 1, 2
        return {a: {"others": np.full(rows, x[:2]), "own": x + 2} for a, x in observations.items()}, infos


def test_entities_let_the_observation_grow_with_the_team():
    options = {"entities": "others", "normalize_observations": True}
    model = MAPPO("MlpPolicy", Flock(3), share_parameters=True, policy_kwargs=options, n_steps=16).learn(32)
    loaded = reloaded(model, Flock(6))
    old, new = (each.policy.groups[0] for each in (model, loaded))
    assert torch.equal(old.action_net.weight, new.action_net.weight)
    assert torch.equal(old.normalizer.sets[0].mean, new.normalizer.sets[0].mean)
    assert torch.equal(old.normalizer.parts[0].mean[4:7], new.normalizer.parts[0].mean[10:13])
    assert loaded.learn(16)._n_updates > model._n_updates


@pytest.mark.parametrize(
    ("shares", "env", "message"),
    [(False, crowd(4), "no group that shares"), (True, crowd(4, sizes={"agent_3": 5}), "'agent_3' has other spaces")],
)
def test_a_team_that_does_not_fit_is_named(shares, env, message):
    with pytest.raises(ValueError, match=message):
        reloaded(tiny(MAPPO, crowd(3), share_parameters=shares), env)


def test_a_board_gets_one_small_cnn_in_the_actor_and_one_in_the_critic():
    model = MAPPO.recommended("MlpPolicy", tictactoe_v3.env, 2, n_steps=8, centralized_critic=True).learn(16)
    (policy,) = model.policy.groups
    for extractor in (policy.pi_features_extractor, policy.vf_features_extractor):
        assert sum(isinstance(part, BoardExtractor) for part in extractor.modules()) == 1
    assert model.logger.name_to_value["train/replay_error"] < 1e-5


def test_the_extractors_options_go_to_the_one_that_recommended_chooses():
    options = {"features_extractor_kwargs": {"channels": 5}}
    model = MAPPO.recommended("MlpPolicy", tictactoe_v3.env, 1, policy_kwargs=options)
    assert {part.out_channels for part in model.policy.modules() if isinstance(part, nn.Conv2d)} == {5}


@pytest.mark.parametrize(("shape", "axis"), [((6, 7, 2), 2), ((8, 8, 111), 2), ((17, 9, 9), 0), ((2, 6, 7), 0)])
def test_a_stone_on_any_plane_reaches_only_the_cells_near_it(shape, axis):
    extractor = BoardExtractor(spaces.MultiBinary(shape), channels=8)
    boards = torch.zeros(2, *shape)
    boards[1].movedim(axis, 0)[-1, 0, 0] = 1
    empty, played = extractor(boards).view(2, *np.delete(shape, axis), 8)
    assert (empty != played).any(2).nonzero().max(0).values.tolist() == [3, 3]


@each_algorithm
def test_recommended_takes_any_game_and_a_policy_for_each_agent(algorithm):
    policies = {"mover": "MlpPolicy", "chooser": "SpikingPolicy", "dialler": "RecurrentPolicy"}
    settings = {"n_steps": 8} if algorithm is MAPPO else {"learning_starts": 16, "batch_size": 16}
    options = {"mover": {"net_arch": [5]}}
    model = algorithm.recommended(policies, Mixed, 2, env_kwargs={"length": 4}, policy_kwargs=options, **settings)
    mover, chooser, _ = model.learn(64).policy.groups
    assert mover.action_net.in_features == 5 and type(chooser.actor_core.encoder).__name__ == "DirectEncoder"
    assert model._n_updates and not algorithm.recommended("MlpPolicy", "CartPole-v1", 2).share_parameters
