"""One update, against the papers' equations and invariant 7."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from benchmarks import multi_agent_paper as paper
from sb3_stateful import MADDPG, MATD3
from sb3_stateful.algorithms.ddpg_update import actor_losses, critic_losses
from sb3_stateful.networks import distributions
from sb3_stateful.networks.q_critic import lowest_value
from sb3_stateful.training.descent import Descent
from tests.algorithms import optimizers
from tests.devices import OneDevice
from tests.grids import covering, in_turns
from tests.maddpg.games import Game, Mixed, WithState, box, vectorised
from tests.training import assert_close, in_torch

SMALL = {
    "MlpPolicy": {"net_arch": [8, 8]},
    "RecurrentPolicy": {"net_arch": [8], "core": "gru", "core_kwargs": {"hidden_size": 8}},
    "SpikingPolicy": {"net_arch": [16], "lstm_hidden_size": 8},
}


def filled(algorithm=MADDPG, policy="MlpPolicy", game=None, steps=40, **options):
    """A model whose buffer holds random play, and that has not been updated."""
    window = {} if policy == "MlpPolicy" else {"bptt_steps": 4, "burn_in": 2}
    options = {"policy_kwargs": SMALL[policy], "buffer_size": 400} | window | options
    return algorithm(policy, game or Mixed(), seed=0, **options).learn(steps)


def sample(model, size=32):
    return model.replay_buffer.sample(size, model._sampling())


def losses_of(model, batch):
    """The critics' losses and the actors', each by group."""
    of_critics = critic_losses(model._learners, batch, (0.2, 0.5) if isinstance(model, MATD3) else None)
    of_actors = actor_losses(model._learners, batch, None, model.logit_penalty, None)
    return [each["critic_loss"] for each in of_critics], [each["actor_loss"] for each in of_actors]


def update(model, batch):
    """What one step of `train` measured."""
    model._n_updates += 1
    model._update(batch, descent := Descent(model._learners).begin(model.max_grad_norm))
    return descent._measured


def vector(module, read=torch.detach):
    return torch.cat([read(weight).flatten() for weight in module.parameters()])


def by_agent(model, network, read=torch.detach):
    """For each agent, `read` of the weights of the submodule `network` of its policy, as one vector."""
    return [vector(model.policy.of(agent).get_submodule(network), read) for agent in model.agents]


def gradient(weight):
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()


@torch.no_grad()
def move_targets_away(model):
    """Otherwise a target network could stand in for its source."""
    for policy in model.policy.groups:
        for weight in policy.target.parameters():
            weight += 0.2 * torch.randn_like(weight)


class FixedNoise(paper.Noise):
    """Noise that depends only on the shape of one agent's outputs, so that both versions get the same."""

    @staticmethod
    def like(x):
        return 2 * torch.randn(x.shape, generator=torch.Generator().manual_seed(x.shape[-1])).to(x)

    def smoothing(self, agent, like):
        return self.like(like)

    def gumbel(self, agent, like, for_target):
        """The package pads the dialler's axes, of 2 and 3 choices, to the same size."""
        return (
            self.like(like.new_empty(len(like), 2, 3)).flatten(1)[:, [0, 1, 3, 4, 5]] if agent == 3 else self.like(like)
        )


@pytest.mark.parametrize(
    ("algorithm", "truncated", "max_grad_norm"), covering([MADDPG, MATD3], [(), Mixed().possible_agents], [1e-2, 1e3])
)
def test_gradients_and_weights_equal_the_plain_per_agent_version(algorithm, truncated, max_grad_norm, monkeypatch):
    model = in_torch(filled(algorithm, game=Mixed(truncated=truncated), max_grad_norm=max_grad_norm, tau=0.3))
    td3 = algorithm is MATD3
    move_targets_away(model)
    agents = paper.agents_like(model)
    monkeypatch.setattr(distributions, "_gumbel_like", FixedNoise.like)
    monkeypatch.setattr(torch, "randn_like", FixedNoise.like)

    def networks(policy):
        return policy.actor_network, *policy.critic_networks

    for count in range(1, 5):
        batch = sample(model)
        update(model, batch)
        settings = (model.gamma, model.tau, max_grad_norm, model.logit_penalty, not td3 or count % 2 == 0)
        paper.update(agents, paper.transitions(model, batch), FixedNoise(), td3, *settings)

        for policy, agent in zip(model.policy.groups, agents, strict=True):
            trained = list(zip(networks(policy), [agent.actor, *agent.critics], strict=True))
            targets = list(
                zip(networks(policy.target.policy), [agent.target_actor, *agent.target_critics], strict=True)
            )
            for pairs, read in ((trained, gradient), (trained + targets, torch.detach)):
                for ours, theirs in pairs:
                    assert_close(vector(paper.plain(ours, read)), vector(theirs, read))


@pytest.mark.parametrize("truncated", [(), ("a_0", "a_1", "b")])
def test_gradients_with_a_death_a_shared_network_and_a_fixed_agent_are_those_of_a_loop_over_agents(truncated):
    game = Mixed(actions=dict.fromkeys(["a_0", "a_1", "b"], box(1)), lives={"a_1": (0, 2)}, truncated=truncated)
    alike = SMALL["MlpPolicy"] | {"agent_ids": False}
    options = {"share_parameters": True, "fixed_agents": {"b": "random"}, "policy_kwargs": alike}
    model = filled(game=game, logit_penalty=0, **options)
    move_targets_away(model)
    shared = paper.agents_like(model)[0]
    # Rows 0 to 4 are the first episode's steps, and row 5 is its final observation.
    seen = torch.from_numpy(model.replay_buffer.observations["floats"][0, :6]).view(6, 3, 3)
    taken = torch.from_numpy(model.replay_buffer.actions[0, :6])
    rewards = model.replay_buffer.rewards[0]
    ends = [5, 2, 5]

    def value(critic, agent, t, actions):
        """An agent that has just been truncated is still there for its own critic, and so are those cut off with it."""
        order = [agent, 1 - agent, 2]
        present = torch.tensor([float(t < end or t == end == ends[agent]) for end in ends])
        read = seen[t] * present[:, None], present, actions * present * torch.tensor([1, 1, 0])
        observed, flags, acted = (part[order].flatten() for part in read)
        return critic(torch.cat([observed, flags, torch.eye(3)[agent], acted]))

    critic_loss = actor_loss = 0
    for agent in range(2):
        for t in range(ends[agent]):
            ahead = value(shared.target_critics[0], agent, t + 1, shared.target_actor(seen[t + 1]).tanh()[:, 0])
            goes_on = t + 1 < ends[agent] or bool(truncated)
            target = float(rewards[t, agent]) + model.gamma * goes_on * ahead.detach()
            critic_loss += (value(shared.critics[0], agent, t, taken[t]) - target).square() / ends[agent] / 2
            chosen = torch.where(torch.arange(3) == agent, shared.actor(seen[t, agent]).tanh(), taken[t])
            actor_loss -= value(shared.critics[0], agent, t, chosen) / ends[agent] / 2

    policy = model.policy.of("a_0")
    batch = model.replay_buffer.batch_at(np.zeros(5, int), np.arange(5), model._sampling())
    ((our_critic_loss,), (our_actor_loss,)) = losses_of(model, batch)
    for ours, loss, theirs, their_loss in (
        (policy.critic_networks[0], our_critic_loss, shared.critics[0], critic_loss),
        (policy.actor_network, our_actor_loss, shared.actor, actor_loss),
    ):
        policy.zero_grad()
        (loss + their_loss).backward()
        assert loss.item() == pytest.approx(their_loss.item(), rel=1e-4)
        assert_close(vector(paper.plain(ours, gradient)), vector(theirs, gradient))


@pytest.mark.parametrize(("policy", "share"), in_turns(SMALL, [False, True]))
@pytest.mark.slow
def test_an_agents_loss_moves_its_own_networks_and_no_others(policy, share):
    model = filled(MATD3, policy, share_parameters=share, logit_penalty=0)
    batch = sample(model)
    actors = [weight for each in model.policy.groups for weight in each.actor.parameters()]
    for index, group in enumerate([{0, 1}, {2}, {3}] if share else [{0}, {1}, {2}, {3}]):
        critic_loss, actor_loss = losses_of(model, batch)
        model.policy.zero_grad()
        critic_loss[index].backward()
        assert not any(map(torch.any, by_agent(model, "actor", gradient)))
        actor_loss[index].backward(inputs=actors)
        for network in ("actor", "critics.0", "critics.1"):
            assert {i for i, each in enumerate(by_agent(model, network, gradient)) if each.any()} == group


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.slow
def test_one_agents_huge_rewards_change_nothing_in_the_others(policy):
    weights = []
    for scale in (1, 1e4):
        model = in_torch(filled(policy=policy))
        model.replay_buffer.rewards[..., 0] *= scale
        model.train(1, 32)
        weights.append([by_agent(model, network) for network in ("actor", "critics")])
    for plain, scaled in zip(*weights, strict=True):
        assert [torch.equal(*pair) for pair in zip(plain, scaled, strict=True)][1:] == [True] * 3
    assert not torch.equal(weights[0][1][0], weights[1][1][0])


@pytest.mark.parametrize("policy", SMALL)
def test_each_actor_and_each_pair_of_twins_is_clipped_by_its_own_norm(policy):
    model = in_torch(filled(MATD3, policy, max_grad_norm=1e-4, policy_delay=1))
    model.train(1, 32)
    for network in ("actor", "critics"):
        norms = [float(each.norm()) for each in by_agent(model, network, gradient)]
        assert norms == pytest.approx([1e-4] * 4, rel=0.02)


@pytest.mark.parametrize(("policy", "game"), in_turns(SMALL, [Mixed, WithState]))
@pytest.mark.slow
def test_a_dead_agents_later_rows_change_no_gradient(policy, game):
    gradients = []
    for garbage in (False, True):
        model = in_torch(filled(MATD3, policy, game(lives={"chooser": (0, 2)}), policy_delay=1, n_steps=2))
        buffer, member = model.replay_buffer, model.policy.team.members[2]
        if garbage:
            dead = ~buffer.acting[..., 2]
            buffer.observations["floats"][dead, member.features] = 7
            buffer.actions[dead, member.axes] = 3
            buffer.rewards[dead, 2] = 100
            buffer.masks[dead, member.masks] = [True, False, False, False]
        model.train(1, 64)
        gradients.append([gradient(weight) for weight in model.policy.parameters()])
        assert all(map(torch.any, by_agent(model, "actor", gradient)))
    assert all(torch.equal(*pair) for pair in zip(*gradients, strict=True))


def test_an_illegal_action_gets_no_gradient_and_is_never_a_target():
    class NeverFirst(Game):
        def mask(self, agent):
            return np.array([0, 1, 1])

    for algorithm in (MADDPG, MATD3):
        model = filled(algorithm, game=NeverFirst({"a": spaces.Discrete(3)}, masks="info", truncated=["a"]))
        policy = model.policy.of("a")
        for each in (policy, policy.target.policy):
            each.action_net.bias.detach()[0] = 1e9
        valued = []
        policy.target.policy.critics[0].hidden.register_forward_pre_hook(
            lambda _, args, to=valued: to.append(args[0][1][:, -3:])
        )
        model.train(2, 64)
        layer = policy.action_net
        assert not layer.bias.grad[0] and not layer.weight.grad[0].any() and layer.bias.grad[1:].all()
        assert not valued[0][:, 0].any() and (valued[0].sum(1) == 1).all()


def test_critics_read_the_state_where_there_is_one_and_else_all_observations():
    for game, reads_observations in ((Mixed(), True), (WithState(), False)):
        model = filled(game=game)
        batch, team = sample(model), model.policy.team
        features = batch.now.observations.requires_grad_()
        losses_of(model, batch)[0][0].backward()
        is_read = features.grad.any(1)[0]
        assert is_read[: team.n_observed].tolist() == [reads_observations] * 11
        assert is_read[team.n_observed :].tolist() == [True] * 5 * (not reads_observations)


def test_a_shared_critic_finds_its_own_agent_first_and_is_told_which_it_is():
    names = ["a_0", "b_0", "a_1", "a_2"]
    model = filled(game=Game(dict.fromkeys(names, box(1)), dict.fromkeys(names, 1)), share_parameters=True)
    inputs = model.policy.critic_inputs
    now = sample(model).now
    for agent, order in enumerate([[0, 1, 2, 3], [0, 1, 2, 3], [2, 1, 0, 3], [3, 1, 0, 2]]):
        assert torch.equal(inputs.observations(now)[agent], now.observations[..., order])
        assert torch.equal(inputs.actions(now.encoded[None], now.present)[agent], now.encoded[..., order])
        assert inputs.context(now)[agent, 0, 0, -4:].tolist() == np.eye(4)[agent].tolist()


@pytest.mark.parametrize(("policy", "share"), [("RecurrentPolicy", [["early", "late"]]), ("SpikingPolicy", False)])
def test_replay_rebuilds_the_state_that_each_agent_acted_with(policy, share):
    actions = {"early": box(2), "late": box(2)}
    game = Game(actions, length=6, lives={"early": (0, 4), "late": (2, 6)})
    options = {"learning_starts": 0, "gradient_steps": 0, "action_noise": None, "burn_in": 6, "bptt_steps": 9}
    model = filled(policy=policy, game=game, share_parameters=share, **options)
    batch = model.replay_buffer.batch_at(np.zeros(3, int), np.array([0, 11, 19]), model._sampling())
    assert (batch.weights > 0).sum() > 25
    for group in model._learners.groups:
        played = group.columns(batch.now.actions[6:], "axes")
        replayed = group.replay(group.policy, batch.now).distribution.mode().view_as(played)
        acted = group.weights(batch) > 0
        torch.testing.assert_close(replayed[acted], played[acted])


def test_gradients_reach_back_to_the_episodes_start_and_never_into_the_burn_in():
    model = filled(policy="RecurrentPolicy", game=Game(length=5), burn_in=2, bptt_steps=8)
    # Rows 6 to 10 are the second episode, and the window holds rows 1 to 10.
    batch = model.replay_buffer.batch_at(np.array([0]), np.array([3]), model._sampling())
    now = batch.now
    features = now.observations.requires_grad_()
    learners = model._learners
    group = learners.groups[0]
    for row, expected in ((9, [6, 7, 8, 9]), (4, [3, 4])):
        recalled = group.recall(group.policy, now, learners.views(now)[0])
        values = lowest_value(recalled, learners.critic_actions(now, now.encoded[2:])[0])
        for output in (group.replay(group.policy, now).actor.parameters, values):
            (reach,) = torch.autograd.grad(output[row - 3].sum(), features)
            assert (1 + reach.flatten(1).any(1).nonzero()).flatten().tolist() == expected


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.SGD])
def test_a_step_that_is_not_finite_is_skipped_and_names_the_agent(optimizer_class):
    model = filled(policy_kwargs={"optimizer_class": optimizer_class})
    model.replay_buffer.rewards[..., 2] = 1e30
    before = copy.deepcopy(model.policy.of("chooser").critics.state_dict())
    with pytest.raises(FloatingPointError, match=r"critic_loss of \['chooser'\]"):
        model.train(2, 32)
    torch.testing.assert_close(model.policy.of("chooser").critics.state_dict(), before, rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in model.policy.parameters())
    model.replay_buffer.rewards[..., 2] = 0
    model.train(1, 32)


def test_the_operations_of_an_update_grow_no_faster_than_the_team():
    class Count(OneDevice):
        count = 0

        def __torch_dispatch__(self, *args, **kwargs):
            self.count += 1
            return super().__torch_dispatch__(*args, **kwargs)

    counts = []
    for n_agents in (2, 8):
        model = in_torch(filled(game=Game({f"a{i}": box(2) for i in range(n_agents)}), steps=10))
        with Count() as mode:
            update(model, sample(model))
        counts.append(mode.count)
    assert counts[1] <= 4 * counts[0]


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.slow
def test_a_whole_update_stays_on_the_device_and_reads_nothing_back(policy):
    """A meta tensor has no values, so anything that would wait for a GPU raises."""
    options = {"share_parameters": True, "policy_delay": 1, "n_steps": 2}
    options |= {} if policy == "MlpPolicy" else {"bptt_steps": 2, "burn_in": 1}
    options["policy_kwargs"] = SMALL[policy]
    game = Mixed(lives={"chooser": (1, 3)}, truncated=["chooser"])
    model = MATD3(policy, game, device="meta", buffer_size=100, **options)
    model.replay_buffer = filled(game=game).replay_buffer
    for optimizer in optimizers(model):
        optimizer.step = lambda: None  # Fused Adam has no meta kernel.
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
