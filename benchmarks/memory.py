"""A learner's traced peak, beside the estimate of check: python benchmarks/memory.py [NAME...]

It runs the product's loading, placement, update and optimiser step, and needs no GPU and no
download. It counts tensors alone: not CUDA's context, NCCL's buffers or the allocator's fragments.
"""

import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.fake_gpu import PeakTracker, fake_gpu, fake_tensors
from rllib_llm.algorithms.sizing import GIB, longest_allowed
from rllib_llm.experiments.elsewhere import as_on_gpus
from rllib_llm.experiments.files import load_experiments
from rllib_llm.experiments.fitting import as_it_would_run
from rllib_llm.experiments.footprint import Footprint
from rllib_llm.experiments.machine import Machine
from rllib_llm.experiments.prepared import prepare
from rllib_llm.modeling.loading import load_policy
from rllib_llm.task.task import Task
from rllib_llm.training.budget import GPU_PASS_TOKENS
from rllib_llm.training.optimizer import Optimizer
from rllib_llm.training.samples import Sample
from rllib_llm.training.update import Updater, UpdateRequest
from rllib_llm.trajectory import TokenSequence
from tests.tiny import tiny_tokenizer

TOLERANCE = 0.15
SHAPE_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
# Of Qwen2.5, by the size in a model's name.
SHAPES = {
    "0.5B": (896, 4864, 24, 14, 2, 151_936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936, True),
    "7B": (3584, 18_944, 28, 28, 4, 152_064, False),
    "14B": (5120, 13_824, 48, 40, 8, 152_064, False),
    "32B": (5120, 27_648, 64, 40, 8, 152_064, False),
}
LONG = "max_prompt_tokens=512 max_response_tokens=28672 max_tokens_per_micro_batch=29184"
BUNDLED = ("gsm8k_grpo", "gpu_single", "gpu_node", "gpu_cluster", "dapo_math", "dapo_long")
# Each is a bundled experiment, and what is set in it.
CASES = {
    "7B_long": f"gpu_node {LONG} generations_per_prompt=16",
    "32B_long": f"dapo_long {LONG}",
    **{name: name for name in BUNDLED},
    "7B_split": f"gpu_node {LONG} sequence_parallel_size=4",
    "7B_plain": "gpu_node activation_checkpointing=false max_tokens_per_micro_batch=4096",
    "7B_lora": "gpu_node lora_rank=16",
    "1.5B_lora": "gpu_single lora_rank=16",
    "1.5B_recomputed": "gpu_single activation_checkpointing=true",
}


@dataclass(frozen=True)
class Traced:
    state: int
    """The weights, their gradients and the optimiser's moments."""
    peak: int


def write_shape(folder: Path, shape: tuple, family: str = "qwen2") -> str:
    """A model's folder without weights."""
    sizes = dict(zip(SHAPE_KEYS, shape, strict=True))
    config = transformers.AutoConfig.for_model(family, **sizes, max_position_embeddings=32_768)
    config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def footprint_of(case: str, folder: Path, device: str = "H100") -> Footprint:
    """As `check` finds it, if some prompt is as long as it may be."""
    name, *settings = case.split()
    model = load_experiments(name, settings)[0].spec.config["model_id"]
    if not Path(model).is_dir():
        model = write_shape(folder / model, SHAPES[model.split("-")[1]])
    rows = json.dumps([{"prompt": "1+1", "answer": "2"}])
    settings += [f"model_id={model}", f"dataset={rows}", f"eval_dataset={rows}"]
    config = prepare(as_on_gpus(*load_experiments(name, settings))).variants[0].resolved
    task = Task(config)
    footprint = Footprint(config, task, Machine.described(device), longest_allowed(task))
    return as_it_would_run(footprint)[0]


def trace(footprint: Footprint) -> Traced:
    config, layout, cpu = footprint.config, footprint.layout, torch.device("cpu")
    is_ddp = layout.world_size > 1 and not layout.is_sharded
    is_low_bit = config.quantization or config.optimizer != "adamw"
    if is_ddp or is_low_bit or config.offload or config.kl_coeff or config.teacher_model_id:
        raise SystemExit("It cannot trace DDP, low-bit tensors, offload or a second model.")
    step, tracker = config.step_settings(0, 0), PeakTracker()
    budget = footprint.learner.tokens
    with fake_gpu(layout.world_size, footprint.gpu_bytes):
        mesh = layout.shard_mesh(cpu)  # A mesh needs real tensors.
        if layout.sequence_size > 1:
            layout._sequence_group(cpu)
        with fake_tensors():
            policy = load_policy(config.model_spec, mesh=mesh)
            layout.place(policy, cpu)
            optimizer = Optimizer(policy)
            # This leaves moments and gradients, as later passes find them. It also lets DTensor
            # work out the step's layouts, on whole fake tensors that no device would hold.
            optimizer.step(step)
            tracker.track_external(policy, *optimizer.optimizers)
            state = tracker.bytes_at("current")
            with tracker:
                updater = Updater(policy, optimizer, layout)
                for batch in _worst_batches(footprint):
                    updater.update(UpdateRequest([batch], [step], config.objective, budget))
    return Traced(state, tracker.bytes_at("peak"))


def _worst_batches(footprint: Footprint) -> list[list[Sample]]:
    """Replies that fill the budget, and a group of the longest ones if each has to go alone."""
    (prompt, longest), budget = footprint.lengths, footprint.learner.tokens
    count = math.ceil(budget / (longest - prompt))
    filling = _group(1, budget // count, count)
    # It takes this many replies for their prompt to get a trunk.
    group = _group(prompt, longest - prompt, 1 + math.ceil(GPU_PASS_TOKENS / prompt))
    return [filling] * (budget > longest) + [group] * (budget < 2 * longest)


def _group(prompt: int, reply: int, size: int) -> list[Sample]:
    zeros = np.zeros(reply, np.float32)
    every = (np.r_[np.zeros(prompt, np.int64), np.full(reply, 1 + each)] for each in range(size))
    sequences = (TokenSequence(ids, ids > 0, zeros) for ids in every)
    return [Sample(sequence, 0, {"advantages": zeros}, 1.0, reply) for sequence in sequences]


def main(names: list[str]) -> int:
    if unknown := set(names) - CASES.keys():
        raise SystemExit(f"No case {', '.join(unknown)}; there are {', '.join(CASES)}.")
    print("| Case | Learners | Tokens | State | Beside it | Peak | `check` | Off by |")
    errors = []
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            footprint = footprint_of(CASES[name], Path(folder))
            learner, traced = footprint.learner, trace(footprint)
        errors.append(learner.peak / traced.peak - 1)
        sizes = traced.state, traced.peak - traced.state, traced.peak, learner.peak
        cells = [f"`{name}`", footprint.layout.world_size, f"{learner.tokens:,}"]
        cells += [*(f"{size / GIB:.1f}" for size in sizes), f"{errors[-1]:+.1%}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
