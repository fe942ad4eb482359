"""The entry point. Commands import Ray and torch only when they run, so that --help is instant."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from rllib_llm.errors import OutOfMemoryError, UserError
from rllib_llm.redaction import redacted

# Each module has a docstring for --help, add_arguments(parser) and run(arguments) -> exit code.
COMMANDS = ("train", "check", "convert", "eval", "report", "explain", "export", "test", "doctor")
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rllib-llm", description="Reinforcement learning for language models on Ray RLlib."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"rllib_llm.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A prompt may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.run(arguments))
    except UserError as error:
        from rllib_llm.reporting.text import plain_lines

        print("error:", "\n".join(plain_lines(redacted(str(error)))), file=sys.stderr)
        return EXIT_FAILED if isinstance(error, OutOfMemoryError) else EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
