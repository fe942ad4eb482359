"""The quickstart task on both sides, from launch to 80% held-out exact match."""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import keep_ray_local, run

GOAL, MAX_ITERATIONS = 0.8, 40
EVALUATION_INTERVAL = 5  # as in quickstart.yaml
SCORE = "evaluation/score/mean"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="of an environment that has TRL")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    keep_ray_local()
    sides = {"ours": ours, "TRL": lambda seed: trl(seed, arguments.trl_python)}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for seed in arguments.seeds:
        for name, side in sides.items():
            start, last = time.time(), side(seed)
            taken = last["timestamp"] - start
            seconds[name].append(taken if last[SCORE] >= GOAL else math.inf)
            iterations = last["training_iteration"]
            print(
                f"seed {seed}, {name}: {last[SCORE]:.2f} at {iterations}, {taken:.0f} s", flush=True
            )
    our_time, their_time = map(statistics.median, seconds.values())
    if math.inf in (our_time, their_time):
        raise SystemExit(f"A side's median run missed {GOAL} in {MAX_ITERATIONS} iterations.")
    print(
        f"medians {our_time:.0f} s and {their_time:.0f} s: {their_time / our_time:.1f} times sooner"
    )


def ours(seed: int) -> Any:
    """The command that a user types, with Ray, Tune and the reporter."""
    changes = {
        "seed": seed,
        "evaluation_interval": EVALUATION_INTERVAL,
        "stop.training_iteration": MAX_ITERATIONS,
        f"stop.{SCORE}": GOAL,
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rllib_llm", "train", "quickstart", "--output", folder]
        run(*command, *(f"--set={key}={value}" for key, value in changes.items()))
        [results] = Path(folder).glob("*/*/result.json")
        last = json.loads(results.read_text().splitlines()[-1])
        return last | {"timestamp": last["timestamp"] + 1}  # Tune rounds it down


def trl(seed: int, python: str) -> Any:
    script = Path(__file__).with_name("race_trl.py")
    return run(python, script, seed, GOAL, EVALUATION_INTERVAL, MAX_ITERATIONS).lines[-1]


if __name__ == "__main__":
    main()
