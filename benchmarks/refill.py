"""How full the torch engines keep their seats when reply lengths are widely spread.

python benchmarks/refill.py [CASE ...]
"""

import json
import sys
import time
import zlib

import numpy as np
import torch

from rllib_llm.engines.choice import torch_engine
from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.source import ModelSpec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATIONS = 8
CASES = {
    "tree": {"prefix_tree": True, "prompts": 16, "seats": 32, "median": 16},
    "tree_wide": {"prefix_tree": True, "prompts": 48, "seats": 128, "median": 12},
    "plain": {"prefix_tree": False, "prompts": 6, "seats": 16, "median": 12},
}


def generate(prefix_tree: bool, prompts: int, seats: int, median: int) -> dict[str, float]:
    torch.set_num_threads(1)
    rng, requests = np.random.default_rng(0), []
    for _ in range(prompts):
        context = rng.integers(100, 20_000, rng.integers(10, 30))
        for length in rng.lognormal(np.log(median), 0.9, GENERATIONS).clip(1, 8 * median):
            ends = lambda tokens, length=length: len(tokens) >= length  # noqa: E731
            requests.append(Request(context, 8 * median, len(requests), ends))
    policy = load_policy(ModelSpec(MODEL, prefix_tree=prefix_tree))
    engine, passes = torch_engine(policy, max_sequences=seats), []
    # Each pass that samples is noted, with the tokens so far and whether any request still waits.
    policy.model.lm_head.register_forward_hook(
        lambda *_: passes.append(
            (sum(len(r.token_ids) for r in requests), not requests[-1].token_ids)
        )
    )
    start = time.process_time()
    with engine.session(Sampling()):
        for request in requests:
            engine.submit(request)
        while not all(request.finished for request in requests):
            engine.step()
    busy = sum(waits for _, waits in passes)
    return {
        "cpu_s": round(time.process_time() - start, 1),
        "occupancy_while_any_wait": round(passes[busy][0] / (busy * seats), 2),
        "passes": len(passes),
        "tokens": sum(len(request.token_ids) for request in requests),
        "samples_crc": zlib.crc32(str([request.token_ids for request in requests]).encode()),
    }


if __name__ == "__main__":
    if sys.argv[-1].startswith("{"):
        print(json.dumps(generate(**json.loads(sys.argv[-1]))))
    else:
        from former import former_and_present

        for case in sys.argv[1:] or CASES:
            for name, figures in former_and_present(__file__, **CASES[case]):
                print(case, name, figures, flush=True)
