"""Which version of a user's file a run uses: the config's copy, until the user says otherwise."""

import pickle
import shutil
import sys

import pytest
from ray import tune

from rllib_llm import GRPO
from rllib_llm.algorithms.portable_values import InMemory
from rllib_llm.user_code import load_object
from tests.algorithms.helpers import running, tiny_config

TASK = """
import torch
from {package}.levels import LEVEL


def advantage(batch):
    return torch.full_like(batch.rewards, {own} + LEVEL)
"""
REWARD = """
from pathlib import Path

from {package}.levels import LEVEL


def score(completions, **_):
    bonus = float(Path(__file__).with_name("bonus.txt").read_text())
    return [{own} + LEVEL + bonus] * len(completions)
"""


class Project:
    """A reward and an advantage that add a number of their own to one from a package beside them.

    The reward runs in a grading process and also reads 0.5 from a data file. The advantage runs in
    the algorithm's process.
    """

    def __init__(self, folder):
        self.folder, self.package = folder, f"beside_{folder.name}"
        (folder / self.package).mkdir()
        (folder / self.package / "__init__.py").touch()
        (folder / "bonus.txt").write_text("0.5")
        self.settings = {
            "reward": f"{folder}/rewards.py:score",
            "advantage": f"{folder}/task.py:advantage",
        }
        self.write(own=1, level=10)

    def write(self, own, level):
        for name, text in (("task.py", TASK), ("rewards.py", REWARD)):
            (self.folder / name).write_text(text.format(package=self.package, own=own))
        (self.folder / self.package / "levels.py").write_text(f"LEVEL = {level}")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])  # as for a script beside them
    return Project(tmp_path)


def numbers_in(result):
    return result["critic/score/mean"], result["critic/advantages/mean"]


def train_once(values):
    algorithm = GRPO(config=values)
    try:
        return numbers_in(algorithm.train())
    finally:
        algorithm.stop()


@pytest.mark.parametrize("on_disk", [(22, 10), (1, 200)], ids=["the file", "a module beside it"])
def test_the_configs_copy_wins_over_another_version_at_the_same_path(tiny_model, project, on_disk):
    values = tiny_config(tiny_model, **project.settings).to_dict()
    project.write(*on_disk)  # as on a node with another checkout
    assert train_once(values) == (11.5, 11)
    assert train_once(tiny_config(tiny_model, **project.settings)) == (
        sum(on_disk) + 0.5,
        sum(on_disk),
    )


def test_a_resume_in_the_same_process_gets_an_edit(tiny_model, project, tmp_path_factory):
    with running(tiny_model, **project.settings) as algorithm:
        assert numbers_in(algorithm.train()) == (11.5, 11)
        checkpoint = algorithm.save_to_path(tmp_path_factory.mktemp("checkpoint"))
    project.write(own=1, level=200)
    resumed = GRPO.from_checkpoint(checkpoint)
    assert numbers_in(resumed.train()) == (201.5, 201)
    resumed.stop()


def test_a_new_config_finds_a_function_that_an_earlier_copy_lacks(tiny_model, project):
    values = tiny_config(tiny_model, **project.settings).to_dict()
    file = project.folder / "task.py"
    file.write_text(file.read_text() + "\ndef doubled(batch): return 2 * advantage(batch)")
    assert train_once(values) == (11.5, 11)
    settings = project.settings | {"advantage": f"{file}:doubled"}
    assert train_once(tiny_config(tiny_model, **settings)) == (11.5, 22)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_restored_tuner_gets_the_fix_for_what_ended_its_trial(
    ray_cluster, tiny_model, project, tmp_path_factory
):
    project.write(own="misspelt", level=10)
    run = tune.RunConfig(
        name="mended",
        storage_path=str(tmp_path_factory.mktemp("runs")),
        stop={"training_iteration": 1},
        verbose=0,
    )
    config = tiny_config(tiny_model, **project.settings, export_at_end=False)
    failed = tune.Tuner(GRPO, param_space=config, run_config=run).fit()
    assert "misspelt" in str(failed.errors[0])
    project.write(own=1, level=10)
    [result] = tune.Tuner.restore(failed.experiment_path, GRPO, restart_errored=True).fit()
    assert numbers_in(result.metrics) == (11.5, 11)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_only_what_a_file_imports_travels_and_is_enough(tiny_model, tmp_path):
    imported = {
        "shipped/__init__.py": "from .base import A",
        "shipped/base.py": "A = 1",
        "shipped/graders/__init__.py": "",
        "shipped/graders/near.py": "from .. import A",
        "shipped/graders/sibling_of_shipped.py": "import shipped.graders.near\nB = 10",
        "plain_folder/late.py": "C = 100",
        "by_name.py": "D = 1000",
        "shipped/graders/rewards.py": (
            "import importlib, json, rllib_llm.errors, sibling_of_shipped\n"
            "from . import near\n"
            "def score(completions, **_):\n"
            "    from plain_folder.late import C\n"
            "    D = importlib.import_module('by_name').D\n"
            "    return [near.A + sibling_of_shipped.B + C + D] * len(completions)"
        ),
    }
    others = ("upload.py", "shipped/unused.py", "shipped/graders/x.py", "rllib_llm/errors.py")
    write_files(tmp_path, imported | dict.fromkeys(others, "KEY = 'hunter2'"))
    reward = f"{tmp_path}/shipped/graders/rewards.py:score"
    values = tiny_config(tiny_model, reward=reward).to_dict()
    assert values["user_code"].value[str(tmp_path)].keys() == imported.keys()
    assert b"hunter2" not in pickle.dumps(values)
    (tmp_path / "shipped/alone.py").write_text("import json")
    alone = tiny_config(tiny_model, reward=f"{tmp_path}/shipped/alone.py:json").to_dict()
    assert list(alone["user_code"].value[str(tmp_path)]) == ["shipped/alone.py"]
    shutil.rmtree(tmp_path)  # as on a machine that never had the files
    assert train_once(values)[0] == 1111


def test_a_released_copy_of_a_folder_inside_a_package_still_runs(tiny_model, tmp_path):
    files = {
        "__init__.py": b"raise ImportError",
        "released_sibling.py": b"VALUE = 7",
        "rewards.py": b"from released_sibling import VALUE\n"
        b"def score(completions): return [VALUE] * len(completions)",
    }
    values = tiny_config(tiny_model, reward=f"{tmp_path}/pack/rewards.py:score").to_dict()
    values["user_code"] = InMemory({f"{tmp_path}/pack": files})
    assert train_once(values)[0] == 7


@pytest.mark.parametrize("package", ["twice_used", "json"])
def test_relative_imports_stay_in_the_files_own_package(tmp_path, package):
    for task in ("one", "two"):
        files = {"__init__.py": "", "own.py": f"NAME = {task!r}", "a.py": "from .own import NAME"}
        write_files(tmp_path / task / package, files)
        assert load_object(f"{tmp_path}/{task}/{package}/a.py:NAME") == task


def test_relative_and_absolute_imports_give_one_module(tmp_path):
    text = "from . import own\nimport one_module.own\nSAME = own is one_module.own"
    write_files(tmp_path / "one_module", {"__init__.py": "", "own.py": "", "a.py": text})
    assert load_object(f"{tmp_path}/one_module/a.py:SAME")
