import math

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from sb3_stateful import MaskedCategorical

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("huge", [1e9, math.inf, math.nan])
def test_an_illegal_logit_cannot_outweigh_the_mask(huge):
    probs = MaskedCategorical(logits=torch.tensor([0, 1, huge]), mask=[1, 1, 0]).probs
    assert probs.tolist() == [pytest.approx(1 / (1 + math.e)), pytest.approx(math.e / (1 + math.e)), 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_illegal_actions_have_probability_and_gradient_exactly_zero(dtype):
    logits, mask = (10 * torch.randn(64, 9)).to(dtype).requires_grad_(), torch.rand(64, 9) < 0.5
    mask[:, 4] = True
    distribution = MaskedCategorical(logits=logits, mask=mask)
    samples = distribution.sample((50,))
    (100 * distribution.entropy().sum() + distribution.log_prob(samples[0]).sum()).backward()
    assert mask.gather(1, samples.T).all()
    assert not distribution.probs[~mask].any() and not logits.grad[~mask].any()
    assert logits.grad.isfinite().all() and logits.grad[mask].any()


def test_it_equals_a_categorical_over_the_legal_actions():
    logits, other = torch.randn(2, 5, 6).requires_grad_()
    mask = torch.tensor([1, 0, 1, 1, 0, 0]).bool()
    ours, theirs = MaskedCategorical(logits, mask), Categorical(logits=logits[:, mask])
    pairs = [
        (ours.entropy(), theirs.entropy()),
        (ours.log_prob(torch.tensor(3)), theirs.log_prob(torch.tensor(2))),
        (
            kl_divergence(ours, MaskedCategorical(other, mask)),
            kl_divergence(theirs, Categorical(logits=other[:, mask])),
        ),
    ]
    torch.testing.assert_close(*zip(*pairs, strict=True))
    torch.testing.assert_close(*(torch.autograd.grad(sum(side).sum(), logits) for side in zip(*pairs, strict=True)))
    assert ours.expand((3, 5)).sample().shape == (3, 5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_legal_action_is_certain(dtype):
    logits = torch.randn(4).to(dtype).requires_grad_()
    distribution = MaskedCategorical(logits, [0, 0, 1, 0])
    log_prob, entropy = distribution.log_prob(distribution.sample()), distribution.entropy()
    (log_prob + entropy).backward()
    assert log_prob == 0 and entropy == 0 and not logits.grad.any()


def test_a_wide_distribution_can_be_masked_again_after_reading_probs():
    first, second = torch.rand(2, 8, 5000) < 0.5
    distribution = MaskedCategorical(torch.randn(8, 5000), first)
    torch.testing.assert_close(distribution.probs.sum(1), torch.ones(8))
    assert torch.equal(MaskedCategorical(distribution.logits, second).probs > 0, first & second)


@pytest.mark.parametrize("convert", [list, np.bool_, np.int8, np.float32, torch.tensor])
def test_the_type_of_the_mask_does_not_matter(convert):
    assert MaskedCategorical(torch.zeros(3), convert([1, 0, 1])).probs.tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 0, -math.inf], "additive"),
        (torch.ones(3, 2), "transposed"),
        (torch.ones(2, 4), r"\(2, 4\).*\(2, 3\)"),
        (torch.ones(2, 1), "one entry for each action"),
        ([[1, 0, 0], [0, 0, 0]], "Row 1 has no legal action"),
    ],
)
def test_a_bad_mask_gets_an_error_that_names_the_cause(mask, message):
    with pytest.raises(ValueError, match=message):
        MaskedCategorical(torch.zeros(2, 3), mask)
