"""Weights that change within a session."""

import numpy as np
import pytest
import torch

from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.engines.paged import PagedEngine
from rllib_llm.engines.plain import PlainEngine
from rllib_llm.engines.tree import TreeEngine
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec, inspect_model
from rllib_llm.rollout.chat import ChatFormat
from tests.architectures import save_architecture
from tests.engines.test_engines import CONTEXTS, HEADER, finish, generate, requests_for
from tests.families import family_folder
from tests.modeling.test_images import CAT, request_for

each_engine = pytest.mark.parametrize("kind", [TreeEngine, PagedEngine, PlainEngine])


def policy_for(kind, folder, **options):
    return load_policy(ModelSpec(folder, prefix_tree=kind is not PlainEngine, **options))


def endless(context, length=20):
    return Request(np.array(context), length, 0, lambda _: False, may_continue=True)


@torch.no_grad()
def change_weights(policy):
    generator = torch.Generator().manual_seed(0)
    for weight in policy.parameters():
        weight += 0.05 * torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(
    ("name", "precision"), [("llama", "fp32"), ("llama", "bf16"), ("qwen3_5_text", "fp32")]
)
@each_engine
def test_replies_go_on_and_nothing_old_serves_a_later_request(
    tmp_path_factory, kind, name, precision
):
    folder = save_architecture(name, tmp_path_factory)
    policy, changed = (policy_for(kind, folder, precision=precision) for _ in range(2))
    change_weights(changed)
    engine, in_flight = kind(policy), [endless(context) for context in CONTEXTS]

    def later_requests():
        turns = [[*request.context, *request.token_ids, 30] for request in in_flight]
        return requests_for([*CONTEXTS, *turns], samples=1, max_tokens=4)

    with engine.session(Sampling()):
        for request in in_flight:
            engine.submit(request)
        engine.step()
        before = len(in_flight[0].token_ids)
        with engine.new_weights(3):
            change_weights(policy)
        finish(engine, requests_for(samples=1, max_tokens=1))  # The contexts are cached anew.
        while not all(request.finished for request in in_flight):
            engine.step()
        later = finish(engine, later_requests())
    assert 0 < before < 20
    assert all(r.weight_versions == [0] * before + [3] * (20 - before) for r in in_flight)
    for found, expected in zip(later, generate(kind(changed), later_requests()), strict=True):
        tolerance = 0.05 if precision == "bf16" else 1e-4
        assert found.logprobs[0] == pytest.approx(expected.logprobs[0], abs=tolerance)
        assert set(found.weight_versions) == {3}


def test_what_a_frozen_tower_made_of_a_picture_outlasts_new_weights(tmp_path_factory):
    folder = family_folder("smolvlm", tmp_path_factory)
    policy, chat, runs = load_policy(ModelSpec(folder)), ChatFormat(inspect_model(folder)), []
    policy.model.model.vision_model.register_forward_hook(lambda *_: runs.append(1))
    engine = TreeEngine(policy)
    for version in range(2):
        with engine.new_weights(version):
            pass
        generate(engine, [request_for(chat, "a<image>b", [CAT])])
    assert len(runs) == 1


def test_no_picture_features_of_old_weights_serve_a_later_request(tmp_path_factory):
    folder = family_folder("smolvlm", tmp_path_factory)
    policy, chat = load_policy(ModelSpec(folder)), ChatFormat(inspect_model(folder))
    engine, changed = TreeEngine(policy.requires_grad_()), load_policy(ModelSpec(folder))
    before, after, expected = (request_for(chat, "a<image>b", [CAT]) for _ in range(3))
    with engine.session(Sampling()):
        finish(engine, [before])
        with engine.new_weights(1):
            change_weights(policy)
        finish(engine, [after])
    change_weights(changed)
    generate(TreeEngine(changed), [expected])
    assert after.logprobs == pytest.approx(expected.logprobs, abs=1e-5)


@each_engine
def test_loading_the_same_weights_at_every_step_changes_no_sample(tiny_model, kind):
    policy = policy_for(kind, tiny_model)
    engine, requests = kind(policy, max_sequences=4), requests_for(may_continue=True)
    with engine.session(Sampling()):
        for request in requests:
            engine.submit(request)
        while not all(request.finished for request in requests):
            engine.step()
            with engine.new_weights(engine.weight_version + 1):
                assert torch.is_grad_enabled()  # A learner in this process may train here.
    for found, expected in zip(requests, generate(engine, requests_for()), strict=True):
        assert found.token_ids == expected.token_ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@each_engine
def test_a_load_that_fails_leaves_the_version_and_the_master_weights(tiny_model, kind):
    policy = policy_for(kind, tiny_model, precision="bf16")
    engine, masters = kind(policy), list(policy.parameters())
    with pytest.raises(OSError), engine.session(Sampling()), engine.new_weights(1):
        raise OSError
    assert engine.weight_version == 0
    with engine.new_weights(2):
        pass
    assert engine.weight_version == 2
    assert all(a is b for a, b in zip(policy.parameters(), masters, strict=True))


@pytest.mark.parametrize("kind", [TreeEngine, PagedEngine])
def test_the_cache_of_a_long_session_stays_within_its_budget(tiny_model, kind):
    engine = kind(policy_for(kind, tiny_model), max_cached_tokens=60)
    with engine.session(Sampling()):
        for number in range(30):
            finish(engine, [endless([5], 2), endless([4 + number, *HEADER], 2)])
            assert engine._cache.capacity < 100 and len(engine._cache._entries) < 20
