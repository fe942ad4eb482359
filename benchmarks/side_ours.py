"""Our side of `versus_trl.py`: prints one JSON line per iteration."""

import json
import sys
import time

from workloads import GENERATIONS, LEARNING_RATE, MODEL, WORKLOADS, never_ties, sizes_of

from rllib_llm import GRPOConfig


def main(name: str, rows_file: str, iterations: str, settings: str = "{}") -> None:
    workload = WORKLOADS[name]
    config = (
        GRPOConfig()
        .policy(MODEL, precision="fp32", lora_rank=workload.lora_rank)
        .task(dataset=rows_file, reward=never_ties)
        .generation(max_response_tokens=workload.max_response_tokens)
        .training(
            lr=LEARNING_RATE,
            num_unique_prompts_per_iter=workload.prompts_per_iteration,
            generations_per_prompt=GENERATIONS,
        )
        .update_from_dict(json.loads(settings))
    )
    algorithm = config.build_algo()
    sizes = sizes_of(algorithm.env_runner.module.policy)
    for _ in range(int(iterations)):
        start = time.perf_counter()
        result = algorithm.train()
        episodes = config.num_unique_prompts_per_iter * GENERATIONS
        line = {
            "seconds": time.perf_counter() - start,
            "generation_s": result["timing_s/gen"],
            "update_s": result["timing_s/update_actor"],
            "generated": result["response_length/mean"] * episodes,
            "distinct": result["perf/total_num_tokens"] * (1 - result["perf/tree_saved_ratio"]),
            "outside_s": time.perf_counter() - start - result["perf/time_per_step"],
        }
        print(json.dumps(line | sizes), flush=True)
    algorithm.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
