"""Runs the learner's code as one GPU of many would, but on tensors that have only shapes.

The tensors claim to be on the CPU, since fake CUDA tensors have no backward pass. So what the
product does differently on a GPU is put in here, with kernels that allocate what the real ones do.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from rllib_llm.modeling import loading, logprobs, packing
from rllib_llm.modeling.piecewise import replace_weights
from rllib_llm.training import budget, samples, sharding, update


class PeakTracker(MemTracker):
    """Without the statistics of each module, which allow only one pass and are slow."""

    def _ignore(self, *arguments):
        pass

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = _ignore

    def bytes_at(self, moment: str) -> int:
        """`moment` is "current" or "peak"."""
        return self.get_tracker_snapshot(moment)[torch.device("cpu")]["Total"]


@contextlib.contextmanager
def fake_gpu(world_size: int, gpu_bytes: float) -> Iterator[None]:
    """As the first of `world_size` learners. The others take the same passes."""
    item = torch.bfloat16.itemsize
    chunk = int(gpu_bytes * logprobs.FUSED_MEMORY_SHARE) // (2 * item)
    softmax = logprobs._Softmax(_row_statistics, lambda logits, *_: logits.clone(), chunk)
    replacements = [
        (loading, "_read", _without_files),
        # Weights are already where they belong, and torch cannot move fake ones.
        (torch.nn.Module, "_apply", lambda module, *_: module),
        (logprobs, "_softmax_for", lambda *_: softmax),
        (packing, "TreeAttention", lambda *_: lambda *inputs: _Flash.apply(*inputs[:3])),
        (sharding, "widen_embeddings", lambda policy: None),  # Only a CPU needs it.
        (budget, "gpu_bytes_of", lambda device: gpu_bytes),
        (update.ParallelLayout, "with_fillers", lambda self, schedule, *_: schedule),
        (update, "micro_batch", _real_micro_batch),
        (update, "scatter", _scatter_zeros),
        (update, "_compare_with_sampler", lambda *_: None),
    ]
    with contextlib.ExitStack() as stack:
        if world_size > 1:
            dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
            stack.callback(dist.destroy_process_group)
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    with FakeTensorMode(allow_non_fake_inputs=True), _AnswersOne():
        yield


class _AnswersOne(TorchDispatchMode):
    """Whoever reads a value gets 1 or true, so each probe passes and each gradient is finite."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        return function(*args, **kwargs or {})


class _Flash(torch.autograd.Function):
    """Like FlexAttention, it keeps its inputs, its output and one number for each query."""

    @staticmethod
    def forward(ctx, query, key, value):
        output = torch.empty_like(query)
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:2]).float())
        return output

    @staticmethod
    def backward(ctx, output_grad):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def _row_statistics(logits, temperature):
    return tuple(logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))


def _real_micro_batch(part, logprobs):
    """It is put together on the host, from values."""
    with unset_fake_temporarily():
        batch = samples.micro_batch(part, torch.zeros(logprobs.shape))
    return batch | {"old_logprobs": logprobs.detach()}


def _scatter_zeros(part, name, values):
    for sample in part:
        sample.per_token[name] = sample.sequence.logprobs


def _without_files(model_id, keep=None, *_):
    """What transformers would have read."""
    config = transformers.AutoConfig.from_pretrained(model_id)
    model = loading.empty_model(config)
    weights = {weight: torch.empty(weight.shape) for weight in model.parameters()}
    kept = {old: keep(new) if keep and new.ndim > 1 else new for old, new in weights.items()}
    replace_weights(model, {old: torch.nn.Parameter(new) for old, new in kept.items()})
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    return model.eval()
