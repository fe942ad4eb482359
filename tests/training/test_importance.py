"""The importance mask and its metrics, against a plain loop."""

import math

import pytest
import torch

from rllib_llm.modeling.policy import TokenOutputs
from rllib_llm.training.metrics import update_metrics
from rllib_llm.training.objective import Objective
from rllib_llm.training.update import UpdateReport

RATIOS = [0.1, 0.49, 0.51, 1.0, 3.0, 4.9, 5.1, 1e30]


def gradients_and_metrics(**settings):
    """Each token is a micro-batch, and the tokens are on two learners."""
    objective = Objective(kl_coeff=0.3, entropy_coeff=0.2, vf_loss_coeff=0.5, **settings)
    found, reports = [], [UpdateReport(), UpdateReport()]
    for number, ratio in enumerate(RATIOS):
        outputs = torch.tensor([[-1.0], [2.0], [0.5]], requires_grad=True)
        known = {"old_logprobs": -1.0, "sampler_logprobs": -1 - math.log(ratio), "advantages": 2.0}
        known |= {"reference_logprobs": -1.0, "values": 0.5, "returns": 1.5, "loss_weights": 0.25}
        batch = {name: torch.tensor([value]) for name, value in known.items()}
        batch["sequence_index"] = torch.tensor([0])
        loss, sums = objective.loss(TokenOutputs(*outputs), batch)
        found.append(torch.autograd.grad(loss, outputs)[0].flatten().tolist())
        reports[number % 2].add(tokens=1, **{name: value.item() for name, value in sums.items()})
    return found, update_metrics(reports)


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("mask", [(0.5, 5.0), (0.0, 4.0)])
def test_tokens_outside_the_mask_leave_the_loss_and_the_others_weigh_the_same(mask, cap):
    found, measured = gradients_and_metrics(importance_mask=mask, importance_cap=cap)
    weights = [min(r, cap or r) * (mask[0] <= r <= mask[1]) for r in RATIOS]
    for gradient, weight in zip(found, weights, strict=True):
        expected = [-2 * (weight if cap else 1) / 4, -0.2 / 4, -0.5 / 4] if weight else [0, 0, 0]
        assert gradient == pytest.approx(expected, rel=1e-5)
    assert measured["rollout/importance_masked_ratio"] == weights.count(0) / 8
    effective = sum(weights) ** 2 / sum(weight**2 for weight in weights)
    assert measured["rollout/effective_sample_size"] == pytest.approx(effective / 8, rel=1e-5)


@pytest.mark.parametrize(("mask", "masked", "effective"), [(None, 0, 1 / 8), ((6.0, 7.0), 1, 0)])
def test_the_metrics_with_no_token_masked_and_with_all(mask, masked, effective):
    _, measured = gradients_and_metrics(importance_mask=mask)
    assert measured["rollout/importance_masked_ratio"] == masked
    assert measured["rollout/effective_sample_size"] == pytest.approx(effective)
