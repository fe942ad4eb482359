"""TRL's side of `versus_trl.py`: prints one JSON line per iteration. Runs in TRL's environment."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GENERATIONS, LEARNING_RATE, MODEL, WORKLOADS, never_ties, sizes_of

PLAIN_FP32 = {
    "lr_scheduler_type": "constant",
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def trl_config(prompts: int, micro_batch: int, **settings: Any) -> GRPOConfig:
    """Our default objective, in fp32, without what TRL does by default to save memory."""
    episodes = prompts * GENERATIONS
    settings = {"loss_type": "dapo", "beta": 0.0, **settings}
    return GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        per_device_train_batch_size=min(micro_batch, episodes),
        gradient_accumulation_steps=episodes // min(micro_batch, episodes),
        num_generations=GENERATIONS,
        model_init_kwargs={"dtype": "float32"},
        **PLAIN_FP32,
        **settings,
    )


class Clock(TrainerCallback):
    """Generation has ended when the reward is asked for."""

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def reward(self, completions: Any, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.generated_at, self.generated = time.perf_counter(), sum(map(len, completion_ids))
        return never_ties(completions)

    def on_step_end(self, *args: Any, model: Any, **kwargs: Any) -> None:
        now = time.perf_counter()
        line = {
            "seconds": now - self.start,
            "generation_s": self.generated_at - self.start,
            "update_s": now - self.generated_at,
            "generated": self.generated,
        }
        print(json.dumps(line | sizes_of(model)), flush=True)


def main(name: str, rows_file: str, iterations: str, settings: str = "{}") -> None:
    workload, clock = WORKLOADS[name], Clock()
    given = {
        "prompts": workload.prompts_per_iteration,
        "max_completion_length": workload.max_response_tokens,
    } | json.loads(settings)
    model, adapter = given.pop("model_id", MODEL), None
    if rank := workload.lora_rank:
        adapter = LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
    rows = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
    trainer = GRPOTrainer(
        model,
        [clock.reward],
        trl_config(learning_rate=LEARNING_RATE, max_steps=int(iterations), **given),
        train_dataset=Dataset.from_list(rows),
        callbacks=[clock],
        peft_config=adapter,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
