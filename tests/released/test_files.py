"""Today's code computes what each release did, and goes on from the files that it wrote."""

import json
import re
from pathlib import Path

import pytest
import ray
import safetensors.torch
import torch
from ray import cloudpickle, tune
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_llm import GRPO
from rllib_llm.cli.main import main
from rllib_llm.experiments.scoring import score_model
from tests.algorithms.helpers import rollouts_in
from tests.experiments.helpers import assert_logs_count_to, lines_of
from tests.parity import reference
from tests.released.programs import (
    FAMILY_RECIPES,
    ITERATIONS,
    RECIPES,
    SAVED_AFTER,
    SETTINGS,
    config_of,
    family_config,
    search_space,
)

ROUNDING = {"rel": 1e-4, "abs": 1e-5}


@pytest.fixture
def on_the_cluster(ray_cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)


def results_of(recipe):
    return json.loads((recipe / "results.json").read_text())


def assert_same_result(found, released):
    assert released.keys() - found.keys() == set()
    known = {key: value for key, value in released.items() if value is not None}
    assert {key: found[key] for key in known} == pytest.approx(known, **ROUNDING, nan_ok=True)


def assert_same_rollouts(found, released):
    assert len(found) == len(released) > 0
    for row, expected in zip(found, released, strict=True):
        for key in ("logprobs", "advantage"):
            assert row.pop(key) == pytest.approx(expected.pop(key), **ROUNDING)
        del expected["row_location"]  # It names the folder.
        assert {key: row[key] for key in expected} == expected


def assert_same_weights(folder, recipe):
    """Up to a hundredth of one step, which moves a weight by about the learning rate, 1e-3."""
    found, expected = (
        safetensors.torch.load_file(Path(each, "model.safetensors")) for each in (folder, recipe)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def assert_finished_like_the_release(trial, release):
    assert_logs_count_to(trial, ITERATIONS)
    assert lines_of(trial / "result.json")[-1]["iterations_since_restore"] == 1
    recipe = release / "recipes" / "full"
    assert_same_rollouts(rollouts_in(trial / "rollouts"), rollouts_in(recipe / "rollouts"))
    assert_same_weights(trial / "model", recipe)
    for file in ("result.json", "metrics.jsonl"):
        released, *_, ours = lines_of(trial / file)
        assert released.keys() - ours.keys() == set()


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_gives_the_released_metrics_rollouts_and_weights(release, name, tmp_path):
    recipe = release / "recipes" / name
    algorithm = config_of(name).run(rollout_dir=tmp_path / "rollouts").build_algo()
    try:
        for released in results_of(recipe):
            assert_same_result(algorithm.train(), released)
        assert_same_weights(algorithm.export_pretrained(tmp_path / "model"), recipe)
    finally:
        algorithm.stop()
    assert_same_rollouts(rollouts_in(tmp_path / "rollouts"), rollouts_in(recipe / "rollouts"))


@pytest.mark.parametrize("name", ["full", "lora", "ppo"])
def test_from_checkpoint_goes_on_as_the_release_did(release, name, tmp_path):
    recipe = release / "recipes" / name
    algorithm = Algorithm.from_checkpoint(str(recipe / "checkpoint"))
    try:
        result = algorithm.train()
        assert_same_weights(algorithm.export_pretrained(tmp_path), recipe)
    finally:
        algorithm.stop()
    # One of RLlib's timers appears only in a process's second iteration.
    results = results_of(recipe)
    assert_same_result(result, {key: results[SAVED_AFTER][key] for key in results[0]})
    assert "Changed since the checkpoint" not in result["notes"]


def assert_gives_the_logprobs(model, rows):
    for row in rows:
        found = reference.logprobs_of(model, row, SETTINGS["temperature"])
        assert found.tolist() == pytest.approx(row["logprobs"], abs=1e-4)


@pytest.mark.parametrize("name", FAMILY_RECIPES)
def test_a_checkpoint_under_the_text_only_names_resumes_and_exports(release, name, tmp_path):
    """The third iteration shows that the optimiser's state has arrived too."""
    recipe = release / "family" / name
    checkpoint, released = str(recipe / "checkpoint"), rollouts_in(recipe)
    algorithm = family_config(name).run(rollout_dir=tmp_path / "rollouts").build_algo()
    try:
        algorithm.restore_from_path(checkpoint)
        held_out = algorithm.evaluate()["evaluation/score/mean"]
        algorithm.train()
        algorithm.train()
    finally:
        algorithm.stop()
    assert_same_rollouts(rollouts_in(tmp_path / "rollouts"), rollouts_in(recipe))
    assert score_model(checkpoint, None, [])[0]["score/mean"] == pytest.approx(held_out)
    assert main(["export", checkpoint, str(tmp_path / "model")]) == 0
    second = [row for row in released if row["iteration"] == 2]
    assert_gives_the_logprobs(reference.load(tmp_path / "model"), second)


def test_an_adapter_exported_under_the_text_only_names_loads(release, tmp_path):
    config = family_config("full").policy(model_id=release / "family" / "adapter")
    algorithm = config.build_algo()
    try:
        model = reference.load(algorithm.export_pretrained(tmp_path))
    finally:
        algorithm.stop()
    rows = rollouts_in(release / "family" / "lora")
    assert_gives_the_logprobs(model, [row for row in rows if row["iteration"] == 2])


def test_report_export_and_eval_read_a_run(release, tmp_path, capsys):
    run = release / "experiments" / "run"
    released = results_of(release / "recipes" / "full")[SAVED_AFTER - 1]
    assert main(["eval", str(run), "--json"]) == 0
    score = json.loads(capsys.readouterr().out)["score/mean"]
    assert score == pytest.approx(released["evaluation/score/mean"])

    assert main(["export", str(run), str(tmp_path / "model")]) == 0
    assert_same_weights(tmp_path / "model", run / "trial_00000" / "model")

    for folder in (release / "experiments").iterdir():
        assert main(["report", str(folder), "--html", str(tmp_path / "page.html")]) == 0
        output = capsys.readouterr()
        assert f"{released['critic/score/mean']:.2f}" in output.out and not output.err
        assert "task 0" in (tmp_path / "page.html").read_text()

    assert main(["explain", str(run)]) == 0
    assert "groups moved the model" in capsys.readouterr().out


def test_every_pickle_loads(release):
    """Tune keeps most of its own as hex, inside JSON."""
    pickles = [file.read_bytes() for file in release.rglob("*.pkl")]
    pickles += [file.read_bytes() for file in release.rglob("basic-variant-state*")]
    for file in release.rglob("experiment_state*"):
        pickles += map(bytes.fromhex, re.findall(r'"(8005[0-9a-f]+)\\*"', file.read_text()))
    ours = [content for content in pickles if b"rllib_llm" in content]
    assert len(ours) > 10
    for content in ours:
        cloudpickle.loads(content)


def test_a_tuner_takes_the_config_that_it_began_with(release):
    """Tune refuses one with other keys, so a new key must stay out of `to_dict` until it is set."""
    folder = str(release / "experiments" / "tuner")
    restored = tune.Tuner.restore(folder, GRPO, param_space=search_space())
    assert [result.metrics["training_iteration"] for result in restored.get_results()][:1] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "sweep"])
def test_train_resumes(on_the_cluster, release, name, capsys):
    experiments = release / "experiments"
    assert main(["train", f"{name}.yaml", "--output", str(experiments), "--resume"]) == 0
    assert not re.search("Changed since|changes to", "".join(capsys.readouterr()))
    first, *others = sorted((experiments / name).glob("trial_*"))
    assert_finished_like_the_release(first, release)
    assert len(others) == (name == "sweep")
    for trial in others:
        assert_logs_count_to(trial, ITERATIONS)


@pytest.mark.slow
def test_a_tuner_is_restored(ray_cluster, release):
    grid = tune.Tuner.restore(str(release / "experiments" / "tuner"), GRPO).fit()
    assert not grid.errors
    by_seed = {result.config["seed"]: result for result in grid}
    assert [by_seed[seed].metrics["training_iteration"] for seed in (7, 8)] == [ITERATIONS] * 2
    assert_finished_like_the_release(Path(by_seed[7].path), release)
