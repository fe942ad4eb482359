"""Find in seconds what would fail later. Only --sample loads the weights."""

import argparse
from collections import Counter

from rllib_llm.cli import options

EXIT_PROBLEMS_FOUND = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment_file(parser)
    options.add_set(parser)
    options.add_output(parser)
    parser.add_argument(
        "--sample",
        type=_count,
        default=0,
        metavar="N",
        help="also play N groups, and show their replies, references and scores",
    )
    parser.add_argument(
        "--gpu", action="store_true", help="check it as for a machine with GPUs and vLLM"
    )
    parser.add_argument(
        "--device",
        metavar="GPU",
        help="like --gpu, for a GPU such as H100 or 24GB (default: this machine's, or else H100)",
    )
    parser.add_argument(
        "--gpus-per-node", type=int, metavar="N", help="(default: this machine's, or else 8)"
    )
    parser.add_argument("--host-memory", metavar="SIZE", help="of each node, such as 512GB")


def run(arguments: argparse.Namespace) -> int:
    from rllib_llm.experiments.files import load_experiments
    from rllib_llm.reporting.startup import quiet
    from rllib_llm.reporting.text import plain, plain_lines

    experiments = load_experiments(arguments.file, arguments.set)
    quiet()

    from rllib_llm.experiments.inspection import inspect_experiment
    from rllib_llm.experiments.machine import Machine

    machine = Machine.described(arguments.device, arguments.gpus_per_node, arguments.host_memory)
    wants_gpus = bool(arguments.gpu or arguments.device or arguments.gpus_per_node)
    topics: Counter[str] = Counter()
    for experiment in experiments:
        print(f"{plain(experiment.name)}: {plain(experiment.spec.run)}")
        output, num_groups = arguments.output, arguments.sample
        for finding in inspect_experiment(experiment, output, machine, wants_gpus, num_groups):
            first, *rest = plain_lines(finding.text)
            print(f"{finding.topic:10}{first}", *(f"{'':10}{line}" for line in rest), sep="\n")
            topics[finding.topic] += 1
        print()
    problems, warnings = topics["problem"], topics["warning"]
    print(f"{problems} problem{'s' * (problems > 1)} found." if problems else "No problem found.")
    if warnings:
        print(f"Read the {warnings} warning{'s' * (warnings > 1)} above before you train.")
    return EXIT_PROBLEMS_FOUND if problems else 0


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of groups, such as 4")
    return int(text)
