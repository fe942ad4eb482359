"""A step of SFT beside one of TRL's SFTTrainer, on the same rows in fp32. See docs/sft.md."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from measure import keep_ray_local, run
from workloads import MODEL

HERE = Path(__file__).parent
WORDS = ("the", "one", "old", "new", "red", "town", "river", "road", "house", "boat", "sees", "and")
# The least speed-up, and the ways of batching of which TRL gets its best: rows to pad together,
# or 0 for packing. The long rows are all about one length, so that more at once saves nothing.
TARGETS = {"unshared": 1.0, "shared": 3.0}
TRL_BATCHING = {"unshared": [2, 8, 0], "shared": [2, 0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="of an environment that has TRL")
    parser.add_argument("--model", default=MODEL, help="another one with SmolLM2's template")
    parser.add_argument("--rows", type=int, default=8, help="in a step")
    parser.add_argument("--system-tokens", type=int, default=500)
    parser.add_argument("--steps", type=int, default=1, help="timed, for each way of batching")
    parser.add_argument("--cpu-seconds", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    keep_ray_local()
    clock = "cpu_s" if arguments.cpu_seconds else "seconds"
    workloads = {
        "warm-up": {"rows": rows_of(1, 0), "batching": [1]},
        **{
            name: {"rows": rows_of(arguments.rows, tokens), "batching": TRL_BATCHING[name]}
            for name, tokens in zip(TARGETS, (0, arguments.system_tokens), strict=True)
        },
    }
    with tempfile.NamedTemporaryFile("w") as job:
        json.dump({"model": arguments.model, "steps": arguments.steps, "workloads": workloads}, job)
        job.flush()
        ours = run(sys.executable, HERE / "sft_sides.py", "ours", job.name)
        theirs = run(arguments.trl_python, HERE / "sft_sides.py", "trl", job.name)
    have_passed = [compare(name, ours.lines, theirs.lines, clock) for name in TARGETS]
    sys.exit(not all(have_passed))


def rows_of(count: int, system_tokens: int) -> list[dict[str, object]]:
    """Each word is a token. Rows without a shared system prompt each have a short one of their own,
    or else the template would give them all its default."""
    rng = random.Random(0)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}

    shared = message("system", system_tokens)
    return [
        {
            "prompt": [
                shared if system_tokens else message("system", 8),
                message("user", rng.randint(10, 30)),
            ],
            "completion": [message("assistant", rng.randint(20, 60))],
        }
        for _ in range(count)
    ]


def compare(name: str, ours: list[dict], theirs: list[dict], clock: str) -> bool:
    ours, theirs = (
        [line for line in lines if line["workload"] == name] for lines in (ours, theirs)
    )
    best, others_best = (min(lines, key=lambda line: line[clock]) for lines in (ours, theirs))
    speed_up = others_best[clock] / best[clock]
    print(f"{name}: {best['tokens']:,} tokens, of which we compute {best['computed']:,.0f}")
    for line in (*ours, *theirs):
        print(f"  {line['side']:24}{line[clock]:6.2f} s, loss {line['loss']:.4f}")
    print(f"  {speed_up:.2f} times as fast as TRL's best; the target is {TARGETS[name]:g}")
    if any(abs(line["loss"] - best["loss"]) > 2e-4 for line in theirs):
        raise SystemExit("The losses differ, so the two sides do not train on the same tokens.")
    return speed_up >= TARGETS[name]


if __name__ == "__main__":
    main()
