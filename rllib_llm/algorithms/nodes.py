"""Fits the parallel layout to the nodes on which Ray has put the learners."""

import itertools
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
import transformers

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.modeling.files import pretrained
from rllib_llm.modeling.loading import empty_model
from rllib_llm.training.budget import gpu_bytes_of
from rllib_llm.training.parallel import ParallelLayout


def own_layout(config: ResolvedConfig, device: torch.device) -> ParallelLayout:
    """All learners must call it. It goes by the devices' sizes, which a resumed run shares."""
    layout = config.layout.of_this_process()
    if not layout.is_sharded:
        return layout
    gpu_bytes = gpu_bytes_of(device)
    memory = gpu_bytes or psutil.virtual_memory().total
    places: list[Any] = [None] * layout.world_size
    dist.all_gather_object(places, (ray.get_runtime_context().get_node_id(), memory))
    nodes, memories = zip(*places, strict=True)
    per_node, *others = {len(list(run)) for _, run in itertools.groupby(nodes)}
    if others or per_node == layout.world_size:
        return layout
    share = config.num_gpus_per_learner if gpu_bytes else 1 / per_node
    return layout.within_nodes(per_node, state_bytes(config), share * min(memories))


def state_bytes(config: ResolvedConfig) -> float:
    """Of one copy of the policy, with its gradients and moments. An adapter counts for little."""
    shape = pretrained(transformers.AutoConfig.from_pretrained, config.model_spec.model_id)
    frozen, trained = 2 if config.precision == "bf16" else 4, 4 + 4 + config.moment_bytes_on_device
    each = frozen if config.model_spec.uses_lora else trained
    return each * int(empty_model(shape).num_parameters())
