"""`rllib-llm train` on real Tune: its files, and resuming after every kind of end."""

import csv
import json
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pyarrow.fs
import pytest
import safetensors.torch
import torch
from moto.server import ThreadedMotoServer

from rllib_llm.cli.main import main
from tests.algorithms.helpers import rollouts_in
from tests.experiments.helpers import assert_logs_count_to, lines_of, start, wait_for
from tests.verl_metrics import VERL_METRICS

pytestmark = pytest.mark.usefixtures("on_the_cluster")
WITH_KL = {"kl_coeff": 0.1}


def weights_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def cache():
    return {}


@pytest.fixture
def undisturbed(experiment, tmp_path_factory, cache):
    """The trial's folder after six iterations in one go."""
    if not cache:
        output = tmp_path_factory.mktemp("undisturbed")
        file = experiment(WITH_KL, checkpoint={"frequency": 1})
        assert main(["train", file, "--output", str(output), "--resume"]) == 0
        cache["trial"] = output / "tiny" / "trial_00000"
    return cache["trial"]


def assert_same_run(trial, undisturbed):
    assert_logs_count_to(trial, 6)
    assert rollouts_in(trial / "rollouts") == rollouts_in(undisturbed / "rollouts")
    found, expected = weights_in(trial / "model"), weights_in(undisturbed / "model")
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def start_and_hold(file, tmp_path, iteration, *arguments):
    (tmp_path / "task" / "hold").write_text(str(iteration))
    process = start("train", file, "--output", tmp_path, *arguments)
    wait_for((tmp_path / "task" / "held").exists, process)
    return process


def test_a_trials_folder_has_every_metric_and_the_latest_and_best_checkpoints(undisturbed):
    assert_logs_count_to(undisturbed, 6)
    with (undisturbed / "progress.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {*VERL_METRICS, "evaluation/score/mean"} <= rows[0].keys()
    events = next(undisturbed.glob("events.out.tfevents*")).read_bytes()
    assert all(f"ray/tune/{name}".encode() in events for name in VERL_METRICS)
    best = max((2, 4, 6), key=lambda n: (float(rows[n - 1]["evaluation/score/mean"]), n))
    saved = {folder.name for folder in undisturbed.glob("checkpoint_*")}
    assert saved == {"checkpoint_000006", f"checkpoint_{best:06d}"}
    line = lines_of(undisturbed / "metrics.jsonl")[-1]
    assert (line["episodes"], line["epochs"], line["lr"]) == (192, 2.4, 0.01)


def test_export_and_eval_read_a_run(undisturbed, tmp_path, capsys):
    assert main(["export", str(undisturbed.parent), str(tmp_path / "model")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "model"), weights_in(undisturbed / "model"))
    assert main(["export", str(undisturbed), str(tmp_path / "model")]) == 2
    assert "not empty" in capsys.readouterr().err

    assert main(["eval", str(undisturbed), "--json"]) == 0
    last = lines_of(undisturbed / "result.json")[-1]
    assert json.loads(capsys.readouterr().out)["score/mean"] == last["evaluation/score/mean"]
    task = ["--dataset", last["config"]["dataset"], "--reward", "exact_match", "--max-tokens", "1"]
    assert main(["eval", str(tmp_path / "model"), *task, "--samples", "4"]) == 0
    output = capsys.readouterr().out
    assert "95% confidence interval" in output and "pass@4" in output


@pytest.mark.slow
def test_sigterm_saves_and_a_resume_goes_on_bit_for_bit(experiment, undisturbed, tmp_path, capsys):
    file, trial = experiment(WITH_KL), tmp_path / "tiny" / "trial_00000"
    process = start_and_hold(file, tmp_path, 4)
    process.send_signal(signal.SIGTERM)
    assert "Saving after this iteration" in process.stderr.readline()
    (tmp_path / "task" / "hold").unlink()
    assert "--resume" in process.communicate()[1] and process.returncode == 143
    assert (trial / "checkpoint_000004" / "checkpoint.json").exists()
    for _ in range(2):
        assert main(["train", file, "--output", str(tmp_path), "--resume"]) == 0
        assert_same_run(trial, undisturbed)
    assert "met its stop criterion at iteration 6" in capsys.readouterr().out


@pytest.mark.slow
def test_a_driver_killed_during_a_save_resumes_from_the_last_whole_one(
    experiment, undisturbed, tmp_path
):
    file = experiment(WITH_KL, checkpoint={"frequency": 2, "keep_best": 0})
    trial = tmp_path / "tiny" / "trial_00000"
    (tmp_path / "task" / "task.py").open("a").write(STALL_IN_THE_SAVE)
    stalling = f"advantage={tmp_path}/task/task.py:stalling"
    process = start("train", file, "--output", tmp_path, "--set", stalling)
    wait_for(lambda: any(trial.glob("checkpoint_000004/weights-*")), process)
    process.kill()
    process.communicate()
    assert not (trial / "checkpoint_000004" / "checkpoint.json").exists()
    assert main(["train", file, "--output", str(tmp_path), "--resume"]) == 0
    assert_same_run(trial, undisturbed)
    assert [folder.name for folder in trial.glob("checkpoint_*")] == ["checkpoint_000006"]


# An estimator runs in the trial's process, where it can hold a save up after its first file.
STALL_IN_THE_SAVE = """
def stalling(batch):
    from rllib_llm.storage import Folder
    from rllib_llm.training.advantages import grpo

    def stall(self, name, content, write=Folder.write):
        if self.name == "checkpoint_000004" and name.startswith("optimizer"):
            time.sleep(600)
        write(self, name, content)

    Folder.write = stall
    return grpo(batch)
"""


@pytest.mark.slow
def test_a_dead_learner_restarts_the_trial_from_its_last_checkpoint(
    experiment, undisturbed, tmp_path
):
    file = experiment(WITH_KL | {"num_learners": 1}, checkpoint={"frequency": 1})
    process = start_and_hold(file, tmp_path, 4)
    [learner] = [
        a for a in ray_actors() if a["State"] == "ALIVE" and "Executable" in a["ActorClassName"]
    ]
    psutil.Process(learner["Pid"]).kill()
    (tmp_path / "task" / "hold").unlink()
    _, errors = process.communicate()
    assert process.returncode == 0 and "Retry 1 of 3" in errors
    assert_same_run(tmp_path / "tiny" / "trial_00000", undisturbed)


def ray_actors():
    from ray._private.state import actors  # the public state API needs the dashboard

    return actors().values()


def test_an_error_of_the_users_is_not_retried(experiment, tmp_path, capsys):
    (tmp_path / "task" / "bad.py").write_text("def f(completions, **_):\n    return [1]")
    assert main(["train", experiment({"reward": "bad.py:f"}), "--output", str(tmp_path)]) == 1
    errors = capsys.readouterr().err
    assert errors.startswith("error: ") and "Retry" not in errors and "Traceback" not in errors


@pytest.mark.slow
def test_a_run_on_s3_resumes_after_its_local_files_are_gone(experiment, undisturbed, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
    uri = f"s3://key:secret@bucket/runs?{options}&allow_bucket_creation=true"
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
        filesystem.create_dir(path)
        command = ["train", experiment(WITH_KL), "--output", uri, "--resume"]
        assert main([*command, "--set", "stop.training_iteration=3"]) == 0
        from ray.train.constants import _get_ray_train_session_dir

        shutil.rmtree(_get_ray_train_session_dir())
        assert main(command) == 0
        copy = tmp_path / "copy"
        for file in filesystem.get_file_info(pyarrow.fs.FileSelector(path, recursive=True)):
            if file.is_file:
                (copy / file.path).parent.mkdir(parents=True, exist_ok=True)
                (copy / file.path).write_bytes(filesystem.open_input_stream(file.path).read())
    finally:
        server.stop()
    assert_same_run(copy / path / "tiny" / "trial_00000", undisturbed)


def test_a_time_budget_ends_with_a_checkpoint_and_users_code_keeps_its_directory(
    experiment, tmp_path
):
    (tmp_path / "task" / "here.py").write_text(
        "import os\ndef f(completions, **_): return [os.path.isdir('docs') for _ in completions]"
    )
    file = experiment({"reward": "here.py:f"}, stop={}, time_budget_s=0.01)
    assert main(["train", file, "--output", str(tmp_path)]) == 0
    [result] = lines_of(tmp_path / "tiny/trial_00000/result.json")
    assert result["critic/score/mean"] == Path("docs").is_dir()
    assert (tmp_path / "tiny/trial_00000/checkpoint_000001/checkpoint.json").exists()


def test_a_misspelt_metric_to_rank_by_is_named(experiment, tmp_path, capsys):
    assert main(["train", experiment(metric="evaluation/score"), "--output", str(tmp_path)]) == 2
    assert "Did you mean 'evaluation/score/" in capsys.readouterr().err
