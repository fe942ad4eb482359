import itertools

import numpy as np
import pytest
import torch
import transformers

from rllib_llm.engines import cohort
from rllib_llm.engines.choice import torch_engine
from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.engines.paged import PagedEngine
from rllib_llm.engines.plain import PlainEngine
from rllib_llm.engines.sampling import sample_tokens
from rllib_llm.engines.tree import TreeEngine
from rllib_llm.errors import ModelError
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from tests.architectures import ALL, ON_THE_TREE, save_architecture
from tests.plain import plain_outputs, sequence_of, stock_model
from tests.tiny import save_tiny_model

HEADER = list(range(4, 14))
CONTEXTS = [[*HEADER, 20], [*HEADER, 21, 22, 23], [5]]
on_the_tree = pytest.mark.parametrize("kind", [TreeEngine, PagedEngine])


def requests_for(contexts=CONTEXTS, samples=3, max_tokens=40, **options):
    def ends_turn(sampled):
        return sampled[-1] % 9 == 0

    return [
        Request(np.array(context), max_tokens, 100 * number + sample, ends_turn, **options)
        for number, context in enumerate(contexts)
        for sample in range(samples)
    ]


def finish(engine, requests):
    for request in requests:
        engine.submit(request)
    while not all(request.finished for request in requests):
        engine.step()
    return requests


def generate(engine, requests, sampling=None):
    with engine.session(sampling or Sampling()):
        return finish(engine, requests)


def assert_log_probs_are_the_models(folder, requests, temperature=1.0):
    sequences = [sequence_of(request.context, request.token_ids) for request in requests]
    expected = plain_outputs(stock_model(folder), sequences, temperature)[0]
    actual = torch.tensor([value for request in requests for value in request.logprobs])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def count_tokens(policy):
    counts = []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda module, inputs, _: counts.append(inputs[0].numel()))
    return counts


@pytest.fixture
def policy(tiny_model):
    return load_policy(ModelSpec(tiny_model))


@pytest.mark.parametrize(
    ("name", "kind"), [*((n, torch_engine) for n in ALL), *((n, PagedEngine) for n in ON_THE_TREE)]
)
def test_log_probs_are_those_of_the_tempered_full_vocabulary(name, kind, tmp_path_factory):
    folder = save_architecture(name, tmp_path_factory)
    policy = load_policy(ModelSpec(folder))
    requests = generate(kind(policy), requests_for(), Sampling(temperature=0.5, top_p=0.8))
    if policy.uses_tree:  # so that sequences leave its batch at different steps
        assert len({len(request.token_ids) for request in requests}) > 1
    assert_log_probs_are_the_models(folder, requests, temperature=0.5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *itertools.product(
            [TreeEngine, PagedEngine, PlainEngine],
            [{}, {"max_sequences": 2}, {"max_cached_tokens": 9}, {"max_cached_tokens": 150}],
        )
    ],
)
def test_samples_depend_on_the_seed_and_not_on_the_batch(tiny_model, policy, kind, options):
    expected = [request.token_ids for request in generate(TreeEngine(policy), requests_for())]
    other = load_policy(ModelSpec(tiny_model, prefix_tree=kind is not PlainEngine))
    assert [r.token_ids for r in generate(kind(other, **options), requests_for())] == expected
    assert len(set(map(tuple, expected))) == len(expected)


def test_each_distinct_token_is_computed_once_and_none_after_a_reply_ends(policy):
    counts = count_tokens(policy)
    requests = generate(TreeEngine(policy), requests_for())
    inputs = [[*request.context, *request.token_ids[:-1]] for request in requests]
    assert sum(counts) == len({tuple(ids[: n + 1]) for ids in inputs for n in range(len(ids))})


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_later_turn_computes_only_what_is_new(name, tmp_path_factory):
    folder = save_architecture(name, tmp_path_factory)
    policy = load_policy(ModelSpec(folder))
    engine, counts = TreeEngine(policy), count_tokens(policy)
    with engine.session(Sampling()):
        first = finish(engine, requests_for(may_continue=True))
        counts.clear()
        longer = [[*request.context, *request.token_ids, 30, 31] for request in first]
        second = finish(engine, requests_for(longer, samples=1))
    assert sum(counts) <= sum(2 + len(request.token_ids) for request in second)
    assert_log_probs_are_the_models(folder, second)


@pytest.mark.parametrize("head_size", [32, 96])
def test_the_decoding_kernel_over_two_turns(tmp_path, monkeypatch, head_size, each_vector_width):
    monkeypatch.delattr(cohort.Cohort, "_attend")
    folder = save_tiny_model(tmp_path, head_dim=head_size)
    engine = TreeEngine(load_policy(ModelSpec(folder)), max_sequences=9)  # It has many cohorts.
    with engine.session(Sampling()):
        first = finish(engine, requests_for(CONTEXTS[::-1], samples=5, may_continue=True))
        longer = [[*request.context, *request.token_ids, 30] for request in first]
        second = finish(engine, requests_for(longer, samples=2))
    assert max(len(request.token_ids) for request in second) > 16
    assert_log_probs_are_the_models(folder, first + second)


def test_the_decoding_kernel_beyond_one_panel_and_chunk(tmp_path, monkeypatch, each_vector_width):
    monkeypatch.delattr(cohort.Cohort, "_attend")
    folder = save_tiny_model(tmp_path, head_dim=32)
    requests = requests_for([HEADER * 15, HEADER * 7, [5]], samples=20)
    requests[0] = Request(requests[0].context, 300, 0, lambda sampled: False)
    generate(TreeEngine(load_policy(ModelSpec(folder))), requests)
    assert len(requests[0].token_ids) == 300
    assert_log_probs_are_the_models(folder, requests)


def test_fused_layers_over_two_turns(tmp_path, each_vector_width):
    folder = save_tiny_model(tmp_path, hidden_size=128, intermediate_size=512, head_dim=32)
    policy = load_policy(ModelSpec(folder))
    assert all("forward" in vars(layer) for layer in policy.model.model.layers)
    engine = TreeEngine(policy)
    with engine.session(Sampling()):
        first = finish(engine, requests_for(samples=5, may_continue=True))
        longer = [[*request.context, *request.token_ids, 30] for request in first]
        second = finish(engine, requests_for(longer, samples=2))
    assert_log_probs_are_the_models(folder, first + second)


@on_the_tree
def test_requests_may_join_while_others_decode(tiny_model, policy, kind):
    engine, requests = kind(policy), requests_for(samples=4)
    with engine.session(Sampling()):
        for request in requests[:-1]:
            engine.submit(request)
            engine.step()
        finish(engine, requests[-1:])
        while not all(request.finished for request in requests):
            engine.step()
    assert_log_probs_are_the_models(tiny_model, requests)


@on_the_tree
def test_no_cache_outlives_a_change_of_weights(policy, tmp_path, kind):
    engine = kind(policy)
    generate(engine, requests_for())
    other = save_tiny_model(tmp_path, seed=1)
    policy.model.load_state_dict(stock_model(other).state_dict())
    engine.weight_version = 7
    requests = generate(engine, requests_for())
    assert_log_probs_are_the_models(other, requests)
    assert all(r.weight_versions == [7] * len(r.token_ids) for r in requests)


@pytest.mark.parametrize("kind", [TreeEngine, PlainEngine])
def test_the_checkpoints_own_sampling_settings_are_ignored(policy, tmp_path, kind):
    folder = save_tiny_model(tmp_path)
    shipped = {"do_sample": True, "top_k": 1, "temperature": 0.1, "repetition_penalty": 5.0}
    transformers.GenerationConfig(**shipped, suppress_tokens=[7]).save_pretrained(folder)
    engine = kind(load_policy(ModelSpec(folder, prefix_tree=kind is TreeEngine)))
    requests = generate(engine, requests_for())
    expected = generate(TreeEngine(policy), requests_for())
    assert [r.token_ids for r in requests] == [r.token_ids for r in expected]
    assert_log_probs_are_the_models(folder, requests)


@pytest.mark.parametrize("penalty", [1.0, 1.5, 0.6])
@pytest.mark.parametrize("kind", [TreeEngine, PagedEngine, PlainEngine])
def test_greedy_decoding_is_that_of_transformers(tiny_model, kind, penalty):
    policy = load_policy(ModelSpec(tiny_model, prefix_tree=kind is not PlainEngine))
    engine = kind(policy, max_sequences=4)  # Later requests take the seats of earlier ones.
    requests = requests_for(samples=2, max_tokens=20)
    generate(engine, requests, Sampling(0, repetition_penalty=penalty))
    for request in requests[1::2]:
        ids = stock_model(tiny_model).generate(
            torch.tensor(request.context[None]),
            max_new_tokens=len(request.token_ids),
            repetition_penalty=penalty,
            eos_token_id=None,
        )
        assert request.token_ids == ids[0, len(request.context) :].tolist()
    assert_log_probs_are_the_models(tiny_model, requests)


def test_narrowed_samples_are_the_same_on_every_engine(tiny_model, policy):
    sampling = Sampling(0.8, top_p=0.9, top_k=12, min_p=0.05, repetition_penalty=2.0)
    plain = load_policy(ModelSpec(tiny_model, prefix_tree=False))
    engines = PlainEngine(plain), PagedEngine(policy), TreeEngine(policy, max_sequences=5)
    expected, *others = (generate(engine, requests_for(), sampling) for engine in engines)
    for requests in others:
        assert [r.token_ids for r in requests] == [r.token_ids for r in expected]
        assert_log_probs_are_the_models(tiny_model, requests, temperature=0.8)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0, 0.25, 0.15]),
        ({"top_p": 0.7}, [0, 2 / 3, 0, 1 / 3, 0]),
        ({"top_k": 3}, [0, 5 / 9, 0, 2.5 / 9, 1.5 / 9]),
        ({"top_k": 99}, [0.1, 0.5, 0, 0.25, 0.15]),
        ({"min_p": 0.4}, [0, 2 / 3, 0, 1 / 3, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, expected):
    logits, draws = torch.tensor([[0.1, 0.5, 0.0, 0.25, 0.15]]).log(), 5000
    generators = [np.random.default_rng(seed) for seed in range(draws)]
    tokens, _ = sample_tokens(logits, torch.zeros(draws).long(), generators, Sampling(**options))
    shares = np.bincount(tokens, minlength=5) / draws
    assert shares == pytest.approx(expected, abs=0.02)
    assert (shares == 0).tolist() == [share == 0 for share in expected]


def test_logits_that_are_not_finite_are_an_error():
    logits, generator = torch.full((1, 5), torch.nan), np.random.default_rng(0)
    with pytest.raises(ModelError, match="not finite"):
        sample_tokens(logits, torch.tensor([0]), [generator], Sampling())


def test_one_long_prompt_among_short_ones_keeps_the_cache_within_its_budget(policy):
    contexts = [[4] * 200, *([5 + n, 6, 7] for n in range(30))]
    engine, requests = TreeEngine(policy, max_cached_tokens=600), requests_for(contexts, 1, 4)
    with engine.session(Sampling()):
        for request in requests:
            engine.submit(request)
        while not all(request.finished for request in requests):
            engine.step()
            assert sum(cohort.num_context_tokens for cohort in engine._cohorts) <= 600


@on_the_tree
def test_in_bf16_large_attention_scores_do_not_part_sampler_from_learner(tmp_path, kind):
    policy = load_policy(ModelSpec(save_tiny_model(tmp_path, "qwen2"), precision="bf16"))
    for name, weight in policy.named_parameters():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            weight.data.view(-1, 4)[:, -1] = 20  # the pair that rotates least
    requests = generate(kind(policy), requests_for(may_continue=True))
    learner = policy(policy.pack([sequence_of(r.context, r.token_ids) for r in requests]), 1.0)
    sampler = torch.tensor([value for request in requests for value in request.logprobs])
    assert (learner.logprobs - sampler).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("kind", "name"),
    [(TreeEngine, "llama"), *((PlainEngine, n) for n in ("bloom", "mamba", "gemma2", "falcon_h1"))],
)
def test_a_free_seat_is_refilled_at_the_next_step(kind, name, tmp_path_factory):
    folder = save_architecture(name, tmp_path_factory)
    policy = load_policy(ModelSpec(folder, prefix_tree=kind is TreeEngine))
    engine, lengths = kind(policy, max_sequences=8), [30, *[2, 9, 4, 1, 6] * 5]
    requests = [
        Request(np.array(HEADER[: 2 + number % 7]), length, number, lambda _: False)
        for number, length in enumerate(lengths)
    ]
    counts, returned = count_tokens(policy), []
    with engine.session(Sampling()):
        for request in requests:
            engine.submit(request)
        while left := len(requests) - len(returned):
            before = sum(len(request.token_ids) for request in requests)
            returned += engine.step()
            assert sum(len(request.token_ids) for request in requests) - before == min(left, 8)
    assert sum(counts) <= sum(len(r.context) + len(r.token_ids) - 1 for r in requests)
    assert_log_probs_are_the_models(folder, requests)


def test_a_model_that_padding_disturbs_decodes_one_length_at_a_time(tiny_model):
    policy = load_policy(ModelSpec(tiny_model, prefix_tree=False))
    policy.model.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"attention_mask": None}), with_kwargs=True
    )
    requests = generate(PlainEngine(policy, max_sequences=4), requests_for())
    assert_log_probs_are_the_models(tiny_model, requests)
