"""Captures everything that real Tune runs write to the process's stdout and stderr.

`capture` runs its scenarios in order in one new process, which starts one Ray cluster through
`rllib_llm.init()`. The first scenario's output includes Ray's import and start. Ray decides at
the start whether to forward what actors print, so put a scenario of level 0 or 1 first.
"""

import fcntl
import importlib
import json
import os
import struct
import subprocess
import sys
import termios
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

import rllib_llm

REPOSITORY = Path(__file__).parents[2]


@dataclass(frozen=True)
class Scenario:
    function: str
    """As "package.module:name". It takes an empty folder and runs Tune with a CuratedReporter."""
    verbosity: int
    """Reaches the function as AIR_VERBOSITY."""
    terminal_columns: int | None = None
    """Makes stdout and stderr a terminal of this width, read back as `stdout`."""


@dataclass(frozen=True)
class Output:
    stdout: str
    stderr: str
    folder: Path

    @property
    def lines(self) -> list[str]:
        return (self.stdout + self.stderr).splitlines()


def capture(scenarios: dict[str, Scenario], folder: Path) -> dict[str, Output]:
    plan = json.dumps({name: asdict(scenario) for name, scenario in scenarios.items()})
    environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    process = subprocess.run(
        [sys.executable, "-m", __name__, plan, str(folder)],
        cwd=REPOSITORY,
        env={**environment, "TERM": "xterm"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )

    def read(name: str, stream: str) -> str:
        file = folder / f"{name}.{stream}"
        return file.read_bytes().decode() if file.exists() else ""

    outputs = {n: Output(read(n, "stdout"), read(n, "stderr"), folder / n) for n in scenarios}
    assert process.returncode == 0, (process.stderr, outputs)
    assert process.stdout + process.stderr == "", "something printed while Ray shut down"
    return outputs


def assert_within_budget(output: Output, verbosity: int, iterations: int) -> None:
    """The promises of docs/console.md for one trial that prints to a pipe."""
    assert output.stderr == ""
    assert "\x1b" not in output.stdout and "\r" not in output.stdout
    *blocks, closing = [block.splitlines() for block in output.stdout.split("\n\n")]
    assert 1 <= len(closing) <= 5
    assert closing[0].startswith(f"Finished after {iterations} iterations")
    if verbosity == 0:
        assert blocks == []
        return
    header, *blocks = blocks
    assert len(header) + 2 <= 10  # with the blank line and the column headings
    assert all(len(line) <= 100 for block in blocks for line in block)
    if verbosity == 2:
        assert len(blocks) == iterations
        assert all(3 <= len(block) + 1 <= 30 for block in blocks)
        return
    [[heading, *lines]] = blocks
    rows = [line for line in lines if line.split()[0].isdigit() and len(line) == len(heading)]
    assert heading.split()[:2] == ["iter", "reward"]
    assert [int(row.split()[0]) for row in rows] == list(range(1, iterations + 1))
    remarks = [line for line in lines if line not in rows]
    assert all(line.startswith(("hint: ", "note: ", " " * 6)) for line in remarks)


def _run(scenario: Scenario, folder: Path) -> None:
    os.environ["AIR_VERBOSITY"] = str(scenario.verbosity)
    rllib_llm.init(num_cpus=4, num_gpus=0)
    module, _, name = scenario.function.partition(":")
    folder.mkdir()
    getattr(importlib.import_module(module), name)(folder)


def _run_redirected(scenario: Scenario, folder: Path) -> None:
    """File descriptors are redirected, so that C++ and logging handlers are caught too."""
    stdout = folder.with_suffix(".stdout")
    reader = None
    if scenario.terminal_columns is None:
        files = (stdout, folder.with_suffix(".stderr"))
        targets = [os.open(file, os.O_WRONLY | os.O_CREAT) for file in files]
    else:
        controller, terminal = os.openpty()
        size = struct.pack("4H", 40, scenario.terminal_columns, 0, 0)
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
        targets = [terminal, os.dup(terminal)]
        reader = threading.Thread(target=_drain, args=(controller, stdout))
        reader.start()
    originals = [os.dup(1), os.dup(2)]
    _become_output(targets)
    try:
        _run(scenario, folder)
    finally:
        _become_output(originals)
        if reader:
            reader.join()


def _become_output(descriptors: list[int]) -> None:
    for stream, number, descriptor in zip(
        (sys.stdout, sys.stderr), (1, 2), descriptors, strict=True
    ):
        stream.flush()
        os.dup2(descriptor, number)
        os.close(descriptor)


def _drain(controller: int, file: Path) -> None:
    with file.open("wb", buffering=0) as stream:
        try:
            while chunk := os.read(controller, 65536):
                stream.write(chunk)
        except OSError:  # how Linux says that the other end has closed
            pass


if __name__ == "__main__":
    for scenario_name, fields in json.loads(sys.argv[1]).items():
        _run_redirected(Scenario(**fields), Path(sys.argv[2], scenario_name))
