"""Runs a command in a fresh process, and takes its JSON lines and its peak memory."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tools.local_ray import keep_ray_local

__all__ = ["Run", "keep_ray_local", "run", "run_named"]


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
                peak = max(peak, sum(map(_most_resident, family)))
            time.sleep(0.2)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            print(errors.read()[-3000:], file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return Run([json.loads(line) for line in output if line.startswith('{"')], peak / 2**30)


def _most_resident(process: psutil.Process) -> int:
    """Linux's own record, where there is one: sampling would miss a brief peak."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) * 1024
    return process.memory_info().rss


def run_named(benchmarks: Sequence[Callable[..., None]], child: Callable[..., None]) -> None:
    """The benchmarks named on the command line, or all. Given JSON instead, it calls `child`."""
    keep_ray_local()
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[-1].startswith("{"):
            child(folder, **json.loads(sys.argv[-1]))
            return
        if unknown := set(sys.argv[1:]) - by_name.keys():
            raise SystemExit(f"No benchmark {', '.join(unknown)}; there are {', '.join(by_name)}.")
        for name in sys.argv[1:] or by_name:
            print(name, flush=True)
            by_name[name](folder)
