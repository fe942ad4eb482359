"""The episodes that a run samples to reach a held-out score, when four prompts in five always tie.

python benchmarks/curriculum.py [--dynamic-sampling] [--arms ARM ...] [--seeds N ...] [--log FILE]

Runs that are in the log already are not repeated, so they can be made one by one.
"""

import argparse
import json
import math
import random
import runpy
import statistics
import time
from pathlib import Path

from rllib_llm import GRPOConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = Path(__file__).parents[1] / "tune_configs/extraction.py"
ARMS = {"uniform": None, "difficulty": "difficulty"}
TARGET, NUM_HELD_OUT, MAX_EPISODES, MAX_ITERATIONS = 0.8, 32, 6400, 50
FIRST_EVALUATED = 6


def training_rows() -> list[dict[str, str]]:
    """Four in five ask for a code that the sentence does not give, so every reply scores 0."""
    rows, rng = runpy.run_path(str(TASK))["training_rows"](), random.Random(0)
    for number, row in enumerate(rows):
        if number % 5:
            sentence = row["prompt"].partition(" Reply")[0]
            row["prompt"] = f"{sentence} Reply with the tracking code only."
            row["answer"] = f"{rng.getrandbits(48):012X}"
    return rows


def run(arm: str, seed: int, dynamic_sampling: bool) -> dict:
    start = time.process_time()
    algorithm = (
        GRPOConfig()
        .policy(MODEL)
        .task(dataset=training_rows(), reward=f"{TASK}:answer_share", curriculum=ARMS[arm])
        .task(eval_dataset=f"{TASK}:held_out_rows", eval_reward="exact_match")
        .generation(max_response_tokens=16)
        .training(lr=2e-5, num_unique_prompts_per_iter=8, dynamic_sampling=dynamic_sampling)
        .evaluation(evaluation_interval=None, eval_num_prompts=NUM_HELD_OUT)
        .run(seed=seed)
        .build_algo()
    )
    episodes, untied, score = 0, 0.0, math.nan
    for iteration in range(1, MAX_ITERATIONS + 1):
        result = algorithm.train()
        tied = result["rollout/tied_group_ratio"]
        untied += (result["num_episodes_lifetime"] - episodes) * (1 - tied)
        episodes = result["num_episodes_lifetime"]
        # Without dynamic sampling, an evaluation costs about as much as an iteration.
        if iteration >= FIRST_EVALUATED and (dynamic_sampling or iteration % 2 == 0):
            score = algorithm.evaluate()["evaluation/score/mean"]
        print(f"{arm}, seed {seed}: {episodes} episodes, {tied:.0%} tied, {score:.2f}", flush=True)
        if score >= TARGET or episodes >= MAX_EPISODES:
            break
    algorithm.stop()
    return {
        "episodes": episodes,
        "iterations": iteration,
        "score": score,
        "untied_share": round(untied / episodes, 2),
        "cpu_s": round(time.process_time() - start),
    }


def logged(log: Path, **wanted: object) -> dict | None:
    runs = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    return next((each for each in runs if wanted.items() <= each.items()), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamic-sampling", action="store_true", help="in both arms")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--log", type=Path, default=Path("runs/curriculum.jsonl"))
    options = parser.parse_args()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    medians = {}
    for arm in options.arms:
        needed = []
        for seed in options.seeds:
            settings = {"arm": arm, "seed": seed, "dynamic_sampling": options.dynamic_sampling}
            if not (figures := logged(options.log, **settings)):
                figures = settings | run(**settings)
                with options.log.open("a") as log:
                    print(json.dumps(figures), file=log)
            print(figures)
            needed.append(figures["episodes"] if figures["score"] >= TARGET else math.inf)
        medians[arm] = statistics.median(needed)
    print(f"Median episodes to a held-out score of {TARGET}: {medians}")


if __name__ == "__main__":
    main()
