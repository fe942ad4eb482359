"""The default token budget. A GPU here is only its report of memory; tests/gpu has a real one."""

import numpy as np
import pytest
import torch

from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training import budget
from rllib_llm.training.budget import DeviceShare, TokenBudget, default_budget
from rllib_llm.training.memory import LearnerMemory, ModelSizes
from rllib_llm.training.parallel import ParallelLayout
from tests.plain import sequence_of

MIB = 2**20


def memory_of(policy, gpu_bytes=None, **layout):
    sizes = ModelSizes.of(policy.model)
    return LearnerMemory(sizes, policy.spec, ParallelLayout(**layout), gpu_bytes)


@pytest.mark.parametrize(("longest", "expected"), [(60, 572), (400, 1200), (8000, 9536)])
def test_only_a_model_without_trunks_needs_room_for_many_branches(tiny_model, longest, expected):
    memory = memory_of(load_policy(ModelSpec(tiny_model, cpu_kernels=False)))
    assert default_budget(memory, longest, keeps_trunks=False) == expected
    assert longest < default_budget(memory, longest) < expected


@pytest.mark.parametrize("gpu_mib", [100, 10**5])
def test_learners_that_share_a_micro_batch_get_a_larger_one(tiny_model, gpu_mib):
    policy = load_policy(ModelSpec(tiny_model, cpu_kernels=False))
    alone, shared = (
        default_budget(memory_of(policy, gpu_mib * MIB, world_size=4, sequence_size=size), 100)
        for size in (1, 4)
    )
    assert shared == pytest.approx(4 * alone, rel=0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_estimate_is_near_what_a_token_keeps(tiny_model, precision):
    policy = load_policy(ModelSpec(tiny_model, precision=precision, cpu_kernels=False))

    def kept_for(length):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            policy(policy.pack([sequence_of(np.full(length, 5), [6])]), 1.0)
        return sum(storage.nbytes() for storage in storages.values())

    per_token = (kept_for(200) - kept_for(100)) / 100
    assert per_token == pytest.approx(memory_of(policy).kept_per_token, rel=0.25)


def test_on_a_gpu_it_follows_the_size_and_free_memory_only_in_need(tiny_model, monkeypatch):
    policy, notes = load_policy(ModelSpec(tiny_model)), []
    monkeypatch.setattr(Policy, "device", torch.device("cuda"))
    monkeypatch.setattr(budget, "note_slowdown", notes.append)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)

    def default(total, free, **share):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * MIB, total * MIB))
        own = TokenBudget(policy, ParallelLayout(), DeviceShare(**share))
        return own.default(policy, longest=100, backward=True)

    usual = default(100, 100)
    assert 40 * MIB < usual * memory_of(policy).activations_per_token < 50 * MIB
    assert default(100, 70) == usual
    assert default(100, 100, fraction=0.05) == pytest.approx(usual / 20, rel=0.15)
    assert default(100, 100, frozen_bytes=50 * MIB) == pytest.approx(usual / 2, rel=0.1)
    assert default(10**5, 10**5) == 100 + budget.GPU_ROOM
    assert not notes
    assert (default(100, 30), default(100, 0)) == (usual // 2, 100)
    assert "less free memory" in notes[0]
