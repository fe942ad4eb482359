"""The checks that run the algorithm as a user does, on a Ray cluster of their own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
import safetensors.torch
import torch

import rllib_llm
from rllib_llm.doctor import models
from rllib_llm.doctor.findings import CheckFailed, at_most
from rllib_llm.doctor.models import GAP_LIMITS, TEMPERATURE
from rllib_llm.doctor.torch_checks import PRECISION
from rllib_llm.engines.interface import Sampling
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.rollout.records import file_name, read_rollouts
from rllib_llm.storage import Folder
from rllib_llm.trajectory import TokenSequence

# vLLM caches prefixes in blocks of up to 128 tokens, so only a longer one can go stale.
ROWS = [{"prompt": "A long header. " * 12 + f"Task {number}:"} for number in range(4)]
GIB = 2**30


def whole_run(folder: Path) -> str:
    return _sampler_follows_the_learner(folder, engine="torch")


def vllm_full_update(folder: Path, **settings: Any) -> str:
    with _cluster():
        return _sampler_follows_the_learner(folder, engine="vllm", **settings)


def vllm_lora_update(folder: Path) -> str:
    return vllm_full_update(folder, lora_rank=8)


def vllm_ipc_transfer(folder: Path) -> str:
    return vllm_full_update(folder, weight_transfer="native", colocate=True)


def vllm_nccl_transfer(folder: Path) -> str:
    return vllm_full_update(folder, weight_transfer="native", num_learners=1, num_env_runners=1)


def vllm_tensor_parallel(folder: Path) -> str:
    return vllm_full_update(folder, tensor_parallel_size=2, num_learners=2, colocate=True)


def vllm_sleep(folder: Path) -> str:
    from rllib_llm.engines.vllm_engine import VllmEngine

    spec = ModelSpec(models.save_model(folder), precision="bf16")
    free_before = torch.cuda.mem_get_info()[0]
    engine = VllmEngine(spec, max_length=256, colocate=True, gpu_share=0.5)
    with contextlib.closing(engine):
        with engine.session(Sampling()):
            awake = free_before - torch.cuda.mem_get_info()[0]
        asleep = free_before - torch.cuda.mem_get_info()[0]
    return at_most(f"share of its {awake / GIB:.1f} GiB that it keeps asleep", asleep / awake, 0.25)


def ddp(folder: Path) -> str:
    return _two_learners_equal_one(folder, sharding="ddp")


def fsdp(folder: Path) -> str:
    return _two_learners_equal_one(folder, sharding="fsdp")


def split_sequences(folder: Path) -> str:
    return _two_learners_equal_one(folder, sharding="fsdp", sequence_parallel_size=2)


def score_by_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that hardly ever ties, so that every update moves the weights."""
    return [float(np.mean(ids)) for ids in completion_ids]


def _sampler_follows_the_learner(folder: Path, **settings: Any) -> str:
    model, limit = models.save_model(folder), GAP_LIMITS[PRECISION]
    with _running(model, rollout_dir=str(folder), **settings) as algorithm:
        algorithm.train()
        updated = algorithm.export_pretrained(folder / "updated")
        algorithm.train()
    first, second = (_sampled_in(folder, iteration) for iteration in (1, 2))
    before = at_most("log-prob gap before an update", models.sampler_gap(model, first), limit)
    after, to_old = (models.sampler_gap(weights, second) for weights in (updated, model))
    if to_old <= limit < after:
        raise CheckFailed(
            f"it still samples from the old weights after an update (gap {after:.2g})"
        )
    if to_old <= limit:
        raise CheckFailed("the update did not change the model")
    return f"{before}, {at_most('after it', after, limit)}"


def _two_learners_equal_one(folder: Path, **settings: Any) -> str:
    """In fp32, where the samples do not depend on how the prompts are shared out."""
    model, moments = models.save_model(folder), []
    with _cluster():
        for layout in ({}, {"num_learners": 2, "colocate": True, **settings}):
            with _running(model, engine="torch", precision="fp32", **layout) as algorithm:
                algorithm.train()
                chunks = map(safetensors.torch.load, algorithm.get_state()["optimizer"])
                moments.append({n: t for c in chunks for n, t in c.items() if n.endswith("_avg")})
    return models.gradients_agree(moments[1], moments[0], 1e-3)


@contextlib.contextmanager
def _cluster() -> Iterator[None]:
    """It claims more CPUs than a small machine has, so that every actor is placed."""
    rllib_llm.init(2, address="local", num_cpus=8, object_store_memory=GIB // 4)
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _running(model: str, **settings: Any) -> Iterator[Any]:
    config = (
        rllib_llm.GRPOConfig()
        .policy(model)
        .task(dataset=ROWS, reward=score_by_tokens)
        .generation(max_response_tokens=8, temperature=TEMPERATURE)
        # The checks judge the gap themselves, and say more about it.
        .training(lr=1e-2, num_unique_prompts_per_iter=len(ROWS), max_logprob_gap=None)
    )
    algorithm = config.update_from_dict(settings).build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def _sampled_in(folder: Path, iteration: int) -> list[TokenSequence]:
    return [
        TokenSequence(
            np.array(row["token_ids"]), np.array(row["loss_mask"]), np.array(row["logprobs"])
        )
        for row in read_rollouts(Folder.at(folder), file_name(iteration))
    ]
