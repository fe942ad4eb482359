import csv
import json
import subprocess
import sys
import time


def start(*arguments):
    command = [sys.executable, "-m", "rllib_llm", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def assert_logs_count_to(trial, last):
    """With no gap and no repeat."""
    with (trial / "progress.csv").open(newline="") as file:
        progress = [int(row["training_iteration"]) for row in csv.DictReader(file)]
    results = [result["training_iteration"] for result in lines_of(trial / "result.json")]
    steps = [line["step"] for line in lines_of(trial / "metrics.jsonl")]
    files = [int(file.stem[-6:]) for file in sorted((trial / "rollouts").glob("*.parquet"))]
    assert progress == results == steps == files == list(range(1, last + 1))
