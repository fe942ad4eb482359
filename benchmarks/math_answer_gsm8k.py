"""Checks `math_answer` on GSM8K: it must take every right answer and no wrong one.

python benchmarks/math_answer_gsm8k.py path/to/gsm8k/test.jsonl [example_model_solutions.jsonl]
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rllib_llm.rewards import math_answer

# Each follows the reference's working, which holds the right number even where the ending does not.
ENDINGS: dict[str, Callable[[int], str]] = {
    "hashes": lambda n: f"#### {n}",
    "boxed": lambda n: rf"So we get $\boxed{{{n}}}$.",
    "sentence": lambda n: f"Therefore, the answer is {n}.",
    "plain sentence": lambda n: f"That makes {n} in all.",
    "label": lambda n: f"**Final answer:** {n}",
    "tags": lambda n: f"<answer>{n}</answer>",
    "currency": lambda n: f"She is left with ${n:,}.00.",
    "thousands": lambda n: f"Answer: {n:,} items",
    "fraction": lambda n: f"The answer is {2 * n}/2.",
    "LaTeX fraction": lambda n: rf"The answer is $\frac{{{2 * n}}}{{2}}$.",
}


def read_rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text(encoding="utf-8").split("\n") if line]


def count_disagreements(file: Path) -> int:
    """With the labels of the replies that models wrote, which GSM8K's authors published."""
    agreeing = [
        math_answer(
            [reply["solution"]], row["ground_truth"].rpartition("A: ")[2], prompts=row["question"]
        )
        == [reply["is_correct"]]
        for row in read_rows(file)
        for reply in row.values()
        if isinstance(reply, dict)
    ]
    print(f"\n{sum(agreeing)} of {len(agreeing)} replies of models are graded as labelled")
    return agreeing.count(False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="GSM8K as JSONL, with solutions under 'answer'")
    parser.add_argument("replies", type=Path, nargs="?", help="its example_model_solutions.jsonl")
    arguments = parser.parse_args()
    rows = read_rows(arguments.file)
    questions, solutions = ([row[key] for row in rows] for key in ("question", "answer"))
    parts = [solution.rpartition("####") for solution in solutions]
    worked = [(working, int(number.replace(",", ""))) for working, _, number in parts]

    def count_accepted(completions: list[str], prompts: list[str] | str = "") -> int:
        return math_answer(completions=completions, answer=solutions, prompts=prompts).count(1.0)

    accepted = count_accepted(solutions, questions)
    mistakes = len(solutions) - accepted
    print(f"{accepted} of {len(solutions)} reference solutions accepted as written\n")
    headings = ("right accepted", "wrong accepted", "ms per reply", "taken for echoes")
    print(f"{'ending':16}" + "".join(f"{heading:>18}" for heading in headings))
    for name, ending in ENDINGS.items():
        started = time.perf_counter()
        right = count_accepted([working + ending(n) for working, n in worked])
        wrong = count_accepted([working + ending(n + 1) for working, n in worked])
        milliseconds = (time.perf_counter() - started) * 1000 / (2 * len(worked))
        # Where a question has the numbers 84 and 2, the reply 84/2 is refused on purpose.
        echoes = right - count_accepted([working + ending(n) for working, n in worked], questions)
        print(f"{name:16}{right:18}{wrong:18}{milliseconds:18.2f}{echoes:18}", flush=True)
        mistakes += len(worked) - right + wrong + echoes * ("fraction" not in name)
    if arguments.replies:
        mistakes += count_disagreements(arguments.replies)
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main())
