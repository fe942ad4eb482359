"""What trunks save on a long prompt: python benchmarks/sharing.py

One step's gradient for a prompt of 8,000 tokens with 8 replies of 2,000, on a small random model.
Each way of cutting it runs in a fresh process, on one thread.
"""

import json
import sys
import time

import numpy as np
import torch
import transformers
from measure import run, run_named

from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training.metrics import update_metrics
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import Optimizer
from rllib_llm.training.samples import Sample
from rllib_llm.training.update import Updater, UpdateReport, UpdateRequest
from tests.plain import gradients, sequence_of
from tests.tiny import save_tiny_model

PROMPT_TOKENS, REPLY_TOKENS, REPLIES = 8000, 2000, 8
SIZE = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1024}
SIZE |= {"initializer_range": 0.04, "max_position_embeddings": PROMPT_TOKENS + REPLY_TOKENS}
WAYS = {
    "without trunks": {"budget": None, "keeps_trunks": False},
    "default budget": {"budget": None},
    "budget of 4,096": {"budget": 4096},
    "one micro-batch": {"budget": PROMPT_TOKENS + REPLIES * REPLY_TOKENS},
}


def group():
    rng = np.random.default_rng(0)
    prompt = rng.integers(SIZE["vocab_size"], size=PROMPT_TOKENS)
    return [
        Sample(
            sequence_of(prompt, rng.integers(SIZE["vocab_size"], size=REPLY_TOKENS)),
            group_id=0,
            per_token={"advantages": np.full(REPLY_TOKENS, advantage, np.float32)},
            loss_weight=1 / (REPLIES * REPLY_TOKENS),
        )
        for advantage in rng.standard_normal(REPLIES)
    ]


def child(_, model, output, budget, keeps_trunks=True):
    torch.set_num_threads(1)
    if not keeps_trunks:
        Policy.keeps_trunks = False
    policy, report = load_policy(ModelSpec(model)), UpdateReport()
    updater = Updater(policy, Optimizer(policy))
    request, start = UpdateRequest([group()], [None], Objective(), budget), time.process_time()
    updater.accumulate_gradients(request, 0, report)
    seconds = time.process_time() - start
    torch.save(torch.cat([each.flatten() for each in gradients(policy).values()]), output)
    saved = update_metrics([report])["perf/tree_saved_ratio"]
    print(json.dumps({"seconds": seconds, "saved": saved, **report.sums}))


def long_prompt(folder):
    model, output = save_tiny_model(f"{folder}/model", **SIZE), f"{folder}/gradient.pt"
    baseline = None
    for name, way in WAYS.items():
        result = run(sys.executable, __file__, json.dumps({"model": model, "output": output} | way))
        line, gradient = result.lines[0], torch.load(output)
        baseline = gradient if baseline is None else baseline
        print(
            f"  {name}: {line['packed_tokens']:,.0f} tokens ({line['saved']:.1%} saved), "
            f"{line['flops'] / 1e12:.2f} TFLOP, {line['seconds']:.1f} CPU s, "
            f"{result.peak_gib:.2f} GiB at the peak; the gradient differs by "
            f"{(gradient - baseline).norm() / baseline.norm():.1e} of its norm",
            flush=True,
        )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    run_named([long_prompt], child)
