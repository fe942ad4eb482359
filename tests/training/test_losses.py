import math

import pytest
import torch

from rllib_llm.training.losses import POLICY_LOSSES, LossInputs, kl_penalty, value_loss


def loss_and_gradient(name, ratios, advantages, sequences=None, **clips):
    old = torch.full((len(ratios),), -2.0, dtype=torch.float64)
    logprobs = (old + torch.tensor(ratios, dtype=torch.float64).log()).requires_grad_()
    index = torch.tensor(sequences or range(len(ratios)))
    tokens = LossInputs(logprobs, old, torch.tensor(advantages).double(), old, index, **clips)
    loss, clipped = POLICY_LOSSES[name](tokens)
    loss.sum().backward()
    return loss.tolist(), logprobs.grad.tolist(), clipped.tolist()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient", "clipped"),
    [
        (1.0, 2, -2, -2, False),
        (1.25, 2, -2.5, -2.5, False),
        (1.5, 2, -2.56, 0, True),
        (0.5, 2, -1, -1, False),
        (0.5, -2, 1.6, 0, True),
        (5.0, -2, 10, 10, False),
        (15.0, -2, 20, 0, False),
    ],
)
def test_the_clipped_loss_with_dapos_bounds(ratio, advantage, loss, gradient, clipped):
    found = loss_and_gradient("clipped", [ratio], [advantage], clip_high=0.28, clip_dual=10)
    assert found == (pytest.approx([loss]), pytest.approx([gradient]), [clipped])


def test_gspo_clips_on_the_geometric_mean_of_each_sequence():
    loss, gradient, clipped = loss_and_gradient("gspo", [2, 0.605, 2, 2], [1] * 4, [0, 0, 1, 1])
    assert loss == pytest.approx([-1.1, -1.1, -1.2, -1.2])
    assert gradient == pytest.approx([-1.1, -1.1, 0, 0])
    assert clipped == [False, False, True, True]


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    loss, gradient, clipped = loss_and_gradient("cispo", [3, 1.1, 0.1], [2, 2, -1])
    assert gradient == pytest.approx([-2.4, -2.2, 0.8])
    assert loss[0] == pytest.approx(-2.4 * (math.log(3) - 2))
    assert clipped == [True, False, True]


@pytest.mark.parametrize("name", POLICY_LOSSES)
@pytest.mark.parametrize("log_ratio", [100, -100])
def test_a_huge_log_ratio_stays_finite_in_fp32(name, log_ratio):
    logprobs = torch.zeros(2, requires_grad=True)
    old = torch.full((2,), -float(log_ratio))
    tokens = LossInputs(logprobs, old, torch.tensor([1.0, -1.0]), old, torch.arange(2))
    loss = POLICY_LOSSES[name](tokens).loss + kl_penalty(logprobs, old, "k3")
    loss.sum().backward()
    assert loss.isfinite().all() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("estimator", "expected"), [("k1", 0.5), ("k2", 0.125), ("k3", math.exp(-0.5) - 1 + 0.5)]
)
def test_kl_estimators(estimator, expected):
    found = kl_penalty(torch.tensor(-1.0), torch.tensor(-1.5), estimator)
    assert found.item() == pytest.approx(expected)


def test_the_value_loss_is_the_worse_of_clipped_and_unclipped():
    values, old, returns = torch.tensor([0.9, -1.0, 0.1]), torch.zeros(3), torch.ones(3)
    assert value_loss(values, old, returns, 0.2).tolist() == pytest.approx([0.32, 2, 0.405])
    assert value_loss(values, old, returns, None)[0].item() == pytest.approx(0.005)
