"""Runs an experiment to its stop, and judges it by its pass criteria."""

import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from ray.tune.experiment import Trial

from rllib_llm.errors import UserError
from rllib_llm.experiments import tuning
from rllib_llm.experiments.criteria import Criterion
from rllib_llm.experiments.exports import Exports
from rllib_llm.experiments.interruption import Interruption
from rllib_llm.experiments.launch import launch, preflight
from rllib_llm.experiments.prepared import Prepared
from rllib_llm.experiments.verdicts import Check, Verdict
from rllib_llm.reporting.flatten import flatten
from rllib_llm.reporting.hints import HintWatcher
from rllib_llm.reporting.result_lines import read_results
from rllib_llm.reporting.tune_internals import folder_of


def run_learning_test(
    prepared: Prepared,
    criteria: Sequence[Criterion],
    output: str,
    retries: int,
    interruption: Interruption,
    exports: Exports,
) -> Verdict:
    start, experiment = time.monotonic(), prepared.experiment
    for number in range(1, retries + 2):
        checks, error = [], None
        try:
            prepared = exports.given_its_model(prepared)
            preflight(prepared)
            trials = launch(prepared, output, resume=False, interruption=interruption)
            exports.add(prepared, trials)
            if failed := [trial for trial in trials if trial.status == Trial.ERROR]:
                error = str(failed[0].get_error() or "A trial failed.").strip()
            else:
                checks = _checks(prepared, criteria, trials)
        except UserError as refusal:  # If a model or GPU is missing, the other tests still run.
            error = str(refusal)
        except Exception:  # Left uncaught, it would give the exit code of a miss.
            traceback.print_exc()
            error = traceback.format_exc()
        seconds = time.monotonic() - start
        verdict = Verdict(experiment.name, str(experiment.file), checks, error, number, seconds)
        if verdict.status == "passed":
            break
    return verdict


def _checks(prepared: Prepared, criteria: Sequence[Criterion], trials: list[Trial]) -> list[Check]:
    histories = {
        folder.name: _with_hints(read_results(folder)) for folder in map(folder_of, trials)
    }
    spec, metric = prepared.experiment.spec, tuning.ranking_metric(prepared)
    if (spec.scheduler or spec.search_alg) and metric:  # A search is meant to have poor trials.
        ranking = Criterion(metric)
        finals = {name: ranking.measure(results) for name, results in histories.items()}
        ranked = sorted((n for n in finals if ranking.accepts(finals[n])), key=finals.__getitem__)
        if ranked:
            best = ranked[-1 if spec.mode == "max" else 0]
            histories = {best: histories[best]}
    return [
        Check(trial, criterion, criterion.measure(results))
        for trial, results in histories.items()
        for criterion in criteria
    ]


def _with_hints(results: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Flat results, which also count the warnings so far and name the first."""
    watcher, names, history = HintWatcher(), list[str](), []
    for result in results:
        values = flatten(result)
        hints = watcher.update(values, result.get("config") or {})
        names += [hint.name for hint in hints if hint.is_warning]
        first = {f"hints/first/{name}": 1 for name in names[:1]}
        history.append(values | {"hints/count": len(names)} | first)
    return history
