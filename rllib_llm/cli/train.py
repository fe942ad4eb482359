"""Run an experiment or a sweep under Tune."""

import argparse

from rllib_llm.cli import options

EXIT_TRIAL_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment_file(parser)
    options.add_set(parser)
    options.add_output(parser)
    parser.add_argument(
        "--resume", action="store_true", help="continue the last run in DIR, if there is one"
    )


def run(arguments: argparse.Namespace) -> int:
    from rllib_llm.experiments.files import load_experiments
    from rllib_llm.experiments.interruption import Interruption
    from rllib_llm.reporting.startup import quiet

    interruption = Interruption()
    with interruption.catching():
        experiments = load_experiments(arguments.file, arguments.set)
        quiet()

        from rllib_llm.experiments.exports import Exports
        from rllib_llm.experiments.launch import launch, preflight
        from rllib_llm.experiments.prepared import prepare

        quiet()  # Importing Ray has reset its loggers and warning filters.
        every = [prepare(experiment) for experiment in experiments]
        for prepared in every:
            preflight(prepared)
        exports, failed = Exports(every, arguments.output), False
        for prepared in map(exports.given_its_model, every):
            trials = launch(prepared, arguments.output, arguments.resume, interruption)
            exports.add(prepared, trials)
            failed |= any(trial.status == trial.ERROR for trial in trials)
        return EXIT_TRIAL_FAILED if failed else 0
    return interruption.exit_code
