"""With "MlpPolicy", SAC, TD3 and DQN are SB3's."""

import copy
import inspect

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn

from sb3_stateful import StatefulDQN, StatefulSAC, StatefulTD3
from sb3_stateful.networks.network import JoinedLinear
from tests.algorithms import noise_for
from tests.envs import Noise
from tests.maddpg.games import Game
from tests.training import in_torch

STOCK = {StatefulSAC: SAC, StatefulTD3: TD3, StatefulDQN: DQN}
each_algorithm = pytest.mark.parametrize("algorithm", STOCK)


def linears(*modules):
    return [(each.weight, each.bias) for module in modules for each in module.modules() if isinstance(each, nn.Linear)]


@torch.no_grad()
def copy_into(network, layers):
    hidden, output = network.layers
    for layer, (weight, bias) in zip([*hidden[::2], output], layers, strict=True):
        parts = layer.parts if isinstance(layer, JoinedLinear) else [layer]
        parts[0].bias.copy_(bias)
        for part, columns in zip(parts, weight.split([part.in_features for part in parts], 1), strict=True):
            part.weight.copy_(columns)


def take_weights(ours, theirs):
    with torch.no_grad():  # or a target network could stand in for its source
        for weight in theirs.parameters():
            weight += 0.1 * torch.randn_like(weight)
    target = ours.target.policy
    if hasattr(theirs, "q_net"):
        pairs = [(ours.actor_network, linears(theirs.q_net)), (target.actor_network, linears(theirs.q_net_target))]
    else:
        twins = [*theirs.critic.q_networks, *theirs.critic_target.q_networks]
        pairs = list(zip([*ours.critic_networks, *target.critic_networks], map(linears, twins), strict=True))
        actor = linears(theirs.actor)
        if hasattr(theirs, "actor_target"):
            pairs.append((target.actor_network, linears(theirs.actor_target)))
        else:
            actor[-2:] = [tuple(map(torch.cat, zip(*actor[-2:], strict=True)))]
        pairs.append((ours.actor_network, actor))
    for pair in pairs:
        copy_into(*pair)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (StatefulSAC, {}),
        (StatefulSAC, {"ent_coef": 0.3}),
        (StatefulSAC, {"ent_coef": "auto_0.1", "target_entropy": 1}),
        (StatefulTD3, {}),
        (StatefulDQN, {"max_grad_norm": 0.1}),
    ],
)
def test_each_loss_equals_sb3s_over_several_updates(algorithm, options, monkeypatch):
    make = noise_for(algorithm)
    options = options | {"learning_rate": 0.01, "tau": 0.3, "policy_kwargs": {"net_arch": [8, 8]}, "device": "cpu"}
    theirs = STOCK[algorithm]("MlpPolicy", make(), buffer_size=10, **copy.deepcopy(options))
    options |= {"double_q": False} if algorithm is StatefulDQN else {}
    ours = in_torch(algorithm("MlpPolicy", make(), buffer_size=200, **options)).learn(60)
    take_weights(ours.policy, theirs.policy)
    noise = torch.randn(16, 2)
    monkeypatch.setattr(torch, "randn_like", lambda x: noise.view_as(x))
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise)
    monkeypatch.setattr(torch.Tensor, "normal_", lambda _, mean, std: noise * std)

    def same_batch(*_, **__):
        batch = ours._last_batch
        actions = batch.now.actions[0].long() if algorithm is StatefulDQN else batch.now.actions[0]
        dones, rewards = (batch.discounts == 0).float().view(-1, 1), batch.returns.view(-1, 1)
        return ReplayBufferSamples(batch.now.observations[0], actions, batch.ahead.observations[0], dones, rewards)

    theirs.replay_buffer.sample, theirs._current_progress_remaining = same_batch, 0
    for _ in range(4):
        for model in (ours, theirs):
            model.set_logger(Logger(None, []))
            model.train(1, 16)
        assert ours.logger.name_to_value == pytest.approx(theirs.logger.name_to_value, rel=1e-4, abs=1e-6)


@each_algorithm
def test_defaults_without_memory_are_sb3s_and_every_other_argument_is_refused_by_name(algorithm):
    ours, theirs = (inspect.signature(each).parameters for each in (algorithm, STOCK[algorithm]))
    make = noise_for(algorithm)
    model, stock = (each("MlpPolicy", make(), device="cpu") for each in (algorithm, STOCK[algorithm]))
    for name in ours.keys() & theirs.keys() - {"policy", "env", "device"}:
        assert (getattr(model.config, name) or None) in (theirs[name].default or None, (theirs[name].default, "step"))
    assert len(model.policy.parameters_to_vector()) == len(stock.policy.parameters_to_vector()) + (
        algorithm is StatefulSAC
    )
    for name in theirs.keys() - ours.keys() - {"_init_setup_model"}:
        algorithm("MlpPolicy", make(), buffer_size=10, **{name: theirs[name].default})
        with pytest.raises(ValueError, match=f"{name} must be left out"):
            algorithm("MlpPolicy", make(), **{name: 4})
    with pytest.raises(ValueError, match="replay_buffer_kwargs may only hold"):
        algorithm("MlpPolicy", make(), replay_buffer_kwargs={"a": 1})


@each_algorithm
def test_an_env_that_does_not_fit_gets_the_name_of_the_algorithm_for_it(algorithm):
    other = Noise(None, spaces.Box(-1, 1, (1,)) if algorithm is StatefulDQN else None)
    with pytest.raises(ValueError, match="Use StatefulSAC" if algorithm is StatefulDQN else "Use StatefulDQN"):
        algorithm("MlpPolicy", other)
    with pytest.raises(ValueError, match=r"several agents.*MAPPO"):
        algorithm("MlpPolicy", Game())


def test_dqn_explores_on_sb3s_schedule_and_moves_its_target_at_the_interval():
    options = {"exploration_fraction": 0.5, "target_update_interval": 10, "learning_starts": 0, "buffer_size": 100}
    rates = {}
    for algorithm in (StatefulDQN, DQN):
        model, seen = algorithm("MlpPolicy", Noise(), **options), rates.setdefault(algorithm, [])
        model.learn(40, lambda *_, m=model, to=seen: to.append(m.exploration_rate) or True)
    np.testing.assert_allclose(rates[StatefulDQN][1:], rates[DQN][1:])
    model = StatefulDQN("MlpPolicy", Noise(), **options)
    targets = []
    model.learn(32, lambda *_: targets.append(model.policy.target.policy.action_net.weight.sum().item()) or True)
    assert np.flatnonzero(np.diff(targets)).tolist() == [9, 19, 29]
