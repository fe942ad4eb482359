"""The torch engine and the update beside a stock transformers loop, on a random 1.5B model.

Needs only torch and transformers: no Ray and no download. `--tiny` tries it out on a CPU.
"""

import argparse
import gc
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import gpu_stock
import numpy as np
import torch
import transformers
from gpu_stock import now

sys.path.insert(0, str(Path(__file__).parents[1]))
from rllib_llm.engines.choice import torch_engine
from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training.flops import peak_flops
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import Optimizer, StepSettings
from rllib_llm.training.samples import Sample
from rllib_llm.training.update import Updater, UpdateRequest
from rllib_llm.trajectory import TokenSequence

QWEN_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151_936}
TINY = QWEN_1_5B | {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"vocab_size": 1000}
HEADER, QUESTION, GENERATIONS = 256, 128, 8
PROMPTS_BY_LENGTH, TINY_PROMPTS_BY_LENGTH = {1000: 32, 8000: 4}, {20: 2}
# The update is timed on the first quarter of the replies, which is several micro-batches.
UPDATED_SHARE, REPEATS = 4, 3
STOCK_BUDGET = 8192
SIDES = ("stock", "ours", "compiled")


def requests_for(prompts, length):
    rng = np.random.default_rng(0)
    header = rng.integers(1000, size=HEADER)
    contexts = [np.r_[header, rng.integers(1000, size=QUESTION)] for _ in range(prompts)]
    return [
        Request(context, length, seed, lambda _: False)
        for seed, context in enumerate(np.repeat(contexts, GENERATIONS, axis=0))
    ]


def generate(engine, requests):
    with engine.session(Sampling()):
        for request in requests:
            engine.submit(request)
        while not all(request.finished for request in requests):
            engine.step()
    return requests


def sample_of(request):
    ids, count = np.r_[request.context, request.token_ids], len(request.token_ids)
    sampled = np.arange(len(ids)) >= len(request.context)
    sequence = TokenSequence(ids, sampled, np.float32(request.logprobs))
    return Sample(sequence, 0, {"advantages": np.full(count, request.seed % 2 - 0.5, "f")}, 1e-4)


def timed(device, function):
    start, result = now(device), function()
    return now(device) - start, result


def time_update(device, update):
    """The first call compiles, and is not counted in the median."""
    first_s, result = timed(device, update)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = [timed(device, update)[0] for _ in range(REPEATS)]
    peak = torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else np.nan
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}, first {first_s:.0f}"
    return statistics.median(seconds), f"({spread}), peak {peak:.1f} GiB", result


def measure_ours(folder, device, workloads, budget, compiled):
    spec = ModelSpec(folder, precision="bf16", compile_layers=compiled)
    policy = load_policy(spec, bound_for=device).to(device)
    engine, updater = torch_engine(policy), Updater(policy, Optimizer(policy))

    def update(requests):
        samples, steps = list(map(sample_of, requests)), [StepSettings(0.0)]
        return updater.update(UpdateRequest([samples], steps, Objective(), budget)).sums

    for length, prompts in workloads.items():
        first_s, _ = timed(device, partial(generate, engine, requests_for(prompts, 8)))
        generation_s, played = timed(
            device, partial(generate, engine, requests_for(prompts, length))
        )
        updated = played[: len(played) // UPDATED_SHARE]
        update_s, details, sums = time_update(device, partial(update, updated))
        mfu = sums["flops"] / update_s / peak_flops(device, "bf16")
        gap = sums["logprob_gap"] / sums["compared_tokens"]
        details += f", MFU {mfu:.2f}, log-prob gap {gap:.4f}, engine's warm-up {first_s:.0f} s"
        yield length, generation_s, update_s, details


def measure_stock(folder, device, workloads):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=torch.bfloat16).to(device)
    generation_s = {
        length: gpu_stock.generation_seconds(
            model, prompts * GENERATIONS, HEADER + QUESTION, length
        )
        for length, prompts in workloads.items()
    }
    optimizer = torch.optim.AdamW(model.float().parameters(), lr=0.0, fused=True)
    for length, prompts in workloads.items():
        shape = prompts * GENERATIONS // UPDATED_SHARE, HEADER + QUESTION + length
        batch = torch.randint(1000, shape).to(device), torch.randn(shape[0]).to(device), length
        update_s, details, _ = time_update(
            device, partial(gpu_stock.update, model, optimizer, *batch, STOCK_BUDGET)
        )
        yield length, generation_s[length], update_s, details


def main(options):
    device = torch.device("cpu" if options.tiny else "cuda")
    workloads = TINY_PROMPTS_BY_LENGTH if options.tiny else PROMPTS_BY_LENGTH
    workloads = {length: workloads[length] for length in options.lengths or workloads}
    config = transformers.Qwen2Config(
        **TINY if options.tiny else QWEN_1_5B, tie_word_embeddings=True
    )
    stock = {}
    with tempfile.TemporaryDirectory() as folder:
        with device:
            transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
        for side in options.sides:
            gc.collect()
            arguments = folder, device, workloads
            results = (
                measure_stock(*arguments)
                if side == "stock"
                else measure_ours(*arguments, options.budget, compiled=side == "compiled")
            )
            for length, generation_s, update_s, details in results:
                pace = workloads[length] * GENERATIONS * length / generation_s
                print(f"{side}, {length}: {pace:,.0f} tokens/s, update {update_s:.2f} s {details}")
                if side == "stock":
                    stock[length] = np.array([generation_s, update_s])
                elif length in stock:
                    ratios = stock[length] / [generation_s, update_s]
                    print("  {:.1f} times as fast to sample, and {:.2f} to update".format(*ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--lengths", nargs="+", type=int, choices=PROMPTS_BY_LENGTH)
    parser.add_argument("--budget", type=int, help="tokens in a micro-batch of ours")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    main(options)
