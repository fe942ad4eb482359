"""The torch engine with its kernel and its CUDA graphs. tests/engines has its logic on a CPU."""

import warnings

import numpy as np
import pytest
import torch

from rllib_llm.engines.choice import torch_engine
from rllib_llm.engines.interface import Request, Sampling
from tests.architectures import ALL, save_architecture
from tests.engines.test_engines import (
    HEADER,
    assert_log_probs_are_the_models,
    finish,
    generate,
    requests_for,
)
from tests.gpu.helpers import gap_to_the_learner, needs_gpu, policy_on

pytestmark = needs_gpu


def endless(count, length):
    return [Request(np.array(HEADER * 9), length, seed, lambda _: False) for seed in range(count)]


@pytest.mark.parametrize("name", ALL)
def test_a_gpu_draws_the_samples_of_a_cpu(name, tmp_path_factory):
    folder, sampling = save_architecture(name, tmp_path_factory), Sampling(0.5, top_p=0.8)
    on_gpu, on_cpu = (
        generate(
            torch_engine(policy_on(device, folder, cpu_kernels=False)), requests_for(), sampling
        )
        for device in ("cuda", "cpu")
    )
    assert [r.token_ids for r in on_gpu] == [r.token_ids for r in on_cpu]
    assert_log_probs_are_the_models(folder, on_gpu, temperature=0.5)


@pytest.mark.parametrize("name", ALL)
def test_in_bf16_the_learner_agrees(name, tmp_path_factory):
    policy = policy_on("cuda", save_architecture(name, tmp_path_factory), precision="bf16")
    assert gap_to_the_learner(policy, generate(torch_engine(policy), requests_for())) < 0.03


@pytest.mark.parametrize("options", [{}, {"max_sequences": 20, "max_cached_tokens": 900}])
def test_graphs_outlive_no_growth_of_the_cache(model, options):
    engine = torch_engine(policy_on("cuda", model), **options)
    with engine.session(Sampling()):
        first = finish(engine, requests_for(samples=12, may_continue=True))
        longer = [[*request.context, *request.token_ids, 30] for request in first]
        second = finish(engine, requests_for(longer, samples=1) + endless(3, 400))
    assert_log_probs_are_the_models(model, first + second)


@pytest.mark.parametrize("options", [{"lora_rank": 4}, {"compile_layers": True}])
def test_adapters_and_compiled_layers(model, options):
    policy = policy_on("cuda", model, precision="bf16", **options)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    assert gap_to_the_learner(policy, generate(torch_engine(policy), endless(20, 30))) < 0.03


def test_the_host_waits_once_in_eight_steps_and_the_model_is_replayed(model):
    policy, passes = policy_on("cuda", model, precision="bf16"), []
    policy.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    engine, requests = torch_engine(policy), endless(4, 88)
    with engine.session(Sampling()):
        for request in requests:
            engine.submit(request)
        engine.step()
        passes.clear()
        with warnings.catch_warnings(record=True, action="always") as waits:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                while not requests[0].finished:
                    engine.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(wait.message) for wait in waits) == 80 / 8
    assert not passes


def test_graphs_follow_new_weights(model):
    policy = policy_on("cuda", model, precision="bf16")
    engine, in_flight, later = torch_engine(policy), endless(4, 40), endless(4, 40)
    with engine.session(Sampling()):
        for request in in_flight:
            engine.submit(request)
        engine.step()
        with engine.new_weights(1), torch.no_grad():
            for weight in policy.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.05)
        finish(engine, later)
    assert all(request.weight_versions == [0] * 8 + [1] * 32 for request in in_flight)
    assert gap_to_the_learner(policy, later) < 0.03 < gap_to_the_learner(policy, in_flight)
