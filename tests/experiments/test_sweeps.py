"""Real sweeps on a tiny model."""

import contextlib
import itertools
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from ray import tune
from ray.train._internal import storage as tune_storage

from rllib_llm import GRPO, CuratedReporter
from rllib_llm.cli.main import main
from rllib_llm.reporting.formats import format_setting
from tests.algorithms.helpers import ROWS, samples_in, tiny_config
from tests.experiments.helpers import (
    assert_all_files_are_at,
    assert_logs_count_to,
    lines_of,
    start,
    wait_for,
)
from tests.verl_metrics import VERL_METRICS

pytestmark = pytest.mark.usefixtures("on_the_cluster")

PBT = {"type": "pbt", "perturbation_interval": 4, "quantile_fraction": 0.5, "synch": True}


def histories(folder):
    return [lines_of(file) for file in sorted(folder.glob("trial_*/result.json"))]


@pytest.mark.slow
@pytest.mark.thorough
def test_asha_stops_bad_trials_early_and_finds_a_rate_that_learns(experiment, tmp_path, capsys):
    file = experiment(
        {"lr": {"grid_search": [1e-4, 1e-2, 8e-3, 1e-6, 1e-5, 0.0]}},
        stop={"training_iteration": 10},
        scheduler={"type": "asha", "grace_period": 6, "reduction_factor": 2},
    )
    assert main(["train", file, "--output", str(tmp_path)]) == 0
    runs = histories(tmp_path / "tiny")
    assert len(runs) == 6 and sum(len(run) == 6 for run in runs) >= 2
    assert len(runs[1]) == 10 and runs[1][-1]["evaluation/score/mean"] > 0.9
    # One actor served them all, and each began with the initial weights.
    assert len({run[0]["pid"] for run in runs}) == 1
    assert len({(run[0]["actor/grad_norm"], run[0]["epochs"]) for run in runs}) == 1
    output = capsys.readouterr().out
    assert "trial 1: lr=0.01" in output and "in trial_00001, iteration" in output
    stopped = re.findall(r"ASHA: Trial (\d) \(lr=\S+\) was stopped at iteration 6\.", output)
    assert stopped == [str(number) for number, run in enumerate(runs) if len(run) == 6]


@pytest.mark.slow
def test_pbt_uses_the_mutated_values_on_the_very_next_update(
    experiment, tmp_path, capsys, monkeypatch
):
    # The stored logs then end at a trial's last checkpoint whenever it comes back from a pause.
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "3600")
    mutations = {
        "lr": {"loguniform": [1e-3, 2e-2]},
        "temperature": {"uniform": [0.6, 1.4]},
        "clip_high": {"uniform": [0.1, 0.3]},
        "kl_coeff": {"uniform": [0.01, 0.1]},
    }
    file = experiment(
        {"lr": {"grid_search": [1e-2, 1e-6]}, "kl_coeff": 0.05, "evaluation_interval": 1},
        stop={"training_iteration": 12},
        metric="critic/score/mean",
        checkpoint={"frequency": 3},
        scheduler=PBT | {"hyperparam_mutations": mutations},
    )
    assert main(["train", file, "--output", str(tmp_path)]) == 0
    for trial in (tmp_path / "tiny").glob("trial_*"):
        assert_logs_count_to(trial, 12)
    results = list(itertools.chain(*histories(tmp_path / "tiny")))
    for key in mutations:
        assert len({result["config"][key] for result in results}) > (2 if key == "lr" else 1)
    for result in results:
        config = result["config"]
        assert result["actor/lr"] == config["lr"]
        assert result["rollout/logprob_gap"] < 1e-4  # so both sides have the new temperature
        penalty = config["kl_coeff"] * result["actor/reference_kl"]
        assert result["actor/loss"] == pytest.approx(result["actor/pg_loss"] + penalty, abs=1e-6)
    poor = histories(tmp_path / "tiny")[1]
    assert (
        poor[4]["actor/reference_kl"] > 100 * poor[3]["actor/reference_kl"]
    )  # the other's weights

    def copies_in(output):
        return re.findall(r"PBT: After .*?(?<=\d)\.(?= )", " ".join(output.split()))

    console = capsys.readouterr().out
    first, second = copies_in(console)
    assert "Changed since" not in console
    assert "After iteration 4, trial 1 took the weights and settings of trial 0," in first
    assert f"lr 0.01 → {format_setting(poor[4]['config']['lr'])}" in first
    assert all(f" {key} " in first for key in mutations) and "After iteration 8" in second
    [heading] = [line for line in console.splitlines() if "status" in line]
    assert set(mutations) <= set(heading.split()) and "not independent seeds" in console
    for _ in ("from the reporter's record", "from PBT's own log, as for a released run"):
        assert main(["report", str(tmp_path / "tiny")]) == 0
        report = capsys.readouterr().out
        assert copies_in(report) == [first, second]
        assert set(mutations) <= set(report.splitlines()[1].split())
        (tmp_path / "tiny" / "sweep.json").unlink(missing_ok=True)


@pytest.fixture
def slow_uploads(monkeypatch):
    """Tune is then nearly always half-way through copying its logs over the stored ones."""
    upload = tune_storage._upload_to_fs_path

    def slowly(local_path, fs, fs_path, exclude=None):
        for name in ("result.json", "progress.csv"):
            for file in Path(local_path).glob(f"*/{name}"):
                Path(fs_path, file.parent.name, name).write_bytes(b"")
        time.sleep(1)
        upload(local_path, fs, fs_path, exclude)

    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0")
    monkeypatch.setattr(tune_storage, "_upload_to_fs_path", slowly)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_resume_keeps_a_pbt_copy_that_has_not_trained_yet(experiment, tmp_path, slow_uploads):
    file = experiment(
        {"lr": {"grid_search": [1e-2, 1e-6]}, "kl_coeff": 0.05, "evaluation_interval": 3},
        metric="critic/score/mean",
        scheduler=PBT | {"hyperparam_mutations": {"lr": {"loguniform": [1e-3, 2e-2]}}},
    )
    (tmp_path / "task" / "hold").write_text("5")
    process = start("train", file, "--output", tmp_path)
    wait_for((tmp_path / "task" / "held").exists, process)
    process.send_signal(signal.SIGINT)
    assert any("Saving after" in line for line in process.stderr)
    (tmp_path / "task" / "hold").unlink()
    process.communicate()
    assert [len(run) for run in histories(tmp_path / "tiny")] == [5, 4]

    assert main(["train", file, "--output", str(tmp_path), "--resume"]) == 0
    donor, copy = histories(tmp_path / "tiny")
    assert copy[4]["actor/lr"] > 1e-6
    assert copy[4]["actor/reference_kl"] == pytest.approx(donor[4]["actor/reference_kl"])
    for trial in (tmp_path / "tiny").glob("trial_*"):
        assert_logs_count_to(trial, 6)


@pytest.mark.slow
@pytest.mark.thorough
def test_optuna_with_a_token_budget_logs_to_mlflow_and_wandb(experiment, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    store = (tmp_path / "mlflow").as_uri()
    file = experiment(
        {
            "lr": {"loguniform": [1e-4, 1e-2]},
            "reward": {"name": "task.py:share", "label": "../x's (%)"},  # MLflow takes few signs
        },
        stop={"num_tokens_lifetime": 1000, "evaluation/score/mean": 9},
        num_samples=2,
        search_alg={"type": "optuna"},
        loggers={
            "mlflow": {"tracking_uri": store, "experiment_name": "tiny"},
            "wandb": {
                "project": "tiny",
                "mode": "offline",
                "upload_timeout": 60,
                "dir": str(tmp_path),
            },
        },
    )
    assert main(["train", file, "--output", str(tmp_path)]) == 0
    assert [len(run) for run in histories(tmp_path / "tiny")] == [2, 2]
    client = mlflow.MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    assert len(runs) == 2 and all(set(VERL_METRICS) <= run.data.metrics.keys() for run in runs)
    logs = [file.read_bytes() for file in tmp_path.rglob("*.wandb")]
    assert len(logs) == 2 and all(name.encode() in logs[0] for name in VERL_METRICS)
    assert all(b"replies/training" in log and b"replies/evaluation" in log for log in logs)
    files = tmp_path.glob("wandb/offline-*/files/media/table/replies/training_*.table.json")
    tables = [json.loads(file.read_text()) for file in files]
    assert tables[0]["columns"] == ["iteration", "prompt", "reply", "reference", "score"]
    rows = sorted((row[0], "task" in row[1], row[3]) for table in tables for row in table["data"])
    assert rows == [(1, True, "x")] * 8 + [(2, True, "x")] * 8


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sweep_whose_terminal_is_gone_saves_every_trial_and_resumes(experiment, tmp_path, capsys):
    values = {"seed": {"grid_search": [1, 2, 3]}, "num_cpus_for_main_process": 1}
    file = experiment(values, max_concurrent_trials=2)
    trials = [tmp_path / "tiny" / f"trial_0000{number}" for number in range(3)]
    (tmp_path / "task" / "hold").write_text("4")
    controller, terminal = os.openpty()
    os.set_blocking(controller, False)
    on_terminal = {"stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    process = start("train", file, "--output", tmp_path, **on_terminal)
    os.close(terminal)

    def both_are_held():
        with contextlib.suppress(BlockingIOError):
            os.read(controller, 2**16)  # A full terminal would block the command.
        return len((tmp_path / "task" / "held").read_text()) == 2

    (tmp_path / "task" / "held").touch()
    wait_for(both_are_held, process)
    os.close(controller)
    os.killpg(process.pid, signal.SIGHUP)
    (tmp_path / "task" / "hold").unlink()
    assert process.wait() == 129
    for trial in trials[:2]:
        assert_all_files_are_at(trial, 4)
    assert not (trials[2] / "metrics.jsonl").exists()

    resume = ["train", file, "--output", str(tmp_path), "--resume"]
    [interrupted] = (tmp_path / "tiny").glob("experiment_state*")
    snapshot = interrupted.read_bytes()
    assert main(resume) == 0
    for trial in trials:
        assert_all_files_are_at(trial, 6)

    # This is what a kill between a trial's last checkpoint and its export leaves.
    max((tmp_path / "tiny").glob("experiment_state*")).write_bytes(snapshot)
    (trials[0] / "model" / "config.json").unlink()
    capsys.readouterr()
    assert main(resume) == 0
    assert "2 trials: 2 finished" in capsys.readouterr().out
    assert (trials[0] / "model" / "config.json").exists()
    for trial in trials:
        assert_all_files_are_at(trial, 6)


def test_a_tuner_by_name_derives_batch_sizes_for_each_trial(tiny_model, tmp_path):
    config = tiny_config(tiny_model, eval_dataset=ROWS[:2], evaluation_interval=2)
    config.training(num_unique_prompts_per_iter=None, global_train_batch_size=16)
    config.training(generations_per_prompt=tune.grid_search([2, 8]))
    grid = tune.Tuner(
        "GRPO",
        param_space=config,
        tune_config=tune.TuneConfig(metric="evaluation/score/mean", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path),
            stop={"perf/total_num_tokens": 10**9, "training_iteration": 2},
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1),
            callbacks=[CuratedReporter(0)],
        ),
    ).fit()
    assert not grid.errors
    assert sorted(result.metrics["num_prompts_lifetime"] for result in grid) == [4, 16]
    best = grid.get_best_result()
    trial = tmp_path / best.path
    assert [folder.name for folder in trial.glob("checkpoint_*")] == ["checkpoint_000002"]
    assert len(samples_in(trial / "rollouts")) == 32
    assert json.loads((trial / "model" / "config.json").read_text())["model_type"] == "llama"
    algorithm = GRPO.from_checkpoint(best.checkpoint)
    assert algorithm.iteration == 2
    algorithm.stop()
