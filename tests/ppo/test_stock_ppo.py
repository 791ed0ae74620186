"""StatefulPPO without memory, against PPO and MaskablePPO."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable import callbacks, evaluation
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from torch.nn.utils import prune

from sb3_stateful import FeedForwardPolicy, StatefulPPO
from sb3_stateful.masking.layout import MaskLayout
from tests.envs import Noise, Recall
from tests.episodes import predicted, random_episode
from tests.training import assert_close, collect, logged, weights

VECTOR, BOX, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 3, (2,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)
DISCRETE = {"discrete": spaces.Discrete(4), "multi": spaces.MultiDiscrete([2, 3]), "binary": spaces.MultiBinary(3)}
CASES = {
    **{name: ("MlpPolicy", VECTOR, space, {}) for name, space in DISCRETE.items()},
    "one-hot": ("MlpPolicy", spaces.MultiDiscrete([3, 4]), spaces.Discrete(4), {}),
    "image": ("CnnPolicy", IMAGE, spaces.Discrete(4), {"policy_kwargs": {"share_features_extractor": False}}),
    "dict": ("MultiInputPolicy", spaces.Dict(image=IMAGE, cell=spaces.Discrete(3)), spaces.Discrete(4), {}),
    "box": ("MlpPolicy", VECTOR, BOX, {"policy_kwargs": {"net_arch": {"pi": [5], "vf": [6, 7]}}}),
    "gsde": ("MlpPolicy", VECTOR, BOX, {"use_sde": True}),
}
PAIRS = [(PPO, name) for name in CASES] + [(MaskablePPO, name) for name in CASES if CASES[name][2] is not BOX]


class Masked(Noise):
    def action_masks(self):
        return np.concatenate([np.arange(size) != self.t % 3 for size in MaskLayout(self.action_space).sizes])


def build(algorithm, name, owner, **settings):
    policy, observations, actions, options = CASES[name]
    env = make_vec_env(partial(Masked if owner is MaskablePPO else Noise, observations, actions, truncates=True))
    return algorithm(policy, env, **{"n_steps": 20, "batch_size": 8, "n_epochs": 2, "seed": 0} | options | settings)


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize(("owner", "name"), [pair for pair in PAIRS if pair != (MaskablePPO, "binary")])
def test_a_seed_gives_its_weights_and_its_rollout_gives_its_update(owner, name):
    settings = {"ent_coef": 0.1, "learning_rate": 3e-3, "clip_range": 0.05, "device": "cpu"}
    ours, theirs = (build(algorithm, name, owner, **settings) for algorithm in (StatefulPPO, owner))
    before = weights(ours)
    assert torch.equal(before, weights(theirs))
    our_buffer, their_buffer = collect(ours), collect(theirs)
    for column in ("observations", "actions", "values", "log_probs", "advantages", "returns", "action_masks"):
        if (target := getattr(our_buffer, column)) is not None:
            for key in target if isinstance(target, dict) else [...]:
                target[key][:] = getattr(their_buffer, column)[key].reshape(target[key].shape)
    for model in (ours, theirs):
        np.random.seed(0)
        model.train()
    assert_close(weights(ours) - before, weights(theirs) - before, 5e-3)
    for key, value in theirs.logger.name_to_value.items():
        assert logged(ours, key) == pytest.approx(value, rel=2e-3, abs=1e-4), key


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize(("owner", "name"), PAIRS)
@pytest.mark.slow
def test_its_checkpoint_gives_its_actions_and_trains_on_with_its_moments(owner, name):
    theirs = build(owner, name, owner).learn(20)
    theirs.save(file := io.BytesIO())
    loaded, fresh = StatefulPPO.load(file, theirs.get_env()), build(StatefulPPO, name, owner, seed=1)
    fresh.set_parameters(file)
    obs, starts = random_episode(CASES[name][1], n_steps=10)
    masks = None
    if owner is MaskablePPO:
        sizes = MaskLayout(theirs.action_space).sizes
        masks = np.concatenate([np.arange(size) != np.random.randint(3, size=(10, 3, 1)) for size in sizes], 2)
    for ours in (loaded, fresh):
        np.testing.assert_allclose(
            predicted(ours, obs, starts, masks), predicted(theirs, obs, starts, masks), atol=1e-5
        )
        moments = [model.policy.optimizer.state[model.policy.value_net.weight]["exp_avg"] for model in (ours, theirs)]
        assert torch.equal(*moments)
    assert type(loaded.policy) is FeedForwardPolicy and (loaded.policy.masking > 0) == (owner is MaskablePPO)
    loaded.learn(20, reset_num_timesteps=False).save(file := io.BytesIO())
    assert StatefulPPO.load(file)._n_updates == 4


def test_maskable_ppos_two_logits_for_a_bit_give_the_same_probabilities():
    ours, theirs = (build(algorithm, "binary", MaskablePPO, batch_size=10) for algorithm in (StatefulPPO, MaskablePPO))
    ours.set_parameters(theirs.learn(40).get_parameters())
    obs, actions = torch.randn(5, 3).to(ours.device), torch.randint(2, (5, 3)).to(ours.device)
    masks = np.tile([True, True], (5, 3))
    results = (model.policy.evaluate_actions(obs, actions, action_masks=masks) for model in (ours, theirs))
    for our_result, their_result in zip(*results, strict=True):
        assert_close(our_result, their_result)


def test_only_what_is_left_out_takes_stock_ppos_default():
    stock, ours = PPO("MlpPolicy", Noise()), StatefulPPO("MlpPolicy", Noise())
    names = ["n_steps", "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda", "ent_coef", "max_grad_norm"]
    assert [getattr(ours, name) for name in names] == [getattr(stock, name) for name in names]
    given = StatefulPPO("MlpPolicy", Noise(), n_steps=128)
    assert (given.n_steps, given.batch_size, given.bptt_steps) == (128, 64, 1)
    with pytest.raises(ValueError, match="FeedForwardPolicy has no option 'lstm_hidden_size'"):
        StatefulPPO("MlpPolicy", Noise(), policy_kwargs={"lstm_hidden_size": 4})


def test_sb3_contribs_masker_evaluation_and_callback_work():
    def masked():
        return Monitor(ActionMasker(Recall("info"), lambda env: env.mask))

    callback = callbacks.MaskableEvalCallback(masked(), eval_freq=16, deterministic=False, verbose=0)
    model = StatefulPPO("MlpPolicy", masked(), n_steps=16, n_epochs=1).learn(32, callback)
    assert 0 <= callback.last_mean_reward <= 1
    assert evaluation.evaluate_policy(model, masked(), 5, False, return_episode_rewards=True)[1] == [4] * 5


def test_a_memoryless_policy_answers_the_calls_of_stock_ppos():
    ours, theirs = (
        build(algorithm, "box", PPO, batch_size=10, device="cpu").policy for algorithm in (StatefulPPO, PPO)
    )
    obs, actions = torch.randn(5, 3), torch.randn(5, 2)
    theirs.action_net.bias.data += 1
    ours.load_state_dict(theirs.state_dict())

    def answers(policy):
        distribution, acted = (
            policy.get_distribution(obs),
            (*policy(obs, deterministic=True), policy._predict(obs, True)),
        )
        return *policy.evaluate_actions(obs, actions), *acted, policy.predict_values(obs), distribution.entropy()

    for our_answer, their_answer in zip(answers(ours), answers(theirs), strict=True):
        assert_close(our_answer, their_answer)


def test_an_mlp_core_is_initialised_as_stock_ppos_layers_are():
    options = {"core": "mlp", "core_kwargs": {"hidden_size": 8}}
    policy = StatefulPPO("RecurrentPolicy", Noise(), policy_kwargs=options, device="cpu").policy
    for layer in (policy.actor_core.net[0], policy.critic_core.net[0]):
        assert_close(layer.weight.T @ layer.weight, 2 * torch.eye(3))
        assert not layer.bias.any()


@pytest.mark.parametrize("name", [*CASES, "mlp core"])
def test_a_model_acts_the_same_with_memory_until_it_learns_to_use_it(name):
    if name == "mlp core":
        options = {"core": "mlp", "lstm_hidden_size": 5, "normalize_observations": True}
        old = StatefulPPO("RecurrentPolicy", Noise(VECTOR, BOX), n_steps=20, policy_kwargs=options).learn(20)
    else:
        old = build(StatefulPPO, name, PPO).learn(20)
    before, new = weights(old), old.with_memory("gru", {"hidden_size": 4})
    obs, starts = random_episode(old.observation_space, n_steps=6)
    np.testing.assert_allclose(predicted(new, obs, starts), predicted(old, obs, starts), atol=1e-6)

    def remembered(model):
        runs = (model.policy.evaluate_sequence(obs, episode_starts=each) for each in (starts, np.ones_like(starts)))
        return not torch.equal(*(run.values for run in runs))

    assert_close(*(model.policy.evaluate_sequence(obs).values for model in (new, old)))
    assert not remembered(new)
    new.learn(20, reset_num_timesteps=False).save(file := io.BytesIO())
    assert remembered(StatefulPPO.load(file)) and new.num_timesteps == 40 and torch.equal(weights(old), before)
    with pytest.raises(ValueError, match="already has memory"):
        new.with_memory()


def test_with_memory_keeps_edited_and_frozen_layers_and_the_logger_and_refuses_pruning():
    old = StatefulPPO("MlpPolicy", Noise(VECTOR, BOX), policy_kwargs={"activation_fn": "leakyrelu"})
    layers = old.policy.mlp_extractor.policy_net.requires_grad_(False)
    layers[1].negative_slope = 0.5
    old.set_logger(logger := Logger(None, []))
    new, episode = old.with_memory("gru", {"hidden_size": 4}), random_episode(VECTOR, n_steps=2)
    np.testing.assert_allclose(predicted(new, *episode), predicted(old, *episode), atol=1e-7)
    trains = [weight.requires_grad for weight in new.policy.mlp_extractor.policy_net.parameters()]
    assert trains == [True, False, False, False] and new.logger is logger
    prune.l1_unstructured(layers[0], "weight", 0.5)
    with pytest.raises(ValueError, match=r"prune\.remove"):
        old.with_memory()
