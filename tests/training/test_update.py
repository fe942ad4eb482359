"""The update step against a loss that is written out here, on the stock model."""

import dataclasses
import math

import pytest
import torch

from rllib_llm.errors import ConfigError
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training import metrics
from rllib_llm.training.advantages import ESTIMATORS, grpo
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.losses import POLICY_LOSSES
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import Optimizer, StepSettings
from rllib_llm.training.plan import plan_update
from rllib_llm.training.samples import gather, scatter
from rllib_llm.training.update import Updater, UpdateReport, UpdateRequest
from tests.plain import gradients, plain_outputs, stock_model
from tests.training.helpers import group_of

LENGTHS = [1, 9, 4]
CONSTANT_LENGTH = 16


def make_batch(model, scores=([0, 1, 3], [2, 2, 2], [1, 0, 0])):
    """The second group ties. The sampler's log-probs are the model's own."""
    batch = TrainBatch([group_of(own, LENGTHS, number) for number, own in enumerate(scores)])
    stock = stock_model(model)
    for sample in batch.samples:
        sample.sequence.logprobs = plain_outputs(stock, [sample.sequence])[0].detach().numpy()
    batch.compute_advantages(grpo)
    return batch


def add_noisy_logprobs(batch, *names):
    own, generator = gather(batch.samples, "sampler_logprobs"), torch.Generator().manual_seed(0)
    for name in names:
        scatter(batch.samples, name, own + 0.4 * torch.randn(own.shape, generator=generator))


def request_for(batch, objective, *, aggregation="token_mean", count=1, budget=999, **options):
    batches = batch.optimizer_steps(count, aggregation, CONSTANT_LENGTH)
    plan = plan_update(batch.samples, batches, objective, num_learners=1)
    options.setdefault("steps", [StepSettings(lr=1e-2)] * count)
    return UpdateRequest(
        plan.batches[0],
        objective=objective,
        max_tokens_per_micro_batch=budget,
        parity_samples=plan.parity_samples,
        **options,
    )


def updater_for(model, **spec):
    policy = load_policy(ModelSpec(model, **spec))
    return policy, Updater(policy, Optimizer(policy))


def written_out(stock, batch, name, aggregation):
    per_sequence = []
    for sample in batch.samples:
        logprobs, entropy = plain_outputs(stock, [sample.sequence], 0.8)
        known = {key: torch.tensor(values) for key, values in sample.per_token.items()}
        log_ratio, advantages = logprobs - known["old_logprobs"], known["advantages"]
        ratio = (log_ratio.mean().expand_as(logprobs) if name == "gspo" else log_ratio).exp()
        if name == "cispo":
            loss = -ratio.clamp(0.8, 1.28).detach() * advantages * logprobs
        else:
            loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
        drift = known["reference_logprobs"] - logprobs
        per_sequence.append(loss + 0.1 * (drift.exp() - drift - 1) - 0.05 * entropy)
    if aggregation == "sequence_mean":
        return torch.stack([losses.mean() for losses in per_sequence]).mean()
    everything = torch.cat(per_sequence)
    count = len(everything) if aggregation == "token_mean" else len(per_sequence) * CONSTANT_LENGTH
    return everything.sum() / count


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_loss_and_gradient_are_the_formulas_for_any_token_budget(tiny_model, name, aggregation):
    batch, stock = make_batch(tiny_model), stock_model(tiny_model)
    add_noisy_logprobs(batch, "old_logprobs", "reference_logprobs")
    loss = written_out(stock, batch, name, aggregation)
    loss.backward()
    expected = gradients(stock)
    objective = Objective(
        POLICY_LOSSES[name], clip_high=0.28, kl_coeff=0.1, entropy_coeff=0.05, temperature=0.8
    )
    policy, updater = updater_for(tiny_model)
    for budget in (1, 20, 999):
        request = request_for(batch, objective, aggregation=aggregation, budget=budget)
        sums = updater.accumulate_gradients(request, 0, UpdateReport())
        assert sums["loss"] == pytest.approx(loss.item(), abs=1e-5)
        torch.testing.assert_close(gradients(policy.model), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_is_on_the_tree_and_independent_of_the_budget(tiny_model, estimator):
    policy, updater = updater_for(tiny_model, has_value_head=True)
    torch.nn.init.normal_(policy.value_head.weight, std=0.1)
    found, saved = [], []
    for budget in (1, 999):
        batch, report = make_batch(tiny_model), UpdateReport()
        add_noisy_logprobs(batch, "teacher_logprobs")
        updater.score(policy, batch.samples, "old_logprobs", 1.0, budget)
        batch.compute_advantages(ESTIMATORS[estimator])
        request = request_for(batch, Objective(vf_loss_coeff=0.5), budget=budget)
        updater.accumulate_gradients(request, 0, report)
        found.append(gradients(policy))
        saved.append(1 - report.sums["packed_tokens"] / report.sums["unpacked_tokens"])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    assert found[0]["value_head.weight"].any() and min(saved) > 0.3


def test_a_tied_group_is_skipped_but_stays_in_the_denominator(tiny_model):
    batch, stock = make_batch(tiny_model), stock_model(tiny_model)
    policy, updater = updater_for(tiny_model)
    sums = updater.accumulate_gradients(request_for(batch, Objective()), 0, UpdateReport())
    logprobs, _ = plain_outputs(stock, [sample.sequence for sample in batch.samples])
    (-(gather(batch.samples, "advantages") * logprobs).mean()).backward()
    assert sums["tokens"] == 2 * sum(LENGTHS)
    torch.testing.assert_close(gradients(policy.model), gradients(stock), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("count", "trust", "passes"), [(1, False, 1), (3, True, 3), (3, False, 4)])
def test_old_log_probs_get_a_pass_of_their_own_only_when_needed(tiny_model, count, trust, passes):
    policy, updater = updater_for(tiny_model)
    calls = []
    policy.register_forward_hook(lambda *_: calls.append(1))
    batch = make_batch(tiny_model, [[0, 1, 3]] * 3)
    updater.update(request_for(batch, Objective(), count=count, trust_sampler=trust))
    assert len(calls) == passes
    old, sampler = (gather(batch.samples, name) for name in ("old_logprobs", "sampler_logprobs"))
    torch.testing.assert_close(old, sampler, atol=1e-5, rtol=0)


def test_the_sampler_is_checked_even_when_every_group_ties(tiny_model):
    batch = make_batch(tiny_model, [[1, 1, 1]])
    for sample in batch.samples:
        sample.sequence.logprobs += 0.25
    report = updater_for(tiny_model)[1].update(request_for(batch, Objective()))
    measured = metrics.update_metrics([report])
    assert measured["rollout/logprob_gap"] == pytest.approx(0.25, abs=1e-5)
    assert measured["actor/grad_norm"] == measured["actor/pg_loss"] == 0


@pytest.mark.parametrize(("gap", "weight"), [(0.5, math.exp(0.5)), (3.0, 2.0)])
def test_importance_weights_are_truncated(tiny_model, gap, weight):
    policy, updater = updater_for(tiny_model)
    found = []
    for cap in (None, 2.0):
        batch = make_batch(tiny_model)
        for sample in batch.samples:
            sample.sequence.logprobs -= gap
        request = request_for(batch, Objective(importance_cap=cap))
        updater.accumulate_gradients(request, 0, UpdateReport())
        found.append(gradients(policy))
    scaled = {name: weight * gradient for name, gradient in found[0].items()}
    torch.testing.assert_close(found[1], scaled, atol=1e-5, rtol=0)


def test_the_actors_metrics(tiny_model):
    batch, stock = make_batch(tiny_model, [[0, 1, 3]]), stock_model(tiny_model)
    # Advantages by sequence: negative (1 token), negative (9), positive (4).
    ratios = torch.tensor([4.0] + [0.5] * 2 + [1.0] * 7 + [1.5] + [1.0] * 3)
    scatter(batch.samples, "old_logprobs", gather(batch.samples, "sampler_logprobs") - ratios.log())
    request = request_for(batch, Objective(clip_dual=3.0), budget=10)
    request.steps = [StepSettings(lr=0.0, grad_clip=1e-3)] * 2
    measured = metrics.update_metrics([updater_for(tiny_model)[1].update(request)])

    logprobs, entropy = plain_outputs(stock, [sample.sequence for sample in batch.samples])
    advantages, is_free = gather(batch.samples, "advantages"), ratios == 1
    (-(advantages * logprobs)[is_free].sum() / 14).backward()
    bounded = torch.tensor([3.0] + [0.8] * 2 + [1.0] * 7 + [1.2] + [1.0] * 3)
    expected = {
        "actor/pg_loss": -(advantages * bounded).mean().item(),
        "actor/entropy": entropy.mean().item(),
        "actor/grad_norm": math.hypot(*(g.norm() for g in gradients(stock).values())),
        "actor/pg_clipfrac": 3 / 14,
        "actor/pg_clipfrac_lower": 1 / 14,
        "actor/ppo_kl": -math.log(4 * 0.5 * 0.5 * 1.5) / 14,
    }
    assert {name: measured[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_gradient_that_is_not_finite_is_skipped_and_reported(tiny_model):
    policy, updater = updater_for(tiny_model)
    before = {name: weight.clone() for name, weight in policy.state_dict().items()}
    objective = Objective(lambda tokens: tokens.logprobs / 0)
    report = updater.update(request_for(make_batch(tiny_model), objective))
    assert metrics.update_metrics([report])["actor/skipped_updates"] == 1
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)
    assert math.isfinite(
        *updater.update(request_for(make_batch(tiny_model), Objective())).grad_norms
    )


def test_a_rate_of_a_millionth_moves_a_weight_of_one_in_bf16(tiny_model):
    policy, updater = updater_for(tiny_model, precision="bf16")
    weight = policy.model.model.norm.weight
    assert (weight == 1).all()
    updater.update(request_for(make_batch(tiny_model), Objective(), steps=[StepSettings(1e-6)]))
    assert (weight - 1).abs().median().item() == pytest.approx(1e-6, rel=0.1)


def test_steps_equal_those_of_torchs_adamw_with_clipping(tiny_model):
    batch, stock = make_batch(tiny_model), stock_model(tiny_model)
    settings = StepSettings(1e-3, weight_decay=0.1, grad_clip=0.05, adam_betas=(0.8, 0.9))
    policy, updater = updater_for(tiny_model)
    objective = Objective(lambda tokens: -tokens.advantages * tokens.logprobs)
    updater.update(request_for(batch, objective, steps=[settings, dataclasses.replace(settings)]))
    adam = torch.optim.AdamW(stock.parameters(), 1e-3, betas=(0.8, 0.9), weight_decay=0.1)
    for _ in range(2):
        logprobs, _ = plain_outputs(stock, [sample.sequence for sample in batch.samples])
        (-(gather(batch.samples, "advantages") * logprobs).mean()).backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.05)
        adam.step()
        adam.zero_grad()
    torch.testing.assert_close(policy.model.state_dict(), stock.state_dict(), atol=2e-5, rtol=0)


def test_a_masked_reply_counts_in_the_baseline_but_not_in_the_loss():
    group = group_of([0, 1, 2], LENGTHS)
    group.episodes[1].finish_reason = "length"
    batch = TrainBatch([group])
    batch.compute_advantages(grpo)
    [step] = batch.optimizer_steps(1, "token_mean", CONSTANT_LENGTH, mask_truncated=True)
    assert [sample.loss_weight for sample in step] == [1 / 5, 1 / 5]
    assert gather(step, "advantages").tolist() == pytest.approx([-1, 1, 1, 1, 1], abs=1e-5)


def test_a_loss_that_takes_its_own_mean_is_refused(tiny_model):
    request = request_for(make_batch(tiny_model), Objective(lambda tokens: tokens.logprobs.mean()))
    with pytest.raises(ConfigError, match="one loss per token"):
        updater_for(tiny_model)[1].update(request)


def test_scores_are_read_only_after_the_last_micro_batch(tiny_model):
    """Reading them makes the host wait for a GPU."""
    policy, updater = updater_for(tiny_model)
    samples, stored_at_each_pass = make_batch(tiny_model).samples, []
    policy.register_forward_pre_hook(
        lambda *_: stored_at_each_pass.append(sum("old_logprobs" in s.per_token for s in samples))
    )
    updater.score(policy, samples, "old_logprobs", 1.0, budget=1)
    assert len(stored_at_each_pass) > 1
    assert not any(stored_at_each_pass)
    assert all("old_logprobs" in sample.per_token for sample in samples)
