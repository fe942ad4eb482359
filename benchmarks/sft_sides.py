"""The two sides of `sft.py`. Each prints a JSON line for each step, and imports its own library.

A dataset is one batch, so both see the same rows in every step. The rate is too small to move a
weight, so every step of a workload must report the same loss.
"""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RATE = 1e-12
# TRL's own marked copy of the model's template also trains on the line break after a reply's end.
MARKED_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter(), time.process_time()

    def read(self) -> dict[str, float]:
        now = time.perf_counter(), time.process_time()
        return {"seconds": now[0] - self._start[0], "cpu_s": now[1] - self._start[1]}


def ours(model: str, steps: int, workloads: dict[str, Any]) -> None:
    """The time includes tokenising, which TRL has done before its clock starts."""
    from rllib_llm import SFTConfig

    for name, workload in workloads.items():
        if name == "warm-up":
            continue
        config = SFTConfig().policy(model, precision="fp32").task(dataset=workload["rows"])
        config.training(lr=RATE, global_train_batch_size=len(workload["rows"]))
        algorithm = config.build_algo()
        algorithm.train()  # It makes Adam's state.
        for _ in range(steps):
            stopwatch, result = Stopwatch(), algorithm.train()
            line = {"side": "ours", "workload": name, **stopwatch.read()}
            line |= {"loss": result["actor/loss"], "tokens": result["perf/total_num_tokens"]}
            line["computed"] = line["tokens"] * (1 - result["perf/tree_saved_ratio"])
            print(json.dumps(line), flush=True)
        algorithm.stop()
        del algorithm
        gc.collect()  # Reference cycles would keep this model beside the next.


def trl(model: str, steps: int, workloads: dict[str, Any]) -> None:
    """One model and one optimiser serve every trainer, so only the first needs to warm up."""
    import torch
    import transformers
    from datasets import Dataset
    from side_trl import PLAIN_FP32
    from trl import SFTConfig, SFTTrainer

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.stopwatch = Stopwatch()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            self.times = self.stopwatch.read()

        def on_log(self, *args: Any, logs: dict[str, Any], **kwargs: Any) -> None:
            if "loss" in logs:
                print(json.dumps(about | self.times | {"loss": logs["loss"]}), flush=True)

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = MARKED_TEMPLATE
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=0.0, fused=True)
    for name, workload in workloads.items():
        for padded in workload["batching"]:
            about = {"side": f"TRL, {padded} padded" if padded else "TRL, packed", "workload": name}
            config = SFTConfig(
                output_dir=tempfile.mkdtemp(),
                per_device_train_batch_size=padded or 1,
                gradient_accumulation_steps=len(workload["rows"]),  # The epoch's end ends a step.
                packing=not padded,
                assistant_only_loss=True,
                max_steps=steps,
                logging_steps=1,
                **PLAIN_FP32,
            )
            trainer = SFTTrainer(
                network,
                config,
                train_dataset=Dataset.from_list(workload["rows"]),
                processing_class=tokenizer,
                optimizers=(optimizer, None),
                callbacks=[Clock()],
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()


if __name__ == "__main__":
    {"ours": ours, "trl": trl}[sys.argv[1]](**json.loads(Path(sys.argv[2]).read_text()))
