"""The workloads that both sides run. It imports nothing that only one side has."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATIONS = 8
LEARNING_RATE = 1e-6
ROWS = 256


@dataclass(frozen=True)
class Workload:
    prompts_per_iteration: int
    max_response_tokens: int
    trl_micro_batch: int
    """In sequences: the fastest that `versus_trl.py --tune-trl` found."""
    lora_rank: int = 0
    """Of an adapter on every linear layer but the head, with twice the rank as its alpha."""


WORKLOADS = {
    "short": Workload(8, 16, 4),
    "fewshot": Workload(2, 64, 1),
    "long": Workload(4, 192, 2),
    "lora": Workload(8, 16, 4, lora_rank=16),
}
WITHOUT_GSM8K = ("short", "lora")


def rows_of(name: str, gsm8k: Path | None) -> list[dict[str, object]]:
    if name in WITHOUT_GSM8K:
        rng = random.Random(0)
        questions = [
            f"What is {rng.randint(10, 99)} plus {rng.randint(10, 99)}?" for _ in range(ROWS)
        ]
    else:
        if gsm8k is None:
            raise SystemExit(f"The {name} workload needs --gsm8k, the path of GSM8K's train.jsonl.")
        solved = [json.loads(line) for line in gsm8k.read_text().splitlines()[: ROWS + 4]]
        shots = "".join(f"Q: {row['question']}\nA: {row['answer']}\n\n" for row in solved[:4])
        template = shots.replace("{", "{{").replace("}", "}}") + "Q: {}\nA:"
        form = template if name == "fewshot" else "{}"
        questions = [form.format(row["question"]) for row in solved[4:]]
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def sizes_of(model: Any) -> dict[str, int]:
    weights = list(model.parameters())
    return {
        "parameters": sum(weight.numel() for weight in weights),
        "trained": sum(weight.numel() for weight in weights if weight.requires_grad),
    }


def never_ties(completions: list[object], **_: object) -> list[float]:
    """So that every group is trained on, and skipping tied ones gains nothing."""
    texts = (f"{place}{completion}" for place, completion in enumerate(completions))
    return [zlib.crc32(text.encode()) / 2**32 for text in texts]


def ties_half(prompts: list[object], completions: list[object], **_: object) -> list[float]:
    is_tied = zlib.crc32(str(prompts[0]).encode()) % 2
    return [0.0] * len(completions) if is_tied else never_ties(completions)
