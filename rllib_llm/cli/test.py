"""Run experiment files as learning tests."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rllib_llm.cli import options
from rllib_llm.errors import UserError

if TYPE_CHECKING:
    from rllib_llm.experiments.interruption import Interruption

EXIT_MISSED = 1
EXIT_CRASHED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder of them")
    options.add_set(parser)
    options.add_output(parser)
    parser.add_argument(
        "--json", metavar="FILE", help="default: $TEST_OUTPUT_JSON, or else DIR/test_results.json"
    )
    parser.add_argument("--junit", metavar="FILE", help="default: DIR/test_results.xml")
    parser.add_argument(
        "--retries", type=int, default=0, metavar="N", help="runs a failed test again (default: 0)"
    )


def run(arguments: argparse.Namespace) -> int:
    from rllib_llm.experiments.interruption import Interruption

    interruption = Interruption()
    with interruption.catching():
        return _run_tests(arguments, interruption)
    return interruption.exit_code


def _run_tests(arguments: argparse.Namespace, interruption: "Interruption") -> int:
    from rllib_llm.experiments import verdicts
    from rllib_llm.experiments.criteria import criteria_of
    from rllib_llm.experiments.files import load_experiments
    from rllib_llm.reporting.screen import Screen
    from rllib_llm.reporting.startup import quiet
    from rllib_llm.reporting.text import plain_lines

    if arguments.retries < 0:
        raise UserError("--retries must be 0 or more.")
    files = [file for path in arguments.paths for file in _files_at(path)]
    experiments = [each for file in files for each in load_experiments(file, arguments.set)]
    criteria = [criteria_of(experiment) for experiment in experiments]
    quiet()

    from rllib_llm.experiments.exports import Exports
    from rllib_llm.experiments.learning_test import run_learning_test
    from rllib_llm.experiments.prepared import prepare

    quiet()  # Importing Ray has reset its loggers and warning filters.
    every = [prepare(experiment) for experiment in experiments]
    json_file = arguments.json or os.environ.get("TEST_OUTPUT_JSON")
    outcomes, exports = [], Exports(every, arguments.output)
    for prepared, own in zip(every, criteria, strict=True):
        outcomes.append(
            run_learning_test(
                prepared, own, arguments.output, arguments.retries, interruption, exports
            )
        )
        if (error := outcomes[-1].error) and "Traceback" not in error and "ray::" not in error:
            print("error:", "\n".join(plain_lines(error)), file=sys.stderr)
        print()
    screen = Screen()
    screen.show(verdicts.as_table(outcomes, screen.full_width))
    _write(json_file or f"{arguments.output}/test_results.json", verdicts.as_json(outcomes))
    _write(arguments.junit or f"{arguments.output}/test_results.xml", verdicts.as_junit(outcomes))
    statuses = {outcome.status for outcome in outcomes}
    return EXIT_CRASHED if "crashed" in statuses else EXIT_MISSED if "missed" in statuses else 0


def _files_at(path: str) -> list[str]:
    if not Path(path).is_dir():
        return [path]
    files = sorted(str(f) for f in Path(path).rglob("*") if f.suffix in (".yaml", ".yml"))
    if not files:
        raise UserError(f"There is no .yaml file in {path}.")
    return files


def _write(location: str, text: str) -> None:
    from rllib_llm.storage import Folder

    file = Folder.at(location)
    try:
        file.parent.write(file.name, text.encode())
    except OSError as error:
        raise UserError(f"Cannot write {location}: {error.strerror}.") from error
