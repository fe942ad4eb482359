"""TRL's side of `race.py`: prints one JSON line per evaluation. Runs in TRL's environment."""

import json
import os
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from side_trl import trl_config
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOTrainer
from workloads import MODEL, WORKLOADS

TASK = runpy.run_path(str(Path(__file__).parents[1] / "tune_configs" / "extraction.py"))
SIZES = WORKLOADS["short"]  # the same as in quickstart.yaml
LEARNING_RATE = 2e-5


def as_chats(rows: list[dict[str, str]]) -> list[dict[str, Any]]:
    return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]


def answer_share(completions: Any, answer: list[str], **_: Any) -> Any:
    return TASK["answer_share"]([messages[-1]["content"] for messages in completions], answer)


@torch.no_grad()
def held_out_score(model: Any, tokenizer: Any) -> float:
    """One greedy batch, which is cheaper than TRL's own evaluation."""
    rows = as_chats(TASK["held_out_rows"]())
    inputs = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    )
    limit = SIZES.max_response_tokens
    ids = model.generate(**inputs, max_new_tokens=limit, do_sample=False, use_cache=True)
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return statistics.fmean(t.strip() == row["answer"] for t, row in zip(texts, rows, strict=True))


def main(seed: int, goal: float, interval: int, max_iterations: int) -> None:
    class Referee(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step % interval == 0:
                score = held_out_score(trainer.model, trainer.processing_class)
                line = {"training_iteration": state.global_step, "timestamp": time.time()}
                print(json.dumps(line | {"evaluation/score/mean": score}), flush=True)
                control.should_training_stop |= score >= goal

    torch.set_num_threads(len(os.sched_getaffinity(0)))  # as a trial of ours has
    config = trl_config(
        SIZES.prompts_per_iteration,
        SIZES.trl_micro_batch,
        learning_rate=LEARNING_RATE,
        max_completion_length=SIZES.max_response_tokens,
        max_steps=max_iterations,
        seed=seed,
    )
    rows = Dataset.from_list(as_chats(TASK["training_rows"]()))
    trainer = GRPOTrainer(MODEL, [answer_share], config, train_dataset=rows, callbacks=[Referee()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
