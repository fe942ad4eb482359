"""Runs an experiment to its stop, and judges it by its pass criteria."""

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field

from rllib_llm.errors import UserError
from rllib_llm.experiments import tuning
from rllib_llm.experiments.criteria import Criterion
from rllib_llm.experiments.folders import experiment_folder
from rllib_llm.experiments.keeping import folder_of
from rllib_llm.experiments.launch import launch, preflight
from rllib_llm.experiments.prepared import Prepared
from rllib_llm.experiments.tune_logs import read_results
from rllib_llm.experiments.verdicts import Check, Verdict
from rllib_llm.reporting.flatten import flatten


@dataclass
class _Attempt:
    checks: list[Check] = field(default_factory=list)
    error: str | None = None


def run_learning_test(
    prepared: Prepared, criteria: Sequence[Criterion], output: str, retries: int
) -> Verdict:
    start, experiment = time.monotonic(), prepared.experiment
    for number in range(1, retries + 2):
        attempt = _attempt(prepared, criteria, output)
        seconds = time.monotonic() - start
        verdict = Verdict(
            experiment.name, str(experiment.file), attempt.checks, attempt.error, number, seconds
        )
        if verdict.status == "passed":
            break
    return verdict


def _attempt(prepared: Prepared, criteria: Sequence[Criterion], output: str) -> _Attempt:
    try:
        preflight(prepared)
        outcome = launch(prepared, experiment_folder(output, prepared.experiment, resume=False))
    except UserError as error:  # such as a missing model or GPU: the other tests should still run
        return _Attempt(error=str(error))
    except Exception:  # Python's exit code would be that of a miss
        traceback.print_exc()
        return _Attempt(error=traceback.format_exc())
    if outcome.signal:
        raise KeyboardInterrupt
    if outcome.failed:
        return _Attempt(error=str(outcome.failed[0].get_error() or "A trial failed.").strip())
    histories = {
        folder.name: [flatten(result) for result in read_results(folder)]
        for folder in map(folder_of, outcome.trials)
    }
    spec, metric = prepared.experiment.spec, tuning.ranking_metric(prepared)
    if (spec.scheduler or spec.search_alg) and metric:  # a search is meant to have poor trials
        ranking = Criterion(metric)
        finals = {name: ranking.measure(results) for name, results in histories.items()}
        ranked = sorted((n for n in finals if ranking.accepts(finals[n])), key=finals.__getitem__)
        if ranked:
            best = ranked[-1 if spec.mode == "max" else 0]
            histories = {best: histories[best]}
    return _Attempt(
        [
            Check(trial, criterion, criterion.measure(results))
            for trial, results in histories.items()
            for criterion in criteria
        ]
    )
