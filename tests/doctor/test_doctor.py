import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rllib_llm.cli import doctor
from rllib_llm.cli.main import main
from rllib_llm.doctor import versions
from rllib_llm.doctor.checks import CHECKS, Check
from rllib_llm.doctor.findings import CheckFailed
from rllib_llm.doctor.isolation import run_here
from rllib_llm.modeling.prefix_tree import PrefixTree

ROOT = Path(__file__).parents[2]
FUNCTIONS = {check.name: check.function for check in CHECKS}


def planted(name, **options):
    return Check(name, f"tests.doctor.planted:{name}", "Mend it.", **options)


def test_each_way_to_go_wrong_gets_its_line_and_the_rest_still_run(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("CHILD_ID_FILE", str(tmp_path / "child"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    checks = [planted(name) for name in ("is_nan", "raises", "falls_back", "crashes")]
    checks += [planted("hangs", time_limit_s=5), planted("passes"), planted("far", gpus=99)]
    monkeypatch.setattr(doctor, "CHECKS", [*checks, planted("bare", packages=("not_there",))])
    assert main(["doctor", "--json", str(tmp_path / "found.json")]) == 1
    found = json.loads((tmp_path / "found.json").read_text())["checks"]
    assert [(each["status"], each["detail"].partition(", and")[0]) for each in found] == [
        ("failed", "gap nan (limit 0.02)"),
        ("failed", "RuntimeError: no kernel image"),
        ("failed", "A kernel is not used"),
        ("failed", "its process died with status -9"),
        ("failed", "it did not end within 5 s"),
        ("passed", "gap 0.001 (limit 0.02)"),
        ("skipped", "it needs 99 GPUs"),
        ("skipped", "not_there is not installed"),
    ]
    lines = capsys.readouterr().out.splitlines()
    assert "Mend it." in lines[1] and lines[-1] == "1 passed, 5 failed, 2 skipped"
    assert "more lines" in Path(lines[1].rpartition("Log: ")[2]).read_text()
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_file_that_cannot_be_written_is_refused_before_any_check(tmp_path, capsys):
    assert main(["doctor", "--json", str(tmp_path / "missing" / "found.json")]) == 2
    output = capsys.readouterr()
    assert "Cannot write" in output.err and not output.out


def test_a_version_outside_the_declared_range_fails(monkeypatch, tmp_path):
    assert "torch 2." in versions.check(tmp_path)
    real, old = metadata.distributions, [SimpleNamespace(version="4.0")]
    fake = lambda name: old if name == "transformers" else real(name=name)  # noqa: E731
    monkeypatch.setattr(metadata, "distributions", fake)
    with pytest.raises(CheckFailed, match=r"transformers is 4\.0, outside"):
        versions.check(tmp_path)


@pytest.mark.parametrize("name", ["tree attention", "bf16 update", "torch engine"])
def test_the_torch_checks_notice_a_wrong_tree(name, monkeypatch, tmp_path):
    real = PrefixTree.of

    def with_wrong_positions(sequences):
        tree = real(sequences)
        tree.positions[100:] += 5  # The probe's own tree is too short to see it.
        return tree

    monkeypatch.setattr(PrefixTree, "of", with_wrong_positions)
    with pytest.raises(CheckFailed, match="limit"):
        run_here(FUNCTIONS[name], tmp_path)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_command_passes_where_ray_gymnasium_and_vllm_are_missing(tmp_path):
    hide = "import sys; sys.modules.update(dict.fromkeys(['ray', 'gymnasium', 'vllm']))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    done = subprocess.run(
        [sys.executable, "-m", "rllib_llm", "doctor"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ray is not installed" in done.stdout and "\n4 passed, 0 failed" in done.stdout


@pytest.mark.slow
@pytest.mark.thorough
def test_the_comparison_of_learners_runs_over_gloo(tmp_path):
    command = [sys.executable, "-m", "rllib_llm.doctor.isolation", FUNCTIONS["FSDP"], tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    passed, figure = json.loads((tmp_path / "outcome.json").read_text())
    assert passed, figure
