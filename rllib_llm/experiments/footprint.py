"""Estimates what a run needs of GPUs, hosts and disks. docs/memory.md has the arithmetic."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from rllib_llm.algorithms.colocation import vllm_share
from rllib_llm.algorithms.nodes import state_bytes
from rllib_llm.algorithms.sizing import (
    LearnerEstimate,
    Lengths,
    estimate_learner,
    host_bytes,
    longest_allowed,
    usable,
)
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.engines.prefix_cache import CPU_CACHE_BYTES, GPU_CACHE_SHARE
from rllib_llm.experiments.machine import Machine
from rllib_llm.experiments.spec import ExperimentSpec
from rllib_llm.experiments.vllm_memory import VllmMemory, estimate_vllm
from rllib_llm.modeling.loading import empty_model
from rllib_llm.modeling.lora import add_lora
from rllib_llm.task.base import BaseTask
from rllib_llm.training.memory import FP32, MOMENT_BYTES, ModelSizes, Uses
from rllib_llm.training.parallel import ParallelLayout

# Python with torch, transformers and Ray, rounded up. CUDA's libraries come on top.
PROCESS_BYTES = 2**30
# A token's id, mask and four floats are in the driver, the object store and a learner. Its text is
# about four bytes, and is kept twice.
HOST_BYTES_PER_TOKEN = 3 * (8 + 1 + 4 * FP32) + 2 * 4
# Compression leaves a log-prob as it is, halves an id, and leaves half of one copy of the text.
FILE_BYTES_PER_TOKEN = FP32 + 2 + 2


@dataclass(frozen=True)
class Footprint:
    """What one trial needs if every reply is as long as it may be."""

    config: ResolvedConfig
    task: BaseTask
    machine: Machine
    lengths: Lengths

    @cached_property
    def sizes(self) -> ModelSizes:
        model = empty_model(self.task.source.config)
        if self.config.model_spec.uses_lora:
            with torch.device("meta"):
                add_lora(model, self.config.model_spec)
        return ModelSizes.of(model)

    @property
    def gpu_bytes(self) -> float | None:
        """Of a learner's, if it has one."""
        return self.machine.gpu_bytes if self.config.num_gpus_per_learner else None

    @property
    def learners_per_node(self) -> int:
        learners, gpus = self.config.layout.world_size, self.config.num_gpus_per_learner
        return min(learners, int(self.machine.gpus_per_node / gpus)) if gpus else learners

    @cached_property
    def layout(self) -> ParallelLayout:
        layout = self.config.layout
        if not (layout.is_sharded and self.gpu_bytes) or layout.world_size % self.learners_per_node:
            return layout
        device_bytes = self.config.num_gpus_per_learner * self.gpu_bytes
        return layout.within_nodes(self.learners_per_node, state_bytes(self.config), device_bytes)

    @cached_property
    def learner(self) -> LearnerEstimate:
        return estimate_learner(self.config, self.sizes, self.layout, self.gpu_bytes, self.lengths)

    @property
    def learner_room(self) -> float:
        if self.gpu_bytes:
            return usable(self.config.num_gpus_per_learner * self.gpu_bytes)
        return usable((self.machine.host_bytes or host_bytes()) / self.learners_per_node)

    @property
    def fits_learner(self) -> bool:
        return self.learner.peak <= self.learner_room

    @property
    def vllm(self) -> VllmMemory | None:
        """On each of its GPUs, if it has any."""
        config, gpu_bytes, share = self.config, self.machine.gpu_bytes, None
        if config.engine != "vllm" or not config.num_gpus_per_env_runner:
            return None
        if config.shares_gpus:
            share = vllm_share(gpu_bytes - self._between_updates, gpu_bytes)
        lengths = self.lengths.sequence, longest_allowed(self.task).sequence
        return estimate_vllm(config, self.sizes, gpu_bytes, share, *lengths)

    @property
    def torch_sampler(self) -> Uses:
        """On the device of a torch engine, while it samples."""
        config, sizes, memory = self.config, self.sizes, self.learner.memory
        is_apart = bool(config.num_env_runners or config.num_learners)
        on_gpu = config.num_gpus_per_env_runner if config.num_env_runners else self.gpu_bytes
        cache = GPU_CACHE_SHARE * self.machine.gpu_bytes if on_gpu else CPU_CACHE_BYTES
        per_token = sizes.keys_and_values * (memory.item if on_gpu else FP32)
        if tokens := (config.engine_kwargs or {}).get("max_cached_tokens"):
            cache = tokens * per_token
        episodes = self._episodes / max(config.num_env_runners, 1)
        # It grows only as needed, and past its limit for a single sequence.
        sequence = self.lengths.sequence * per_token
        is_cast = memory.item != FP32 and not config.model_spec.uses_lora
        return {
            "the learner's state": self._between_updates * (config.shares_gpus or not is_apart),
            "weights": memory.weight_bytes * is_apart,
            "copies of weights": memory.item * sizes.total * is_cast,
            "cache": max(min(cache, episodes * sequence), sequence),
        }

    def host(self) -> Uses:
        """On the fullest node, while the models load or else while they train."""
        config, learners = self.config, self.learners_per_node
        runners = self._runners_per_node
        processes = 1 + learners * bool(config.num_learners) + runners * config.tensor_parallel_size
        phases = self._host_while_loading(), self._host_while_training()
        return {"libraries": processes * PROCESS_BYTES} | max(phases, key=_total)

    def disk(self, experiment: ExperimentSpec) -> Uses:
        """Without the rollout files."""
        saving, config = experiment.checkpointing, self.config
        checkpoint = (FP32 + MOMENT_BYTES[config.optimizer]) * self.sizes.trained
        kept = (saving.keep_latest or 1) + saving.keep_best
        return {
            f"{kept} checkpoints and one being written": (kept + 1) * checkpoint,
            "the exported model": self._export_bytes,
        }

    @property
    def scratch_bytes(self) -> float:
        """An export is put together in the temporary folder, from a copy in fp32."""
        return self._export_bytes and self._export_bytes + FP32 * self.sizes.total

    @property
    def rollout_bytes(self) -> float:
        """The files of one iteration, with its share of an evaluation's."""
        config, held_out = self.config, 0.0
        if config.is_supervised:
            return 0.0
        if config.evaluation_interval:
            rows = len(self.task.prompts.get("evaluation", ())) or math.inf
            prompts = min(rows, config.eval_num_prompts or math.inf)
            held_out = prompts * config.eval_generations_per_prompt / config.evaluation_interval
        episodes = config.rollout_keep_ratio * self._episodes + held_out
        return FILE_BYTES_PER_TOKEN * episodes * self.lengths.sequence

    @property
    def iterations(self) -> int | None:
        config, steps = self.config, self.task.total_steps
        return steps and math.ceil(steps / (config.num_batches_per_update * config.num_epochs))

    @property
    def _export_bytes(self) -> int:
        stored = getattr(self.task.source.config, "dtype", None) or torch.float32
        item = {"fp32": FP32, "bf16": 2, "original": stored.itemsize}[self.config.export_dtype]
        return item * self.sizes.total * self.config.export_at_end

    @property
    def _episodes(self) -> int:
        return self.config.num_unique_prompts_per_iter * self.config.generations_per_prompt

    @property
    def _between_updates(self) -> float:
        """A GPU frees the gradients after each step."""
        state = self.learner.memory.state()
        return _total(state) - state["gradients"]

    @property
    def _runners_per_node(self) -> int:
        config = self.config
        gpus, spare = config.num_gpus_per_env_runner, self.machine.gpus_per_node
        if not config.shares_gpus:
            spare -= math.ceil(self.learners_per_node * config.num_gpus_per_learner)
        return min(config.num_env_runners, int(spare / gpus)) if gpus else config.num_env_runners

    def _host_while_loading(self) -> Uses:
        """Shards and quantised weights are read piece by piece, and all others whole in fp32."""
        config, sizes = self.config, self.sizes
        pieces = 2 * FP32 * max(sizes.layer, sizes.largest)
        whole: float = FP32 * sizes.total
        if config.quantization:
            whole = pieces + self.learner.memory.weight_bytes
        learners = self.learners_per_node * (pieces if self.layout.is_sharded else whole)
        return {"loading": learners + self._runners_per_node * (config.engine == "torch") * whole}

    def _host_while_training(self) -> Uses:
        config, sizes, learners = self.config, self.sizes, self.learners_per_node
        memory, vllm = self.learner.memory, self.vllm
        moments = (MOMENT_BYTES[config.optimizer] - memory.moment_bytes) * sizes.trained
        offloaded = moments / self.layout.shard_size + self.learner.offloaded_models
        asleep = vllm.weights if vllm and config.shares_gpus else 0
        is_stored = (config.num_env_runners or config.num_learners) and not config.is_supervised
        sent = sizes.trained * (FP32 if config.model_spec.uses_lora else memory.item)
        sent *= bool(is_stored) and config.weight_transfer == "object_store"
        tokens = self._episodes * self.lengths.sequence * (1 + config.max_staleness)
        samples_on_cpu = not (config.num_gpus_per_env_runner if is_stored else self.gpu_bytes)
        has_sampler = samples_on_cpu and not config.is_supervised
        sampler = self.torch_sampler | {"the learner's state": 0} if has_sampler else {}
        return {
            "learners": 0 if self.gpu_bytes else learners * self.learner.peak,
            "samplers": max(self._runners_per_node, 1) * _total(sampler),
            "offloaded": learners * offloaded,
            "vLLM's weights while it sleeps": learners * asleep,
            "weights for the runners": (2 + config.max_staleness) * sent,
            "rows" if config.is_supervised else "rollouts": HOST_BYTES_PER_TOKEN * tokens,
        }


def _total(uses: Uses) -> float:
    return sum(uses.values())
