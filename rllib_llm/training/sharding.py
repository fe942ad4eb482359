"""Splits a policy's weights between learners, with FSDP2."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rllib_llm.modeling.loading import beyond_the_text, decoder_layers
from rllib_llm.modeling.picture_processor import has_vision_tower
from rllib_llm.modeling.piecewise import replace_weights
from rllib_llm.modeling.policy import Policy


def shard(policy: Policy, mesh: DeviceMesh, device: torch.device) -> None:
    """Layer by layer. What was read as shards is sharded on the meta device, and then filled."""
    read = _without_stand_ins(policy)
    # Each learner runs the tower on pictures of its own, so each holds all of it.
    has_tower = has_vision_tower(policy.model.config)
    tower = beyond_the_text(policy.model) if has_tower else set()
    held = {
        weight: nn.Parameter(whole(read.pop(weight, weight)).to(device), weight.requires_grad)
        for weight in policy.parameters()
        if weight in tower
    }
    replace_weights(policy, held)
    names = {name: read[weight] for name, weight in policy.named_parameters() if weight in read}

    is_halved = policy.spec.precision == "bf16"
    gathered = torch.bfloat16 if is_halved else None
    precision = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
    if is_halved and device.type == "cpu":
        widen_embeddings(policy)
    for layer in decoder_layers(policy.model):
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    if policy.value_head:  # It computes in fp32.
        fully_shard(policy.value_head, mesh=mesh)
    fully_shard(
        policy,
        mesh=mesh,
        reshard_after_forward=True,
        mp_policy=precision,
        ignored_params={*held.values()},
    )

    filled = {policy.get_parameter(name): nn.Parameter(part) for name, part in names.items()}
    every_name = policy.named_parameters(remove_duplicate=False)
    state = {name: filled[weight] for name, weight in every_name if weight in filled}
    policy.load_state_dict(state, strict=False, assign=True)


def widen_embeddings(policy: Policy) -> None:
    """On a CPU, torch sums a bf16 embedding's gradient in bf16, where 1,000 ones come to 256."""
    for module in policy.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad:
            vars(module)["forward"] = functools.partial(_look_up_in_fp32, module.forward, module)


def whole(tensor: Tensor) -> Tensor:
    """Under FSDP every learner must call it for the same tensors in the same order."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """What this learner holds of it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sharded_like(tensor: Tensor, model: Tensor) -> Tensor:
    """This learner's shard of a tensor if `model` is sharded, and else all of it."""
    if not isinstance(model, DTensor):
        return whole(tensor)
    if isinstance(tensor, DTensor):
        return tensor
    tensor = tensor.to(model.device)
    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)


def _look_up_in_fp32(
    forward: Callable[..., Tensor], module: nn.Embedding, *ids: Any, **named: Any
) -> Tensor:
    gathered = module.weight
    vars(module)["weight"] = gathered.float()  # An attribute is found before a parameter.
    try:
        return forward(*ids, **named).to(gathered.dtype)
    finally:
        del vars(module)["weight"]


def _without_stand_ins(policy: Policy) -> dict[Tensor, Tensor]:
    """Leaves weights on the meta device in their place, and returns the shard of each."""
    shards, policy.unplaced_shards = policy.unplaced_shards, {}
    empty = {
        stand_in: nn.Parameter(torch.empty_like(stand_in, device="meta"), stand_in.requires_grad)
        for stand_in in shards
    }
    replace_weights(policy, empty)
    return {empty[stand_in]: part.detach() for stand_in, part in shards.items()}
