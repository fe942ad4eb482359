"""What FSDP and sequence parallelism do on a device, in a group of one. The CPU case checks it."""

import pytest
import torch
import torch.distributed as dist

from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.sharding import whole
from tests.gpu.helpers import on_both
from tests.plain import branching_sequences, gradients, plain_outputs, stock_model


@pytest.fixture
def group(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


@on_both
def test_a_model_read_as_shards_and_gathered_in_bf16_gives_the_stock_gradient(model, device, group):
    layout, device = ParallelLayout(is_sharded=True), torch.device(device)
    spec = ModelSpec(model, precision="bf16", activation_checkpointing=True)
    policy = load_policy(spec, bound_for=device, mesh=layout.shard_mesh(device))
    layout.place(policy, device)
    policy.sequence_group = group
    stock, sequences = stock_model(model), branching_sequences(header=200, samples=5, longest=200)
    found = policy(policy.pack(sequences), 0.7).logprobs
    expected = plain_outputs(stock, sequences, 0.7)[0]
    assert (found.cpu() - expected).abs().mean() < 0.02
    found.mean().backward()
    expected.mean().backward()
    ours = gradients(policy.model)
    for name, gradient in gradients(stock).items():
        assert ours[name].dtype == torch.float32
        assert (whole(ours[name]).cpu() - gradient).norm() < 0.1 * gradient.norm()
