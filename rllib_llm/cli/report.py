"""Show and compare runs and logs."""

import argparse
import sys
from pathlib import Path

from rllib_llm.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a trial's or an experiment's folder, a result.json, a log of JSON lines, "
        "or a CSV file such as W&B exports",
    )
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a page with curves and rollouts"
    )
    parser.add_argument(
        "--metric", metavar="KEY", help="ranks the runs (default: the sweep's, or the held-out one)"
    )
    parser.add_argument("--mode", choices=("max", "min"), help="whether more or less is better")
    parser.add_argument(
        "-v",
        "--verbosity",
        type=int,
        choices=(0, 1, 2),
        help="0: last values, 1: history and hints, 2: details (default: AIR_VERBOSITY, or 1)",
    )


def run(arguments: argparse.Namespace) -> int:
    from rllib_llm.reporting.comparison import rank_by
    from rllib_llm.reporting.logs.discovery import read_runs
    from rllib_llm.reporting.report import report_lines
    from rllib_llm.reporting.screen import Screen
    from rllib_llm.reporting.text import plain
    from rllib_llm.reporting.verbosity import resolve_verbosity

    level = resolve_verbosity(arguments.verbosity)
    page: Path | None = arguments.html
    # `report --html a.jsonl b.jsonl` is an easy slip, and would overwrite a log.
    if page is not None and page.is_file() and page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html would overwrite {page}. Name a new file, or one ending in .html.")
    runs = read_runs(arguments.paths)
    if arguments.metric or arguments.mode:
        rank_by(runs, arguments.metric, arguments.mode)
    for warning in (warning for run in runs for warning in run.warnings):
        print(f"warning: {plain(warning)}", file=sys.stderr)
    screen = Screen()
    screen.show(report_lines(runs, level, screen.full_width))
    if page is not None:
        from rllib_llm.reporting.page.document import write_page

        write_page(runs, page)
        print(f"Wrote {page}")
    return 0
