"""Every action of small spaces, against masks that are worked out by brute force."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from sb3_stateful import FeedForwardPolicy, RecurrentPolicy, SpikingPolicy
from sb3_stateful.masking.parts import sizes_of
from tests.structure.tasks import STRUCTURE, Shop
from tests.training import assert_close

SEEN = Box(-1, 1, (3,))


def policy_for(action_space, observation_space=SEEN, policy=FeedForwardPolicy, **options):
    """Its weights are large enough that no two choices are equally likely."""
    built = policy(observation_space, action_space, lambda _: 0, **options)
    with torch.no_grad():
        for weight in built.parameters():
            weight.normal_(0, 0.3)
    return built


def distribution(policy, obs, mask, n_rows):
    """For the same observation and mask in every row."""
    rows = torch.utils._pytree.tree_map(lambda part: torch.tensor(part).expand(n_rows, *part.shape), obs)
    masks = None if mask is None else torch.tensor(policy.actions.layout.validate([mask], 1)).expand(n_rows, -1)
    return policy.unroll(
        rows, policy.initial_state(n_rows), torch.ones(1, n_rows, dtype=torch.bool), masks
    ).distribution


def chain(draw):
    space = spaces.Dict(a=Discrete(2), b=spaces.Tuple([Discrete(3), Discrete(4)]))
    first, second, third = draw(3, 2), draw(4, 3), draw(4)
    mask = {"a": first, "b": (second, third)}
    return space, {"a": "b/0", "b/0": "b/1"}, mask, lambda a, b, c: first[b, a] and second[c, b] and third[c]


def siblings(draw):
    space = spaces.Tuple([Discrete(3), MultiBinary(2), MultiDiscrete([2, 3])])
    bits, last = draw(3, 4), draw(3, 3)
    mask = None, bits, [None, last]
    return space, {1: 0, 2: 0}, mask, lambda a, b, c, _, e: bits[a, b] and bits[a, 2 + c] and last[a, e]


def table(sizes, depends_on):
    def case(draw):
        legal = draw(*sizes) & draw(*sizes)
        return MultiDiscrete(sizes), depends_on, legal, lambda *action: legal[action]

    return case


def unmasked(_):
    return spaces.Dict(a=Discrete(2), b=MultiDiscrete([[2, 3]])), {"b": "a"}, None, lambda *_: True


TABLES = [table((3, 4), {}), table((2, 2), {1: 0}), table((3, 4), {0: 1}), table((2, 3, 4), {0: 2})]


@pytest.mark.parametrize("case", [chain, siblings, unmasked, *TABLES])
def test_the_legal_actions_share_all_the_probability_and_are_drawn_with_it(case):
    rng = np.random.default_rng(0)
    n_masks = 0
    for _ in range(8):
        space, depends_on, mask, is_legal = case(lambda *shape: rng.random(shape) < 0.6)
        policy = policy_for(space, depends_on=depends_on)
        actions = list(itertools.product(*map(range, sizes_of(space))))
        legal = [bool(is_legal(*action)) for action in actions]
        if not any(legal):
            with pytest.raises(ValueError, match="no legal action"):
                policy.predict(SEEN.sample(), action_masks=[mask])
            continue
        n_masks += 1
        obs = SEEN.sample()
        chances = distribution(policy, obs, mask, len(actions)).log_prob(torch.tensor(actions).float()).exp().detach()
        assert (chances > 0).tolist() == legal and (chances == 0).tolist() == [not each for each in legal]
        assert chances.sum() == pytest.approx(1, abs=1e-5)
        many = distribution(policy, obs, mask, 4000)
        drawn = many.sample()
        numbers = np.ravel_multi_index(drawn.long().numpy().T, sizes_of(space))
        assert_close(many.log_prob(drawn).detach().exp(), chances[numbers])
        assert np.abs(np.bincount(numbers, minlength=len(actions)) / 4000 - chances.numpy()).max() < 0.035
        assert many.entropy().mean().item() == pytest.approx(torch.special.entr(chances).sum().item(), abs=0.05)
        assert legal[np.ravel_multi_index(many.mode()[0].long().tolist(), sizes_of(space))]
    assert n_masks > 3


def test_a_box_that_depends_on_a_choice_has_a_density_of_its_own_for_each():
    policy = policy_for(spaces.Tuple([Box(-1, 1, (1,)), Discrete(2)]), depends_on={0: 1})
    grid = torch.linspace(-20, 20, 4001)
    actions = torch.cartesian_prod(torch.arange(2.0), grid).flip(1)
    obs = SEEN.sample()
    density = distribution(policy, obs, None, len(actions)).log_prob(actions).detach().exp().view(2, -1)
    assert density.sum() * 0.01 == pytest.approx(1, abs=1e-3)
    means = density @ grid / density.sum(1)
    for choice, mean in enumerate(means):
        drawn = distribution(policy, obs, (None, np.arange(2) == choice), 1).mode()
        assert drawn[0].tolist() == pytest.approx([mean.item(), choice], abs=1e-3)
    assert abs(means[0] - means[1]) > 0.01


@pytest.mark.parametrize("policy_class", [FeedForwardPolicy, RecurrentPolicy, SpikingPolicy])
def test_permuting_the_rows_permutes_the_probabilities_and_padding_changes_nothing(policy_class):
    env = Shop(5)
    action_space = spaces.Dict(job=Discrete(5), machine=Discrete(3))
    policy = policy_for(action_space, env.observation_space, policy_class, normalize_observations=True, **STRUCTURE)
    present = np.int8([1, 0, 1, 1, 0])
    obs = {"jobs": np.random.randn(5, 3).astype(np.float32), "present": present, "time": np.float32([2])}
    policy.normalizer.update(policy.tracked({key: torch.tensor(part)[None] for key, part in obs.items()}))
    actions = torch.cartesian_prod(torch.arange(5.0), torch.arange(3.0))

    def chances_and_value(obs):
        values = policy.evaluate_sequence({key: part[None, None] for key, part in obs.items()}).values
        return distribution(policy, obs, None, 15).log_prob(actions).detach().exp().view(5, 3), values.detach()

    order = [3, 4, 0, 1, 2]
    other = obs | {"jobs": np.where(present[:, None], obs["jobs"], 1e6)[order], "present": present[order]}
    chances, value = chances_and_value(obs)
    permuted, other_value = chances_and_value(other)
    assert chances.any(1).tolist() == present.astype(bool).tolist() and len(chances.sum(1).unique()) == 4
    assert_close(permuted, chances[order])
    assert_close(other_value, value)
    jobs = policy.normalizer.parts[policy.normalizer.keys.index("jobs")]
    assert_close(jobs.mean.float(), torch.tensor(obs["jobs"][present > 0].mean(0)))


SHOP = spaces.Dict(job=Discrete(4), machine=Discrete(3), speed=Box(0, 1, (1,)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depends_on": {"machin": "job"}}, "depends_on names 'machin'.*mean 'machine'"),
        ({"depends_on": {"machine": "jobs"}}, "depends_on names 'jobs'.*mean 'job'"),
        ({"depends_on": {"machine": "job", "job": "machine"}}, "cycle, 'job' -> 'machine' -> 'job'"),
        ({"depends_on": {"job": "job"}}, "cycle"),
        ({"depends_on": {"job": "speed"}}, "'speed', which is not one choice"),
        ({"depends_on": {"speed": ["job", "machine"]}}, "one name or index on each side"),
        ({"depends_on": ["machine", "job"]}, "depends_on must be"),
        ({"entities": {"job": None}}, r"entities names \['job'\].*'jobs'"),
        ({"entities": {"time": None}}, "'time', which must be a Box of shape"),
        ({"entities": {"jobs": "time"}}, r"'time' flag the rows of 'jobs'.*\(4,\)"),
        ({"entities": {"jobs": "there"}}, "'there' flag the rows.*'present'"),
        ({"points_at": {"job": "jobs"}}, "entities must name that too"),
        ({"entities": "jobs", "points_at": {"jobs": "jobs"}}, "points_at names 'jobs'.*mean 'job'"),
        ({"entities": "jobs", "points_at": {"machine": "jobs"}}, r"'machine' pick from 'jobs'.*Discrete\(4\)"),
        ({"entities": "jobs", "points_at": "jobs"}, "must be a dict that says which part"),
        ({"entities": "jobs", "points_at": {"job": "jobs"}, "critic_only_keys": "jobs"}, "the actor does not see"),
        ({"use_sde": True}, "gSDE needs"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        policy_for(SHOP, Shop().observation_space, **options)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"machines": [1, 1, 1]}, "'machines'.*mean 'machine'"),
        ({"machine": np.ones((3, 4))}, r"width 3 for 'machine', or shape \(4, 3\).*'job'.*transposed"),
        ({"job": np.ones((3, 4))}, "width 4 for 'job'.*depends_on"),
        ({"speed": [1]}, "'speed', but a Box cannot be masked"),
        ({"job": "all"}, "0s and 1s for 'job'"),
        ({"job": [1, 2, 0, 0]}, "holds 2"),
        ({"job": [0, 0, 0, 0]}, "no legal action for 'job'"),
        ({"job": [1, 0, 0, 0], "machine": 1 - np.eye(4, 1).repeat(3, 1)}, r"no choice leaves \['machine'\]"),
        (np.ones(5), "the structure of the action"),
    ],
)
def test_a_wrong_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        policy_for(SHOP, depends_on={"machine": "job"}).predict(SEEN.sample(), action_masks=mask)


def test_masks_may_come_by_env_or_by_part():
    policy = policy_for(spaces.Tuple([Discrete(3), Discrete(2)]))
    first, second = np.eye(3)[[2, 0]], np.eye(2)[[0, 1]]
    for masks in [
        (first, second),
        list(zip(first, second, strict=True)),
        np.hstack([first, second]),
        {0: first, 1: second},
    ]:
        assert policy.predict(np.zeros((2, 3)), action_masks=masks)[0].tolist() == [(2, 0), (0, 1)]
    assert policy.predict(np.zeros(3), action_masks=([0, 1, 0], [0, 1]))[0] == (1, 1)
    square = policy_for(spaces.Tuple([Discrete(2), Discrete(2)]))
    by_part = np.eye(2)[[1, 1]], np.eye(2)[[0, 0]]
    assert square.predict(np.zeros((2, 3)), action_masks=by_part)[0].tolist() == [(1, 0), (1, 0)]


def test_a_2_by_2_array_is_refused_with_both_spellings():
    policy = policy_for(MultiDiscrete([2, 2]))
    with_table = policy_for(MultiDiscrete([2, 2]), depends_on={1: 0})
    with pytest.raises(ValueError, match=r"depends_on=\{1: 0\}.*list or tuple"):
        policy.predict(SEEN.sample(), action_masks=np.eye(2))
    for mask in (np.eye(2), np.eye(2).tolist()):
        assert {tuple(with_table.predict(SEEN.sample(), action_masks=mask)[0]) for _ in range(9)} <= {(0, 0), (1, 1)}
    assert policy.predict(SEEN.sample(), action_masks=list(np.eye(2)))[0].tolist() == [0, 1]
