"""One update, against the papers' equations and invariant 7."""

import copy
import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces

from benchmarks import multi_agent_paper as paper
from sb3_stateful import MADDPG, MATD3
from sb3_stateful.algorithms.ddpg_update import actor_losses, critic_losses
from sb3_stateful.envs import actions as actions_module
from sb3_stateful.training.descent import Descent
from tests.devices import OneDevice
from tests.grids import in_turns
from tests.maddpg.games import Game, Mixed, WithState, box, vectorised
from tests.training import in_torch

SMALL = {
    "MlpPolicy": {"net_arch": [8, 8]},
    "RecurrentPolicy": {"net_arch": [8], "core": "gru", "core_kwargs": {"hidden_size": 8}},
    "SpikingPolicy": {"net_arch": [16], "lstm_hidden_size": 8},
}


def filled(algorithm=MADDPG, policy="MlpPolicy", game=None, steps=40, **options):
    """A model whose buffer holds random play, and that has not been updated."""
    options = {"policy_kwargs": SMALL[policy], "bptt_steps": 4, "burn_in": 2, "buffer_size": 400, **options}
    return algorithm(policy, game or Mixed(), seed=0, **options).learn(steps)


def sample(model, size=32):
    return model.replay_buffer.sample(size, model._sampling(1))


def losses_of(model, batch):
    policy = model.policy
    return critic_losses(policy, batch, model._smoothing())[0], actor_losses(policy, batch, None, model.logit_penalty)[
        0
    ]


def update(model, batch):
    """What one step of `train` measured."""
    model._n_updates += 1
    model._update(batch, descent := Descent(model.policy, model.max_grad_norm))
    return descent.measured


def weights_by_agent(modules, read):
    """For each agent, `read` of each of its weights in `modules`, as one vector."""
    vectors = []
    for module in modules:
        cores, head, rows = module.cores.by_agent if module.cores else [], module.head, []
        if head is not None:
            rows = read(head.weights) if head.owners is None else read(head.weights)[head.owners]
        for core, row in itertools.zip_longest(cores, rows, fillvalue=None):
            parts = [read(weight).flatten() for weight in (core.parameters() if core else ())]
            vectors.append(torch.cat(parts if row is None else [*parts, row]))
    return vectors


def gradient(weight):
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()


def as_row(network, read):
    """A plain network's weights, or gradients, in the order of a row of a stack."""
    return torch.cat([x for layer in network[::2] for x in (read(layer.bias), read(layer.weight).T.flatten())])


class FixedNoise(paper.Noise):
    """Noise that depends only on the shape of one agent's outputs, so that both versions get the same."""

    @staticmethod
    def like(x):
        return 2 * torch.randn(x.shape[-2:], generator=torch.Generator().manual_seed(x.shape[-1])).to(x).expand_as(x)

    def smoothing(self, agent, like):
        return self.like(like)

    def gumbel(self, agent, like, for_target):
        return self.like(like)


@pytest.mark.parametrize("algorithm", [MADDPG, MATD3])
@pytest.mark.parametrize("truncated", [(), ("mover_0", "mover_1", "chooser", "dialler")])
@pytest.mark.parametrize("max_grad_norm", [1e-2, 1e3])
@pytest.mark.slow
def test_gradients_and_weights_equal_the_plain_per_agent_version(algorithm, truncated, max_grad_norm, monkeypatch):
    model = filled(algorithm, game=Mixed(truncated=truncated), n_steps=1, max_grad_norm=max_grad_norm, tau=0.3)
    policy, td3 = in_torch(model).policy, algorithm is MATD3
    with torch.no_grad():  # or a target network could stand in for its source
        for weight in (*policy.actor_target.parameters(), *policy.critic_target.parameters()):
            weight += 0.2 * torch.randn_like(weight)
    agents = paper.agents_like(model)
    monkeypatch.setattr(actions_module, "gumbel_like", FixedNoise.like)
    monkeypatch.setattr(torch, "randn_like", FixedNoise.like)

    for count in range(1, 5):
        batch, moves = sample(model), not td3 or count % 2 == 0
        update(model, batch)
        settings = (model.gamma, model.tau, max_grad_norm, model.logit_penalty, moves)
        paper.update(agents, paper.transitions(model, batch), FixedNoise(), td3, *settings)

        trained = [([twin], [agent.critics[k] for agent in agents]) for k, twin in enumerate(policy.critic)]
        trained.append((policy.actor, [agent.actor for agent in agents]))
        targets = [([twin], [a.target_critics[k] for a in agents]) for k, twin in enumerate(policy.critic_target)]
        targets.append((policy.actor_target, [agent.target_actor for agent in agents]))
        for pairs, read in ((trained, gradient), (trained + targets, torch.detach)):
            for stacks, networks in pairs:
                for ours, network in zip(weights_by_agent(stacks, read), networks, strict=True):
                    theirs = as_row(network, read)
                    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.parametrize("share", [False, True])
@pytest.mark.slow
def test_an_agents_loss_moves_its_own_networks_and_no_others(policy, share):
    model = filled(MATD3, policy, share_parameters=share, logit_penalty=0)
    batch, networks = sample(model), model.policy
    for agent in range(4):
        group = {0, 1} if share and agent < 2 else {agent}
        critic_loss, actor_loss = losses_of(model, batch)
        networks.zero_grad()
        critic_loss[agent].backward()
        assert not any(map(torch.any, weights_by_agent(networks.actor, gradient)))
        actor_loss[agent].backward(inputs=list(networks.actor.parameters()))
        for modules in (networks.actor, networks.critic[:1], networks.critic[1:]):
            assert {i for i, vector in enumerate(weights_by_agent(modules, gradient)) if vector.any()} == group


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.slow
def test_one_agents_huge_rewards_change_nothing_in_the_others(policy):
    weights = []
    for scale in (1, 1e4):
        model = filled(policy=policy)
        model.replay_buffer.rewards[..., 0] *= scale
        model.train(1, 32)
        weights.append([weights_by_agent(m, torch.detach) for m in (model.policy.actor, model.policy.critic)])
    for plain, scaled in zip(*weights, strict=True):
        assert [torch.equal(*pair) for pair in zip(plain, scaled, strict=True)][1:] == [True] * 3
    assert not torch.equal(weights[0][1][0], weights[1][1][0])


@pytest.mark.parametrize("policy", SMALL)
def test_each_network_is_clipped_by_its_own_norm(policy):
    model = filled(policy=policy, max_grad_norm=1e-4)
    model.train(1, 32)
    for modules in (model.policy.actor, model.policy.critic):
        assert [float(v.norm()) for v in weights_by_agent(modules, gradient)] == pytest.approx([1e-4] * 4, rel=0.02)


@pytest.mark.parametrize(("policy", "game"), in_turns(SMALL, [Mixed, WithState]))
@pytest.mark.slow
def test_a_dead_agents_later_rows_change_no_gradient(policy, game):
    gradients = []
    for garbage in (False, True):
        model = filled(MATD3, policy, game(lives={"chooser": (0, 2)}), policy_delay=1, n_steps=2)
        buffer, member = model.replay_buffer, model.policy.team.members[2]
        if garbage:
            dead = ~buffer.acting[..., 2]
            buffer.features[dead, member.features], buffer.actions[dead, member.encoded] = 7, -3
            buffer.rewards[dead, 2], buffer.masks[dead, member.masks] = 100, [True, False, False, False]
        model.train(1, 64)
        gradients.append([gradient(weight) for weight in model.policy.parameters()])
        assert all(vector.any() for vector in weights_by_agent(model.policy.actor, gradient))
    assert all(torch.equal(*pair) for pair in zip(*gradients, strict=True))


def test_an_illegal_action_gets_no_gradient_and_is_never_a_target():
    class NeverFirst(Game):
        def mask(self, agent):
            return np.array([0, 1, 1])

    for algorithm in (MADDPG, MATD3):
        model = filled(algorithm, game=NeverFirst({"a": spaces.Discrete(3)}, masks="info", truncated=["a"]))
        for head in (model.policy.actor[0].head, model.policy.actor_target[0].head):
            head.layers(head.weights.detach())[-1][0][..., 0] = 1e9
        valued = []
        model.policy.critic_target[0].register_forward_pre_hook(lambda _, args, to=valued: to.append(args[1]))
        model.train(2, 64)
        bias, matrix = model.policy.actor[0].head.layers(model.policy.actor[0].head.weights.grad)[-1]
        assert not bias[..., 0].any() and not matrix[..., 0].any() and bias[..., 1:].all()
        assert not valued[0][..., 0].any() and (valued[0].sum(-1) == 1).all()


def test_critics_read_the_state_where_there_is_one_and_else_all_observations():
    for game, reads_observations in ((Mixed(), True), (WithState(), False)):
        model = filled(game=game)
        batch, team = sample(model), model.policy.team
        features = batch.now.features.requires_grad_()
        losses_of(model, batch)[0][0].backward()
        is_read = features.grad.any(1)[0]
        assert is_read[: team.n_observed].tolist() == [reads_observations] * 11
        assert is_read[team.n_observed :].tolist() == [True] * 5 * (not reads_observations)


def test_a_shared_critic_finds_its_own_agent_first_and_is_told_which_it_is():
    names = ["a_0", "b_0", "a_1", "a_2"]
    model = filled(game=Game(dict.fromkeys(names, box(1)), dict.fromkeys(names, 1)), share_parameters=True)
    inputs, now = model.policy.critic_inputs, sample(model).now
    view = inputs.view(now)
    for agent, order in enumerate([[0, 1, 2, 3], [0, 1, 2, 3], [2, 1, 0, 3], [3, 1, 0, 2]]):
        assert torch.equal(view.game[agent, ..., :4], now.features[..., order])
        assert torch.equal(inputs.actions(view, now.actions)[agent], now.actions[..., order])
        assert view.game[agent, 0, 0, -4:].tolist() == np.eye(4)[agent].tolist()


@pytest.mark.parametrize("policy", ["RecurrentPolicy", "SpikingPolicy"])
def test_replay_rebuilds_the_state_that_each_agent_acted_with(policy):
    actions = {"early": box(2), "late": box(2)}
    game = Game(actions, length=6, lives={"early": (0, 4), "late": (2, 6)})
    options = {"learning_starts": 0, "gradient_steps": 0, "action_noise": None, "burn_in": 6, "bptt_steps": 9}
    model = filled(policy=policy, game=game, **options)
    batch = model.replay_buffer.batch_at(np.zeros(3, int), np.array([0, 11, 19]), model._sampling(1))
    (actors,) = model.policy.actor
    replayed = actors.replay(batch.now)[0].tanh()
    played, acted = actors.own(batch.now.actions[6:], actors.block.encoded), batch.weights > 0
    assert acted.sum() > 25
    torch.testing.assert_close(replayed[acted], played[acted])


def test_gradients_reach_back_to_the_episodes_start_and_never_into_the_burn_in():
    model = filled(policy="RecurrentPolicy", game=Game(length=5), burn_in=2, bptt_steps=8)
    # Rows 6 to 10 are the second episode, and the window holds rows 1 to 10.
    batch = model.replay_buffer.batch_at(np.array([0]), np.array([3]), model._sampling(1))
    features, policy = batch.now.features.requires_grad_(), model.policy
    for row, expected in ((9, [6, 7, 8, 9]), (4, [3, 4])):
        view = policy.critic_inputs.view(batch.now)
        values = policy.critic[0](view, policy.critic_inputs.actions(view, batch.now.actions[2:]))
        for output in (policy.actor[0].replay(batch.now)[0], values):
            (reach,) = torch.autograd.grad(output[0, row - 3].sum(), features)
            assert (1 + reach.flatten(1).any(1).nonzero()).flatten().tolist() == expected


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.SGD])
def test_a_step_that_is_not_finite_is_skipped_and_names_the_agent(optimizer_class):
    model = filled(policy_kwargs={"optimizer_class": optimizer_class})
    model.replay_buffer.rewards[..., 2] = 1e30
    before = copy.deepcopy(model.policy.critic.state_dict())
    with pytest.raises(FloatingPointError, match=r"critic_loss of \['chooser'\]"):
        model.train(2, 32)
    torch.testing.assert_close(model.policy.critic.state_dict(), before, rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in model.policy.parameters())
    model.replay_buffer.rewards[..., 2] = 0
    model.train(1, 32)


def test_an_update_of_feed_forward_agents_takes_no_more_operations_for_more_of_them():
    class Count(OneDevice):
        count = 0

        def __torch_dispatch__(self, *args, **kwargs):
            self.count += 1
            return super().__torch_dispatch__(*args, **kwargs)

    counts = []
    for n_agents in (2, 12):
        model = in_torch(filled(game=Game({f"a{i}": box(2) for i in range(n_agents)}), steps=10))
        with Count() as mode:
            update(model, sample(model))
        counts.append(mode.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.slow
def test_a_whole_update_stays_on_the_device_and_reads_nothing_back(policy):
    """A meta tensor has no values, so anything that would wait for a GPU raises."""
    options = {"share_parameters": True, "policy_delay": 1, "n_steps": 2, "bptt_steps": 2, "burn_in": 1}
    options["policy_kwargs"] = SMALL[policy]
    game = Mixed(lives={"chooser": (1, 3)}, truncated=["chooser"])
    model = MATD3(policy, game, device="meta", buffer_size=100, **options)
    model.replay_buffer = filled(game=game).replay_buffer
    with OneDevice():
        losses = update(model, sample(model))
    assert [loss.device.type for (loss,) in losses.values()] == ["meta", "meta"]


@pytest.mark.gpu
@pytest.mark.parametrize("policy", SMALL)
def test_a_team_trains_on_a_gpu_without_waiting_for_it_and_loads_on_the_cpu(policy, tmp_path):
    model = filled(MATD3, policy, vectorised(Mixed, 2), device="cuda", learning_starts=20, steps=60)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            update(model, sample(model))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    model.save(tmp_path / "team")
    loaded = MATD3.load(tmp_path / "team", device="cpu")
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), check_device=False)
