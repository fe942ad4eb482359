"""Say what moved the model in an iteration, from the run's files."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="RUN",
        help="a trial's folder, an experiment's with one trial, or a folder of rollout files",
    )
    parser.add_argument(
        "--iteration", type=int, metavar="N", help="(default: the one where the run went wrong)"
    )


def run(arguments: argparse.Namespace) -> int:
    from rllib_llm.reporting.explain.account import explain
    from rllib_llm.reporting.screen import Screen

    screen = Screen()
    screen.show(explain(arguments.path, arguments.iteration, screen.width))
    return 0
