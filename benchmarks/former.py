"""Runs a benchmark on this checkout and on an earlier commit, each in a fresh process."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import run

ROOT = Path(__file__).parents[1]
# The last commit before the engines refilled their seats and the driver was vectorised.
FORMER = "8f0b2fe"


def former_and_present(script: str, **options: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """`script` gets `options` as JSON, and prints its figures as JSON."""
    with tempfile.TemporaryDirectory() as former:
        archive = subprocess.check_output(["git", "archive", FORMER, "rllib_llm"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", former], input=archive, check=True)
        for name, code in (("former", former), ("present", ROOT)):
            command = sys.executable, script, json.dumps(options)
            yield name, run("env", f"PYTHONPATH={code}", *command).lines[-1]
