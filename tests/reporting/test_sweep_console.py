"""Real Tune sweeps of a trainable whose scores are known, live and then from their files."""

import csv

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from rllib_llm import CuratedReporter
from rllib_llm.cli.main import main

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def climb():
    def climb(config):
        """It is defined here so that it is sent by value, and its actor imports little."""
        pace, seed = config["pace"](), config.get("seed", 0)
        if (pace, seed) == (1, 1):
            raise ValueError("It fell before its first step.")
        luck = 8 if (pace, seed) == (2, 0) and "seed" in config else seed / 10
        for step in range(1, 5):
            tune.report({"depth": -pace * step - luck, **({"late": 7} if step > 1 else {})})

    return climb


def paces(*values):
    """Objects that only their place in the search space tells apart."""
    return tune.grid_search([lambda value=value: value for value in values])


def fit(trainable, space, folder, **options):
    tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="depth", mode="min", reuse_actors=True, max_concurrent_trials=1, **options
        ),
        run_config=tune.RunConfig("sweep", str(folder), callbacks=[CuratedReporter(1)]),
    ).fit()


def words(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_asha_is_reported_live_after_a_restore_and_from_the_files(climb, tmp_path, capsys):
    space = {"pace": paces(2, 1, 3)}
    fit(climb, space, tmp_path, scheduler=ASHAScheduler(max_t=3, grace_period=2))
    live = words(capsys)
    assert "ASHA: Trial 1 (pace=<lambda>#2) was stopped at iteration 2." in live
    closing = live[live.index("trial status") :]
    assert "1 stopped by ASHA <lambda>#2 2 -2.00" in closing
    assert "3 trials: 2 finished, 1 stopped by ASHA Best trial 2:" in closing
    assert "_00002_" in closing.partition("Results")[2]

    tune.Tuner.restore(str(tmp_path / "sweep"), climb, param_space=space).fit()
    assert words(capsys).endswith(closing)

    with next(tmp_path.glob("sweep/*_00000_*/progress.csv")).open() as file:
        rows = [(row["depth"], row["late"]) for row in csv.DictReader(file)]
    assert rows == [("-2.0", ""), ("-4.0", "7"), ("-6.0", "7")]

    assert main(["report", str(tmp_path)]) == 0
    report = words(capsys)
    assert "Stopped by ASHA at iteration 2: trial 1 (pace=<lambda>#2)." in report
    assert "Best: pace=<lambda>#3, with depth -9.00." in report
    (tmp_path / "sweep" / "sweep.json").unlink()  # Now it is a run without our reporter.
    assert main(["report", str(tmp_path), "--mode", "min"]) == 0
    assert "Stopped early at iteration 2: trial 1" in words(capsys)


def test_the_console_and_the_report_agree_on_the_best_setting(climb, tmp_path, capsys):
    fit(climb, {"pace": paces(3.5, 2, 1), "seed": tune.grid_search([0, 1])}, tmp_path)
    console = words(capsys)
    assert main(["report", str(tmp_path)]) == 0
    report = words(capsys)
    assert "Best pace=<lambda>#1: depth -14.1 ±0.635 over 2 seeds" in console
    assert "Top seed trial 3: pace=<lambda>#1, seed=1" in console  # Trial 1 went deepest.
    assert "Best: pace=<lambda>#1, with depth -14.1 ±0.635 over 2 seeds." in report
    for output in (console, report):
        assert "on 2 paired seeds: within the noise" in output
        assert "Left out of the mean: 1 failed of pace=<lambda>#3." in output
