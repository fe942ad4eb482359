"""Runs a command in a fresh process, and takes its JSON lines and its peak memory."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tools.local_ray import keep_ray_local

__all__ = ["Run", "keep_ray_local", "run"]


@dataclass
class Run:
    lines: list[dict[str, Any]]
    peak_gib: float
    """Resident memory of the process and all of its children."""


def run(*command: object) -> Run:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen([str(part) for part in command], stdout=output, stderr=errors)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            print(errors.read()[-3000:], file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return Run([json.loads(line) for line in output if line.startswith('{"')], peak / 2**30)
