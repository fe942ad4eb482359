"""`rllib-llm train` on real Tune: its files, and resuming after every kind of end."""

import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

import psutil
import pyarrow.fs
import pytest
import torch
from moto.server import ThreadedMotoServer

from rllib_llm.checkpoint.export import export_checkpoint
from rllib_llm.checkpoint.history import find_checkpoint
from rllib_llm.cli.main import main
from rllib_llm.storage import Folder
from tests.algorithms.helpers import rollouts_in
from tests.experiments.helpers import (
    assert_all_files_are_at,
    assert_logs_count_to,
    is_gone,
    lines_of,
    start,
    wait_for,
    weights_in,
)
from tests.reporting.test_trackers import Rendered, texts_in
from tests.verl_metrics import VERL_METRICS

pytestmark = pytest.mark.usefixtures("on_the_cluster")
WITH_KL = {"kl_coeff": 0.1}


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
    assert_all_files_are_at(trial, 6)
    assert rollouts_in(trial / "rollouts") == rollouts_in(undisturbed / "rollouts")
    found, expected = weights_in(trial / "model"), weights_in(undisturbed / "model")
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def start_and_hold(file, tmp_path, iteration, **options):
    (tmp_path / "task" / "hold").write_text(str(iteration))
    process = start("train", file, "--output", tmp_path, **options)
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


def test_tensorboard_gets_a_few_replies(undisturbed):
    texts = texts_in(undisturbed)
    steps = {"training": (1, 6), "evaluation": (0, 6)}
    assert set(texts) == {(f"replies/{split}", n) for split in steps for n in steps[split]}
    first = next(row for row in rollouts_in(undisturbed / "rollouts") if row["iteration"] == 6)
    shown = Rendered(texts["replies/training", 6]).texts
    assert shown[1] == first["prompt"]
    assert float(shown[2].split()[-1]) == pytest.approx(first["score"], abs=0.005)
    assert shown[shown.index("Reference") + 1] == "x"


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
def test_ctrl_c_trains_no_iteration_beyond_the_last_reported(experiment, tmp_path, capsys):
    file, trial = experiment({"num_learners": 1}), tmp_path / "tiny" / "trial_00000"
    (tmp_path / "task" / "hold").write_text("4")

    def press_ctrl_c():
        wait_for((tmp_path / "task" / "held").exists)
        os.kill(os.getpid(), signal.SIGINT)
        (tmp_path / "task" / "hold").unlink()

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    assert main(["train", file, "--output", str(tmp_path)]) == 130
    assert "Stopped after 4 iterations" in capsys.readouterr().out
    assert_all_files_are_at(trial, 4)


def with_its_own_cluster():
    return os.environ | {"RAY_ADDRESS": "local"}


@pytest.mark.slow
def test_sigterm_to_the_group_saves_and_leaves_nothing_running(
    experiment, undisturbed, tmp_path, capsys
):
    file, trial = experiment(WITH_KL), tmp_path / "tiny" / "trial_00000"
    resume = ["train", file, "--output", str(tmp_path), "--resume"]
    process = start_and_hold(
        experiment(WITH_KL | {"num_env_runners": 1}), tmp_path, 4, env=with_its_own_cluster()
    )
    assert main(resume) == 2
    assert f"Another run is using {trial.parent}." in capsys.readouterr().err

    family = psutil.Process(process.pid).children(recursive=True)
    assert "raylet" in {member.name() for member in family}
    process.send_signal(signal.SIGTERM)  # `timeout` signals the command, and then its group.
    assert "Saving after this iteration" in process.stderr.readline()
    os.killpg(process.pid, signal.SIGTERM)
    (tmp_path / "task" / "hold").unlink()
    output, errors = process.communicate()
    assert (process.returncode, errors) == (143, "Run the same command with --resume to go on.\n")
    assert "Stopped after 4 iterations" in output and f"Model    {trial}/model\n" in output
    assert_all_files_are_at(trial, 4)
    wait_for(lambda: all(map(is_gone, family)))

    experiment(WITH_KL)
    for _ in range(2):
        assert main(resume) == 0
        assert_same_run(trial, undisturbed)
    assert "met its stop criterion at iteration 6" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.thorough
def test_ctrl_c_into_a_dead_pipe_and_then_a_kill_during_saves_lose_nothing(
    experiment, undisturbed, tmp_path
):
    file = experiment(WITH_KL, checkpoint={"frequency": 2, "keep_best": 0})
    trial, stall = tmp_path / "tiny" / "trial_00000", tmp_path / "task" / "stall"
    (tmp_path / "task" / "task.py").open("a").write(STALL_IN_THE_SAVE)
    resume = ["train", file, "--output", str(tmp_path), "--resume"]

    def start_and_stall(checkpoint, **options):
        stall.touch()
        process = start(*resume, "--set", f"advantage={stall.parent}/task.py:stalling", **options)
        wait_for(lambda: any(trial.glob(f"{checkpoint}/weights-*")), process)
        return process

    process = start_and_stall("checkpoint_000002", stderr=subprocess.STDOUT)
    process.stdout.close()  # Ctrl-C ends a `tee` first.
    os.killpg(process.pid, signal.SIGINT)
    stall.unlink()
    assert process.wait() == 130
    assert_all_files_are_at(trial, 2)

    process = start_and_stall("checkpoint_000004", env=with_its_own_cluster())
    family = psutil.Process(process.pid).children(recursive=True)
    # Ray's two agents hold nothing of the run, and try to report its end for another minute.
    family = [member for member in family if "Agent" not in member.name()]
    process.kill()
    wait_for(lambda: all(map(is_gone, family)))
    process.communicate()
    assert not (trial / "checkpoint_000004" / "checkpoint.json").exists()

    assert main(resume) == 0
    assert_same_run(trial, undisturbed)
    assert [folder.name for folder in trial.glob("checkpoint_*")] == ["checkpoint_000006"]


# An estimator runs in the trial's process, where it can hold a save up after its first file.
STALL_IN_THE_SAVE = """
def stalling(batch):
    from rllib_llm.storage import Folder
    from rllib_llm.training.advantages import grpo

    def stall(self, name, content, write=Folder.write):
        while name.startswith("optimizer") and Path(__file__).with_name("stall").exists():
            time.sleep(0.05)
        write(self, name, content)

    Folder.write = stall
    return grpo(batch)
"""


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        ({"iteration": 3}, "is from iteration 3, and the run is at 6"),
        ({"training_seconds": 0.0}, "is from an earlier attempt at iteration 6"),
        (None, "does not say which iteration it is"),
    ],
)
def test_a_stale_model_is_named_and_a_resume_rewrites_it(
    experiment, undisturbed, tiny_model, tmp_path, capsys, change, doubt
):
    trial = shutil.copytree(undisturbed.parent, tmp_path / "tiny") / "trial_00000"
    shutil.copy(Path(tiny_model, "model.safetensors"), trial / "model")
    label = trial / "model" / "rllib_llm_export.json"
    if change:
        label.write_text(json.dumps(json.loads(label.read_text()) | change))
    else:
        label.unlink()
    file = experiment(WITH_KL)
    score = ["eval", str(trial / "model"), "--task", file, "--reward", "exact_match"]
    assert main(score) == 0
    assert f"warning: {trial}/model {doubt}." in capsys.readouterr().err
    assert main(["train", file, "--output", str(tmp_path), "--resume"]) == 0
    assert_same_run(trial, undisturbed)
    assert main(score) == 0
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_the_summary_does_not_offer_an_earlier_model(experiment, undisturbed, tmp_path, capsys):
    trial = shutil.copytree(undisturbed.parent, tmp_path / "tiny") / "trial_00000"
    file = experiment(WITH_KL | {"export_at_end": False}, stop={"training_iteration": 7})
    assert main(["train", file, "--output", str(tmp_path), "--resume"]) == 0
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line == f"Stale    {trial}/model is from iteration 6, and the run is at 7"


@pytest.mark.slow
def test_a_resume_with_other_metrics_keeps_each_value_in_its_column(
    experiment, undisturbed, tmp_path
):
    trial = shutil.copytree(undisturbed.parent, tmp_path / "tiny") / "trial_00000"
    file = experiment({"reward": "exact_match"}, stop={"training_iteration": 8})
    assert main(["train", file, "--output", str(tmp_path), "--resume"]) == 0
    assert_logs_count_to(trial, 8)
    with (trial / "progress.csv").open(newline="") as table:
        rows = list(csv.DictReader(table))
    for column, present in (("reward/share/mean", range(6)), ("reward/exact_match/mean", (6, 7))):
        assert [n for n, row in enumerate(rows) if row[column] not in ("", "nan")] == [*present]
    results = lines_of(trial / "result.json")
    assert [float(row["actor/entropy"]) for row in rows] == [r["actor/entropy"] for r in results]


def test_an_export_removes_earlier_shards_and_nothing_else(undisturbed, tmp_path):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    others = ["model.safetensors.bak", "model-best.safetensors", "adapter_model.txt", "notes.md"]
    folder = tmp_path / "model"
    folder.mkdir()
    for name in [*shards, "model.safetensors.index.json", *others]:
        (folder / name).write_text("earlier")
    export_checkpoint(find_checkpoint(undisturbed), Folder.at(folder), merge_lora=True)
    exported = [file.name for file in (undisturbed / "model").iterdir()]
    assert sorted(file.name for file in folder.iterdir()) == sorted(exported + others)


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
    output, errors = process.communicate()
    assert errors == "A process was lost. Retry 1 of 3, from the last checkpoint.\n"
    assert process.returncode == 0 and "Failed" not in output and output.count("Folder ") == 1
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
@pytest.mark.thorough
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
