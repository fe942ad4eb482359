"""A learner's peak on a task's longest sequences, and activation checkpointing if that needs it."""

import dataclasses
import math
import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import transformers

from rllib_llm.algorithms.colocation import HEADROOM
from rllib_llm.algorithms.learner import TextLearner
from rllib_llm.algorithms.learners import Learners
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.modeling.files import pretrained
from rllib_llm.modeling.loading import decoder_layers, empty_model
from rllib_llm.modeling.recomputing import set_recomputing
from rllib_llm.task.base import BaseTask
from rllib_llm.training.budget import default_budget, gpu_bytes_of, trunk_costs
from rllib_llm.training.memory import LearnerMemory, ModelSizes, Uses
from rllib_llm.training.parallel import ParallelLayout

GIB = 2**30
ROWS_MEASURED = 100
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Lengths(NamedTuple):
    """The most tokens in a prompt, and in a whole sequence."""

    prompt: int
    sequence: int


@dataclass(frozen=True)
class LearnerEstimate:
    """One learner at its fullest."""

    memory: LearnerMemory
    tokens: int
    """In the largest micro-batch."""
    uses: Uses
    offloaded_models: float
    """The bytes of the reference and the teacher, if they wait on the host."""

    @property
    def peak(self) -> float:
        return sum(self.uses.values())


def longest_allowed(task: BaseTask) -> Lengths:
    limits = task.limits
    one_turn = limits.max_prompt_tokens + limits.max_response_tokens
    sequence = one_turn if limits.max_turns == 1 else limits.max_episode_tokens
    return Lengths(limits.max_prompt_tokens, min(sequence, limits.max_episode_tokens))


def longest_expected(task: BaseTask) -> Lengths:
    """With the dataset's longest rows, where they are what the model sees."""
    allowed, measured = longest_allowed(task), task.longest(ROWS_MEASURED)
    return Lengths(*map(min, measured, allowed)) if measured else allowed


def estimate_learner(
    config: ResolvedConfig,
    sizes: ModelSizes,
    layout: ParallelLayout,
    gpu_bytes: float | None,
    lengths: Lengths,
) -> LearnerEstimate:
    memory = LearnerMemory(
        sizes, config.model_spec, layout, gpu_bytes, config.moment_bytes_on_device
    )
    frozen = [memory.item * count / layout.shard_size for count in _frozen_sizes(config, sizes)]
    offloaded = frozen if config.offload and gpu_bytes and not layout.is_sharded else []
    memory = dataclasses.replace(memory, frozen_bytes=sum(frozen) - sum(offloaded))

    budget = config.max_tokens_per_micro_batch or default_budget(
        memory, lengths.sequence, config.prefix_tree, config.num_gpus_per_learner
    )
    episodes = math.ceil(config.global_train_batch_size / layout.data_size)
    tokens = max(min(budget, episodes * lengths.sequence), lengths.sequence)
    phases = [memory.state() | memory.working(tokens)]
    # A sequence that leaves its trunk no room in the budget exceeds that by the trunk's cost.
    sharing = episodes if config.is_supervised else config.generations_per_prompt
    saving = lengths.prompt * (sharing - 1)
    if config.prefix_tree and saving >= trunk_costs(memory).time:
        trunk = memory.trunk_per_token * lengths.prompt / layout.sequence_size
        shared = {"a shared prompt": trunk + memory.copies_per_pass}
        phases.append(memory.state() | memory.working(lengths.sequence) | shared)
    for model in offloaded:  # Each comes to the device in turn, while there are no gradients.
        lent = {"gradients": 0, "frozen models": model, "logits": memory.logits(tokens)}
        phases.append(memory.state() | lent)
    uses = max(phases, key=lambda each: sum(each.values()))
    if config.shares_gpus and config.engine == "torch":
        uses["the sampler's weights"] = memory.weight_bytes
    return LearnerEstimate(memory, tokens, uses, sum(offloaded))


def usable(total_bytes: float) -> float:
    return (1 - HEADROOM) * total_bytes


def host_bytes() -> int:
    """This machine's memory, or its container's."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    total = int(psutil.virtual_memory().total)
    return min(total, int(limit)) if limit.isdigit() else total


def checkpointing_note(peak: float, room: float) -> str:
    return (
        f"activation_checkpointing is turned on, because a learner would need about "
        f"{peak / GIB:.1f} GiB for the longest sequences without it, and has {room / GIB:.1f}. "
        "Set it to true or false to decide yourself."
    )


def decide_on_checkpointing(
    config: ResolvedConfig, task: BaseTask, learners: Learners
) -> str | None:
    """Sets it on all learners alike. Returns a note if it was turned on unasked.

    Only the sizes of the devices count, and not what is free, so a resumed run decides the same.
    """
    note = _reason_to_turn_on(config, task, learners) if config.leaves_checkpointing_open else None
    is_on = bool(note or config.activation_checkpointing)
    learners.each(lambda it: _set_checkpointing(it, is_on))  # It may be on from an earlier trial.
    return note


def _reason_to_turn_on(config: ResolvedConfig, task: BaseTask, learners: Learners) -> str | None:
    models, layouts, gpus, hosts = zip(*learners.each(_describe), strict=True)
    gpu_bytes = min(gpus) if all(gpus) else None
    if gpu_bytes:
        room = usable(config.num_gpus_per_learner * gpu_bytes)
    else:
        room = min(usable(total / count) for (_, total), count in Counter(hosts).items())
    # The limits come first, because measuring the prompts takes time.
    for longest in (longest_allowed, longest_expected):
        peak = estimate_learner(config, models[0], layouts[0], gpu_bytes, longest(task)).peak
        if peak <= room:
            return None
    return checkpointing_note(peak, room)


def _describe(
    learner: TextLearner,
) -> tuple[ModelSizes, ParallelLayout, int | None, tuple[str, int]]:
    sizes, host = ModelSizes.of(learner.policy.model), (socket.gethostname(), host_bytes())
    layout = dataclasses.replace(learner.layout)  # A copy has no process groups to pickle.
    return sizes, layout, gpu_bytes_of(learner.device), host


def _set_checkpointing(learner: TextLearner, is_on: bool) -> None:
    policy = learner.policy
    if policy.spec.activation_checkpointing != is_on:
        policy.spec = dataclasses.replace(policy.spec, activation_checkpointing=is_on)
        set_recomputing(decoder_layers(policy.model), is_on)


def _frozen_sizes(config: ResolvedConfig, policy: ModelSizes) -> list[int]:
    """Under LoRA the reference is the policy's own base."""
    sizes = [policy.total] if config.kl_coeff and not config.model_spec.uses_lora else []
    if config.teacher_model_id:
        teacher = pretrained(transformers.AutoConfig.from_pretrained, config.teacher_model_id)
        sizes.append(ModelSizes.of(empty_model(teacher)).total)
    return sizes
