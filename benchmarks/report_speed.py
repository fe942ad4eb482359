"""Times the command line's start, and reports of long logs: python benchmarks/report_speed.py"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rllib_llm.reporting import LANGUAGE_MODEL

LINES = 100_000
REPEATS = 3


def write_log(file: Path, step_key: str, keys: list[str]) -> Path:
    generator = random.Random(0)
    with file.open("w") as stream:
        for step in range(1, LINES + 1):
            # Values that raise few hints, so that most rules are checked on every line.
            point = {key: 0.02 + 0.01 * generator.random() for key in keys}
            stream.write(json.dumps({step_key: step, **point}) + "\n")
    return file


def measure(title: str, *arguments: object) -> None:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        command = [sys.executable, "-m", "rllib_llm", *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{title:<58}{min(seconds):6.2f} s   peak so far {peak:4.0f} MB")


def main() -> None:
    measure("--help", "--help")
    narrow = ["steps", "samples", "episodes", "epochs", "loss", "grad_norm", "lr", "reward"]
    narrow += ["update_s", "dataloading_s"]
    wide = [key for column in LANGUAGE_MODEL.columns for key in column.keys if "*" not in key]
    with tempfile.TemporaryDirectory() as folder:
        for name, step_key, keys in (
            ("metrics.jsonl", "step", narrow),
            ("result.json", "training_iteration", wide),
        ):
            log = write_log(Path(folder, name), step_key, keys)
            title = f"report {name}, {LINES:,} lines of {len(keys) + 1} keys"
            measure(title, "report", log)
            measure(f"{title}, --html", "report", log, "--html", Path(folder, "page.html"))


if __name__ == "__main__":
    main()
