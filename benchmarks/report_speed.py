"""Times the command line's start, reports of long logs, and the HTML page in Chromium.

python benchmarks/report_speed.py [--only logs|page]
"""

import argparse
import itertools
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rllib_llm.reporting import LANGUAGE_MODEL

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.reporting.browser import chromium

LINES = 100_000
REPEATS = 3
KEYS = [key for column in LANGUAGE_MODEL.columns for key in column.keys if "*" not in key]
ITERATIONS, PROMPTS, REPLIES, WORDS_PER_REPLY = 1000, 16, 8, 170
EVALUATION_INTERVAL = 20
# A callback runs before its frame is painted, so the second one follows a painted frame.
PAINTED = "await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
OPENED = f"async () => {{ {PAINTED}; return performance.now() / 1000 }}"
SEARCH = f"""async (text) => {{
    const start = performance.now(), field = document.getElementById("text");
    field.value = text;
    field.dispatchEvent(new Event("input", {{bubbles: true}}));
    {PAINTED};
    return (performance.now() - start) / 1000;
}}"""


def write_log(file: Path, step_key: str, keys: list[str], lines: int = LINES) -> Path:
    generator = random.Random(0)
    with file.open("w") as stream:
        for step in range(1, lines + 1):
            # Values that raise few hints, so that most rules are checked on every line.
            point = {key: 0.02 + 0.01 * generator.random() for key in keys}
            stream.write(json.dumps({step_key: step, **point}) + "\n")
    return file


def write_run(folder: Path) -> Path:
    """The files lack their token columns, which a report does not read."""
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoinshrdlu", k=2 + n % 7)) for n in range(5000)]

    def texts(count: int, length: int) -> itertools.cycle:
        return itertools.cycle(" ".join(generator.choices(words, k=length)) for _ in range(count))

    prompts, replies = texts(499, 50), texts(4999, WORDS_PER_REPLY)
    (folder / "rollouts" / "evaluation").mkdir(parents=True)
    files = [f"iteration_{n:06d}" for n in range(1, ITERATIONS + 1)]
    files += [
        f"evaluation/{name}" for name in files[EVALUATION_INTERVAL - 1 :: EVALUATION_INTERVAL]
    ]
    for name in files:
        rows = []
        for group, prompt in zip(range(PROMPTS), prompts, strict=False):
            for number, reply in zip(range(REPLIES), replies, strict=False):
                score = generator.random()
                messages = [("user", prompt), ("assistant", reply)]
                row = {
                    "group_id": group,
                    "episode_id": f"{group}-{number}",
                    "prompt": prompt,
                    "completion": reply,
                    "reference": str(group),
                    "score": score,
                    "advantage": score - 0.5,
                    "finish_reason": "stop" if number else "length",
                    "source": "maths",
                    "row_index": group,
                    "messages": json.dumps([{"role": r, "content": text} for r, text in messages]),
                    "reward_parts": json.dumps({"correct": score}),
                }
                rows.append(row)
        pq.write_table(pa.Table.from_pylist(rows), folder / "rollouts" / f"{name}.parquet")
    keys = [key for key in KEYS if key != "evaluation/iteration"]
    return write_log(folder / "result.json", "training_iteration", keys, ITERATIONS).parent


def measure(title: str, *arguments: object) -> None:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        command = [sys.executable, "-m", "rllib_llm", *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{title:<58}{min(seconds):6.2f} s   peak so far {peak:4.0f} MB")


def measure_logs(folder: Path) -> None:
    measure("--help", "--help")
    narrow = ["steps", "samples", "episodes", "epochs", "loss", "grad_norm", "lr", "reward"]
    narrow += ["update_s", "dataloading_s"]
    for name, step_key, keys in (
        ("metrics.jsonl", "step", narrow),
        ("result.json", "training_iteration", KEYS),
    ):
        log = write_log(folder / name, step_key, keys)
        title = f"report {name}, {LINES:,} lines of {len(keys) + 1} keys"
        measure(title, "report", log)
        measure(f"{title}, --html", "report", log, "--html", folder / "page.html")


def measure_page(folder: Path) -> None:
    run, file = write_run(folder / "run"), folder / "run.html"
    title = f"report --html, {ITERATIONS:,} iterations of {PROMPTS} x {REPLIES} replies"
    measure(title, "report", run, "--html", file)
    print(f"{'size of the page':<58}{file.stat().st_size / 1e6:6.2f} MB")
    times: dict[str, list[float]] = {}
    with chromium() as browser:
        for _ in range(REPEATS):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.goto(file.as_uri())
            times.setdefault("until it is drawn and usable", []).append(page.evaluate(OPENED))
            assert page.locator("polyline").count() and page.locator(".episode").count()
            for text in ("e", "not in any reply"):
                times.setdefault(f"a search for {text!r}", []).append(page.evaluate(SEARCH, text))
            assert not page.locator(".group").count()
            coverage = page.inner_text("#coverage")
            page.close()
    for title, seconds in times.items():
        print(f"{title:<58}{statistics.median(seconds):6.2f} s   slowest {max(seconds):.2f} s")
    print(coverage)


def main() -> None:
    parts = {"logs": measure_logs, "page": measure_page}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for name in [only] if only else parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
