"""`rllib-llm test`: its criteria, its reports, and that it can fail."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rllib_llm.cli.main import main
from rllib_llm.errors import ConfigError
from rllib_llm.experiments.criteria import Criterion, criteria_of
from rllib_llm.experiments.files import load_experiments

LEARNS = {"pass_criteria": {"evaluation/score/mean": 0.8}, "stop": {"training_iteration": 10}}
DEAF_RUNNER = """
from rllib_llm import GRPO
from rllib_llm.algorithms.sample_request import Weights

class NeverPublishes(GRPO):
    def training_step(self):
        super().training_step()
        self.weights.current = Weights(self.counters.iterations)
"""


@pytest.mark.parametrize(
    ("history", "last", "passes"),
    [
        ([0.9, 0.1], 1, False),
        ([0.1, 0.9], 1, True),
        ([0.1, 0.2, 0.9], 2, True),
        ([0, 0.9], 2, False),
        ([0.9], 2, False),
        ([0.9, math.nan], 1, False),
        ([0.9, None], 1, False),
        ([math.inf], 1, False),
    ],
)
def test_the_last_results_count_and_never_a_peak(history, last, passes):
    criterion = Criterion("score", low=0.5, last=last)
    assert criterion.accepts(criterion.measure([{"score": value} for value in history])) == passes


@pytest.mark.parametrize(
    "criteria",
    [{}, {"a": "high"}, {"a": {"mni": 1}}, {"a": {"min": 2, "max": 1}}, {"a": {"last": 2}}],
)
def test_criteria_that_decide_nothing_are_refused(experiment, criteria):
    with pytest.raises(ConfigError):
        criteria_of(load_experiments(experiment(pass_criteria=criteria))[0])


@pytest.mark.slow
def test_a_sound_run_passes_and_each_broken_one_misses(
    experiment, ray_cluster, tmp_path, monkeypatch, capsys
):
    (tmp_path / "task" / "deaf.py").write_text(DEAF_RUNNER)
    experiment({"num_env_runners": 1}, name="a_sound", **LEARNS)
    experiment({"advantage": "task.py:backwards"}, name="b_flipped", **LEARNS)
    warned = {"pass_criteria": LEARNS["pass_criteria"] | {"hints/count": 1}}
    experiment({"lr": 0}, name="c_frozen", **LEARNS | warned)
    unguarded = {"num_env_runners": 1, "max_logprob_gap": None}  # The guard would stop it at once.
    experiment(unguarded, name="d_stale", run="deaf.py:NeverPublishes", **LEARNS)
    monkeypatch.setenv("TEST_OUTPUT_JSON", str(tmp_path / "out.json"))
    monkeypatch.setenv("AIR_VERBOSITY", "0")
    assert main(["test", str(tmp_path / "task"), "--output", str(tmp_path)]) == 1
    tests = json.loads((tmp_path / "out.json").read_text())["tests"]
    assert [test["status"] for test in tests] == ["passed", "missed", "missed", "missed"]
    assert [check["passed"] for check in tests[2]["checks"]] == [False, True]
    suite = ElementTree.parse(tmp_path / "test_results.xml").getroot()
    assert (suite.get("tests"), len(suite.findall("*/failure"))) == ("4", 3)
    assert capsys.readouterr().out.count("MISSED") == 3

    rule = {"evaluation/score/mean": {"baseline": "../out.json", "tolerance": 0.1}}
    [again] = criteria_of(load_experiments(experiment(name="a_sound", pass_criteria=rule))[0])
    earlier = tests[0]["checks"][0]["value"]
    assert (again.low, again.high) == pytest.approx((earlier - 0.1, earlier + 0.1))


def test_a_crash_has_its_own_exit_code_and_retries_are_reported(experiment, tmp_path, capsys):
    file = experiment({"dataset": "gone.jsonl"}, **LEARNS)
    assert main(["test", file, "--output", str(tmp_path), "--retries", "1"]) == 3
    output = capsys.readouterr()
    assert "CRASHED (attempt 2)" in output.out and "gone.jsonl" in output.err
    assert "gone.jsonl" in Path(tmp_path, "test_results.xml").read_text()
