"""The arguments that several commands share."""

import argparse


def add_experiment_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="an experiment file, or a bundled one such as quickstart"
    )


def add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="changes a config key, or stop.KEY; may be repeated",
    )


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", default="runs", metavar="DIR", help="a folder or URI (default: runs)"
    )
