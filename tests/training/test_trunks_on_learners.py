"""Learners whose trunks differ in number and depth, against one learner with a single pass."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training.optimizer import Optimizer
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.samples import gather
from rllib_llm.training.sharding import whole
from rllib_llm.training.update import UpdateHooks, Updater, UpdateReport, UpdateRequest
from tests.architectures import save_architecture
from tests.plain import branching_sequences
from tests.training.test_trunks import CHECKPOINTING, OBJECTIVE, WHOLE, one_step, samples_of

CPU = torch.device("cpu")
MODELS = [
    ("qwen3", {}),
    ("gemma2", CHECKPOINTING | {"lora_rank": 2}),
    ("qwen3_5_text", CHECKPOINTING),
]
# Nested trunks beside a single one, beside none, and beside no work at all.
SHARES = [(slice(0, 7), slice(7, 9)), (slice(8, 9), slice(0, 8)), (slice(0, 9), slice(0, 0))]


def loaded(spec):
    torch.manual_seed(0)
    return load_policy(spec)


def compare(spec, layout):
    sequences, policy = branching_sequences(), loaded(spec)
    expected, scores, _ = one_step(loaded(spec), sequences, WHOLE)
    layout.place(policy, CPU)
    wrapped = policy if layout.is_sharded else DistributedDataParallel(policy)
    hooks = UpdateHooks(wrapped) if layout.is_sharded else UpdateHooks(wrapped, wrapped.no_sync)
    updater = Updater(policy, Optimizer(policy), layout, hooks)
    for share in SHARES:
        samples = samples_of(sequences)
        own = samples[share[layout.rank]]
        updater.score(policy, own, "scored", OBJECTIVE.temperature, 1)
        parts = scores.split([sequence.num_sampled for sequence in sequences])
        for sample, wanted in zip(samples, parts, strict=True):
            assert sample not in own or gather([sample], "scored").allclose(wanted, atol=1e-4)
        updater.accumulate_gradients(UpdateRequest([own], [None], OBJECTIVE, 1), 0, UpdateReport())
        found = {name: whole(w.grad) for name, w in policy.trainable_weights().items()}
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
        policy.zero_grad()


def learn(rank, store, specs):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
    for spec in specs:
        for is_sharded in (False, True):
            compare(spec, ParallelLayout(2, is_sharded, rank=rank))
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp_give_the_gradient_of_one_learner(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    specs = [ModelSpec(save_architecture(name, tmp_path_factory), **own) for name, own in MODELS]
    torch.multiprocessing.spawn(learn, (tmp_path / "store", specs), nprocs=2)
