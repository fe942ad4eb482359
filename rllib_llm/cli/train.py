"""Run an experiment or a sweep under Tune."""

import argparse

from rllib_llm.cli import options

EXIT_TRIAL_FAILED = 1
EXIT_SIGNAL_BASE = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment_file(parser)
    options.add_set(parser)
    options.add_output(parser)
    parser.add_argument(
        "--resume", action="store_true", help="continue the last run in DIR, if there is one"
    )


def run(arguments: argparse.Namespace) -> int:
    from rllib_llm.experiments.files import load_experiments
    from rllib_llm.reporting.startup import quiet

    experiments = load_experiments(arguments.file, arguments.set)
    quiet()

    from rllib_llm.experiments.folders import experiment_folder
    from rllib_llm.experiments.launch import launch, preflight
    from rllib_llm.experiments.prepared import prepare

    quiet()  # again, because importing Ray has reset its loggers and warning filters
    every = [prepare(experiment) for experiment in experiments]
    for prepared in every:
        preflight(prepared)
    failed = False
    for prepared in every:
        folder = experiment_folder(arguments.output, prepared.experiment, arguments.resume)
        outcome = launch(prepared, folder)
        if outcome.signal:
            return EXIT_SIGNAL_BASE + outcome.signal
        failed |= bool(outcome.failed)
    return EXIT_TRIAL_FAILED if failed else 0
