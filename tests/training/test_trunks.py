"""Prefixes that several micro-batches share, against the same sequences in a single one."""

import contextlib
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rllib_llm.engines.choice import torch_engine
from rllib_llm.modeling import trunk
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec, inspect_model
from rllib_llm.rollout.chat import ChatFormat
from rllib_llm.training import metrics
from rllib_llm.training.losses import POLICY_LOSSES
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import Optimizer
from rllib_llm.training.parallel import in_lockstep
from rllib_llm.training.passes import TrunkCosts, directions_of, schedule_passes
from rllib_llm.training.samples import Sample, gather
from rllib_llm.training.update import Updater, UpdateReport, UpdateRequest
from tests.architectures import save_architecture
from tests.families import family_folder
from tests.modeling.test_images import PROMPTS, request_for, sampled
from tests.modeling.test_packing import distinct_prefixes
from tests.plain import branching_sequences, gradients, sequence_of
from tests.tiny import save_tiny_model

WHOLE = 10**6
# This loss needs a reply's log-probs together, although its first ones come from a trunk.
OBJECTIVE = Objective(POLICY_LOSSES["gspo"], entropy_coeff=0.1, temperature=0.7)
RUNS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 6)), min_size=1, max_size=4)
SEQUENCES = st.lists(RUNS.map(lambda runs: np.repeat(*zip(*runs, strict=True))), max_size=10)
FREE = TrunkCosts(time=0)


def samples_of(sequences):
    rng = np.random.default_rng(0)
    return [
        Sample(each, 0, {"advantages": rng.standard_normal(each.num_sampled, "f")}, 0.02)
        for each in sequences
    ]


def one_step(policy, sequences, budget, objective=OBJECTIVE):
    """The gradient, the log-probs of a pass that only scores, and the report."""
    updater, samples, report = (
        Updater(policy, Optimizer(policy)),
        samples_of(sequences),
        UpdateReport(),
    )
    updater.score(policy, samples, "scored", objective.temperature, budget)
    with policy.accumulating_in_place():
        updater.accumulate_gradients(UpdateRequest([samples], [None], objective, budget), 0, report)
    return gradients(policy), gather(samples, "scored"), report


def assert_trunks_change_nothing(policy, sequences, budgets=(1, 30)):
    *expected, whole = one_step(policy, sequences, WHOLE)
    largest = max(gradient.abs().max().item() for gradient in expected[0].values())
    assert largest > 1e-3
    for budget in budgets:
        *found, report = one_step(policy, sequences, budget)
        assert_close(found[0], expected[0], atol=1e-4 * largest, rtol=0)
        assert_close(found[1], expected[1], atol=1e-4, rtol=0)
        assert report.sums["unpacked_tokens"] == whole.sums["unpacked_tokens"]
        assert report.sums["packed_tokens"] < 1.3 * whole.sums["packed_tokens"]


CHECKPOINTING = {"activation_checkpointing": True}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_text", CHECKPOINTING),
        ("gpt2", {}),
        ("wide_llama", CHECKPOINTING),
        # The first layer's keys and values then need no gradient.
        ("llama", {"lora_rank": 2, "lora_target_modules": ("q_proj",), "cpu_kernels": False}),
        ("qwen3_5_text", CHECKPOINTING),
        pytest.param("falcon_h1", {}, marks=pytest.mark.slow),
        pytest.param("zamba2", CHECKPOINTING, marks=pytest.mark.slow),
        pytest.param(
            "qwen2",
            CHECKPOINTING | {"compile_layers": True},
            marks=[pytest.mark.slow, pytest.mark.thorough],
        ),
    ],
)
def test_trunks_change_neither_scores_nor_gradients(name, options, tmp_path_factory):
    policy = load_policy(ModelSpec(save_architecture(name, tmp_path_factory), **options))
    assert_trunks_change_nothing(policy, branching_sequences(header=12, prompts=2))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_trunk_holds_pictures(name, tmp_path_factory):
    folder = family_folder(name, tmp_path_factory)
    policy, chat = load_policy(ModelSpec(folder)), ChatFormat(inspect_model(folder))
    requests = [request_for(chat, *prompt, seed) for prompt in PROMPTS[:3] for seed in (0, 1)]
    assert_trunks_change_nothing(policy, sampled(torch_engine(policy), requests), budgets=[1])


@pytest.mark.parametrize("model_type", ["jamba", "diffllama"])
def test_a_model_that_cannot_keep_a_trunk_computes_the_prefix_again(model_type, tmp_path_factory):
    """Mamba 1 takes up no state, and a differential attention asks twice from one module."""
    if model_type == "jamba":
        folder = save_architecture(model_type, tmp_path_factory)
    else:
        folder = save_tiny_model(tmp_path_factory.mktemp(model_type), model_type)
    policy, sequences = load_policy(ModelSpec(folder)), branching_sequences(prompts=1)
    (found, _, report), (expected, *_) = (one_step(policy, sequences, n) for n in (1, WHOLE))
    assert policy.uses_tree and report.sums["packed_tokens"] == report.sums["unpacked_tokens"]
    assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_long_prompt_is_computed_once_whatever_the_budget(tiny_model):
    """A tenth of the lengths in benchmarks/sharing.py."""
    rng, policy = np.random.default_rng(0), load_policy(ModelSpec(tiny_model))
    prompt = rng.integers(4, 40, 800).tolist()
    sequences = [sequence_of(prompt, [4 + n, *rng.integers(4, 40, 199)]) for n in range(8)]
    expected, _, whole = one_step(policy, sequences, WHOLE)
    for budget in (None, 410):
        found, _, report = one_step(policy, sequences, budget)
        assert_close(found, expected, atol=1e-5, rtol=0)
        assert report.sums["packed_tokens"] == 800 + 8 * 199
        assert report.sums["flops"] == pytest.approx(whole.sums["flops"], rel=1e-3)
        assert metrics.update_metrics([report])["perf/tree_saved_ratio"] > 0.65


def test_many_gradients_in_bf16_are_summed_without_loss():
    source, kept = torch.ones(1, dtype=torch.bfloat16, requires_grad=True), trunk.Trunk(1)
    kept.keep("keys", source * 1)
    for _ in range(512):
        trunk.Graft(kept).joined("keys", source[:0].detach()).sum().backward()
    kept.backward(0 * source.sum())
    assert source.grad.item() == 512


@pytest.mark.parametrize("fails", [False, True])
def test_no_trunk_outlives_its_step(tiny_model, monkeypatch, fails):
    policy, kept = load_policy(ModelSpec(tiny_model, **CHECKPOINTING)), []
    keep = trunk.Trunk.keep
    monkeypatch.setattr(
        trunk.Trunk, "keep", lambda *given: kept.append(weakref.ref(given[2])) or keep(*given)
    )
    objective = dataclasses.replace(OBJECTIVE, kl_coeff=float(fails))  # There is no reference.
    with pytest.raises(KeyError) if fails else contextlib.nullcontext():
        one_step(policy, branching_sequences(prompts=1), 1, objective)
    gc.collect()
    assert kept and not any(tensor() is not None for tensor in kept)


def test_a_trunk_is_freed_before_the_next_one_begins(tiny_model):
    policy, leaves, alive = load_policy(ModelSpec(tiny_model)), [], []

    def watch(_, arguments):
        if continued := arguments[0].graft.continues:
            leaves.append(weakref.ref(continued.leaves("features")[0]))
        else:
            alive.append(sum(leaf() is not None for leaf in leaves))

    policy.register_forward_pre_hook(watch)
    one_step(policy, [sequence_of([p] * 9, [r, 4]) for p in (8, 9) for r in (5, 6)], budget=1)
    assert leaves and alive == [0] * 4


@given(SEQUENCES, st.integers(1, 40), st.sampled_from([FREE, TrunkCosts(8, 3, 0.25)]))
def test_a_schedule_covers_each_sequence_once_within_the_budget(sequences, budget, costs):
    schedule, covered, open_passes = schedule_passes(sequences, budget, costs), [], []
    for each, direction in zip(schedule, directions_of(schedule), strict=True):
        if direction < 0:
            assert open_passes.pop() is each
            continue
        assert each.parent is (open_passes[-1] if open_passes else None)
        part, start = [sequences[i] for i in each.members], each.parent.stop if each.parent else 0
        if each.parent:
            prefix = sequences[each.parent.members[0]][:start].tolist()
            assert all(ids[:start].tolist() == prefix and len(ids) > start for ids in part)
        held = costs.memory * len(open_passes) + costs.memory_per_token * start
        assert len(part) == 1 or len(distinct_prefixes(part)) + held <= budget
        covered += [] if each.stop else each.members
        open_passes.append(each)
    assert not open_passes and sorted(covered) == list(range(len(sequences)))
    assert len(schedule) <= 2 or len(distinct_prefixes(sequences)) > budget


def test_a_group_that_fits_is_not_split_to_fill_a_micro_batch():
    sequences = [np.array([group] * 100 + [n] * 10) for group in (8, 9) for n in range(4)]
    schedule = schedule_passes(sequences, 250, TrunkCosts(time=64))
    assert [each.members for each in schedule[::2]] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_micro_batches_are_of_even_size():
    schedule = schedule_passes([np.array([n] * 10) for n in range(10)], 95, FREE)
    assert [len(each.members) for each in schedule[::2]] == [5, 5]


@given(st.lists(SEQUENCES, min_size=2, max_size=4), st.integers(1, 12))
def test_sharded_learners_go_forward_and_backward_together(shares, budget):
    schedules = [schedule_passes(share, budget, FREE) for share in shares]
    directions = np.zeros((len(shares), max(map(len, schedules)) + 1), np.int32)
    for row, schedule in zip(directions, schedules, strict=True):
        row[: len(schedule)] = directions_of(schedule)
    merged = [in_lockstep(own, directions, rank) for rank, own in enumerate(schedules)]
    for own, filled in zip(schedules, merged, strict=True):
        assert [each for each in filled if each.members] == own
        assert directions_of(filled) == directions_of(merged[0])
