"""Training in little memory, on a CPU under Linux: python benchmarks/little_memory.py [NAME...]

`fp32` and `bf16` train a random 1.5B model under nf4. `step` compares the optimisers' peaks.
"""

import importlib
import itertools
import json
import string
import sys
import time
from pathlib import Path

import psutil
import torch
import transformers
from measure import run, run_named
from workloads import never_ties

from rllib_llm import GRPOConfig
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.low_bit import bitsandbytes
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training.optimizer import Optimizer, StepSettings, default_adamw
from tests.tiny import text_settings, tiny_tokenizer

QWEN_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151_936}
QWEN_1_5B |= {"max_position_embeddings": 32_768, "initializer_range": 0.02}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, REPLY_TOKENS = 2040, 8


def save_random_qwen(folder):
    tokenizer = tiny_tokenizer()
    config = transformers.Qwen2Config(**text_settings(tokenizer) | QWEN_1_5B)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(folder, model, iterations, **settings):
    """One process samples and trains, so its peak bounds the learner's."""
    bitsandbytes()
    importlib.import_module("peft")
    prompts = [letter * PROMPT_TOKENS for letter in string.ascii_lowercase[2:]]
    config = GRPOConfig().policy(model).generation(max_response_tokens=REPLY_TOKENS)
    config.task(dataset=[{"prompt": p} for p in prompts], reward=never_ties, prompt_format="raw")
    config.training(num_unique_prompts_per_iter=1, generations_per_prompt=2)
    libraries, start = psutil.Process().memory_info().rss, time.perf_counter()
    algorithm = config.update_from_dict(settings).build_algo()
    loading = time.perf_counter() - start
    results = [algorithm.train() for _ in range(iterations)]
    algorithm.stop()
    assert all(result["actor/grad_norm"] > 0 for result in results)
    facts = {"libraries": libraries / 2**30, "loading": loading}
    facts |= {"tokens": results[-1]["prompt_length/max"] + results[-1]["response_length/max"]}
    print(json.dumps(facts | {"seconds": results[-1]["time_this_iter_s"]}))


def measure(folder, precision):
    """Peak resident memory from loading through two iterations, with LoRA of rank 16."""
    if not Path(folder, "config.json").exists():
        save_random_qwen(folder)
    settings = {"model": folder, "iterations": 2, "lora_rank": 16, "quantization": "nf4"}
    settings |= {"precision": precision, "activation_checkpointing": True}
    measured = run(sys.executable, Path(__file__), json.dumps(settings))
    facts = measured.lines[-1]
    print(
        f"  {facts['tokens']:.0f} tokens: {measured.peak_gib - facts['libraries']:.2f} GiB above "
        f"the libraries' {facts['libraries']:.2f}; loading {facts['loading']:.0f} s, "
        f"an iteration {facts['seconds']:.0f} s"
    )


def fp32(folder):
    measure(folder, "fp32")


def bf16(folder):
    measure(folder, "bf16")


def step(folder):
    """The device's memory in two steps of SmolLM2-135M, counted on the posing device."""
    from tests.posing.device import DEVICE, posing  # Its import changes torch for the process.
    from tests.posing.memory import device_memory

    spec, settings = ModelSpec(SMALL_MODEL, cpu_kernels=False), StepSettings(1e-5)
    for kind, offload in itertools.product(("adamw", "adamw_8bit"), (False, True)):
        with posing(), device_memory() as memory:
            policy = load_policy(spec, bound_for=DEVICE).to(DEVICE)
            weights = list(policy.trainable_weights().values())
            optimizer = Optimizer(policy, offload, [default_adamw(policy, settings, weights, kind)])
            for _ in range(2):
                optimizer.step(settings)
            state = sum(tensor.nbytes for tensor in optimizer.state().values())
        print(
            f"  {kind}, offload {offload}: a peak of {memory.peak / 2**20:.0f} MiB, "
            f"and {state / 2**20:.0f} MiB of moments"
        )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    run_named([fp32, bf16, step], child=train)
