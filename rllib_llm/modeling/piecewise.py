"""Takes each matrix from transformers as soon as it is read, so that memory never holds them all.

transformers renames, stacks and unpacks weights as it reads them. Its own sharded reading slices
them before that, which is wrong wherever a conversion cuts or joins along the sharded dimension.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.modules.module import register_module_parameter_registration_hook

Keep = Callable[[Tensor], Tensor]
"""From a whole weight in fp32 to what the model holds in its place."""
Shards = dict[nn.Parameter, DTensor]
"""This learner's part of the real weight, for each stand-in."""
_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def keeping(keep: Keep) -> Iterator[None]:
    """For the length of a `from_pretrained`, whose threads would read ahead without limit."""
    reader = threading.get_ident()  # torch calls the hook for every module of the process.

    def replace(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        # transformers marks what it has read. Our mark is for a tied weight, which comes again.
        marks = vars(weight)
        is_new = marks.get("_is_hf_initialized") and not marks.get("is_kept")
        is_plain = type(weight) is nn.Parameter and weight.dtype in (torch.float32, torch.bfloat16)
        if not (is_new and is_plain and weight.ndim > 1 and threading.get_ident() == reader):
            return None
        kept = nn.Parameter(keep(weight.detach().float()))
        vars(kept).update(marks, is_kept=True)
        return kept

    before = os.environ.get(_IN_TURN, "0")
    os.environ[_IN_TURN] = "1"
    try:
        with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
            yield
    finally:
        os.environ[_IN_TURN] = before


def on_disk(folder: Path, tensor: Tensor) -> Tensor:
    """A copy in a file without a name, whose pages the system can take back when it needs them."""
    if not tensor.numel():
        return tensor
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        # On a full disk this raises, where writing through the mapping would kill the process.
        file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape)


def own_shard(mesh: DeviceMesh, dtype: torch.dtype, weight: Tensor) -> DTensor:
    """Laid out as FSDP does it, on this learner's device. Only the shard goes there."""
    parts, rank = weight.chunk(mesh.size(-1)), mesh.get_local_rank(mesh.ndim - 1)
    part = parts[rank] if rank < len(parts) else weight[:0]
    part = part.to(mesh.device_type, dtype, copy=True, memory_format=torch.contiguous_format)
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    stride = torch.empty(weight.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=weight.shape, stride=stride)


def swap_in_stand_ins(model: Any) -> Shards:
    """Puts random weights in the place of the shards, so that probes can run on one learner.

    Probes ask how a model is built, which any weights show. These all overlap in one array, and so
    take the memory of the largest.
    """
    shards = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    if not shards:
        return {}
    size = max(shard.numel() for shard in shards) + len(shards)
    pool = torch.randn(size, generator=torch.Generator().manual_seed(0))
    pool *= model.get_input_embeddings().weight.shape[-1] ** -0.5
    stand_ins: dict[Tensor, nn.Parameter] = {
        shard: nn.Parameter(pool[start : start + shard.numel()].view(shard.shape))
        for start, shard in enumerate(shards)
    }
    replace_weights(model, stand_ins)
    return {stand_ins[shard]: shard for shard in shards}


def replace_weights(model: nn.Module, new: Mapping[Any, nn.Parameter]) -> None:
    """Weights that were tied stay tied."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in new:
                setattr(module, name, new[weight])
