"""The whole stdout and stderr of real Tune runs."""

import json
import re
from pathlib import Path

import pytest

from rllib_llm.cli.main import main
from tests.reporting.capture import Scenario, assert_within_budget, capture
from tests.reporting.scenarios import ITERATIONS

pytestmark = pytest.mark.slow
SCENARIOS = {
    "impala 0": ("impala", 0),
    "impala 1": ("impala", 1),
    "impala 2": ("impala", 2),
    "grpo 0": ("grpo", 0),
    "grpo 1": ("grpo", 1),
    "grpo 2": ("grpo", 2),
    "tuner": ("ppo_in_a_tuner", 1),
    "details": ("one_imitation", 2),
    "terminal": ("watched_imitation", 1, 80),
    "sweep": ("sweep", 1),
    "sweep on a terminal": ("sweep", 1, 80),
    "notebook": ("wrapped_as_in_a_notebook", 0),
    "failures": ("failing_sweep", 0),
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, tiny_model):
    scenarios = {
        name: Scenario(f"tests.reporting.scenarios:{function}", *settings)
        for name, (function, *settings) in SCENARIOS.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINY_MODEL", tiny_model)
        patch.delenv("HF_HUB_DISABLE_PROGRESS_BARS")  # quieting those is the product's job
        return capture(scenarios, tmp_path_factory.mktemp("console"))


def value_after(label, output):
    [line] = [line for line in output.stdout.splitlines() if line.startswith(f"{label} ")]
    return line.removeprefix(label).strip()


def without_escapes(terminal_output):
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", terminal_output)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("name", ["impala", "grpo"])
def test_a_run_keeps_the_budget(outputs, name, level):
    assert_within_budget(outputs[f"{name} {level}"], level, ITERATIONS)


@pytest.mark.parametrize("name", ["impala", "grpo"])
def test_a_lower_level_prints_less(outputs, name):
    zero, one, two = (len(outputs[f"{name} {level}"].lines) for level in range(3))
    assert zero < one < two


def test_the_line_shows_the_results_and_the_files_keep_everything(outputs, capsys):
    output = outputs["impala 1"]
    folder = Path(value_after("Results", output))
    results = [json.loads(line) for line in (folder / "result.json").read_text().splitlines()]
    rows = [line.split() for line in output.lines if line.startswith("     ")]
    rewards = [result["env_runners"]["episode_return_mean"] for result in results]
    assert [float(row[1]) for row in rows] == pytest.approx(rewards, rel=0.01)
    assert [row[-2] for row in rows] == ["33%", "67%", "100%"]
    assert "env_step_timer" in results[-1]["env_runners"]
    for path in (folder.parent, folder / "progress.csv"):
        assert main(["report", str(path)]) == 0
        reported = [line.split() for line in capsys.readouterr().out.splitlines()[2:5]]
        assert [row[:2] for row in reported] == [row[:2] for row in rows]


def test_a_tuners_metric_is_found_and_shown(outputs):
    output = outputs["tuner"]
    assert_within_budget(output, 1, ITERATIONS)
    assert value_after("Minimise", output) == "learners/default_policy/vf_loss"
    assert value_after("  iter", output).split()[:2] == ["reward", "vf_loss"]


def test_level_two_shows_a_reply_as_text_and_each_remark_once(outputs):
    output = outputs["details"]
    assert output.stdout.count(r"[bold red]x[/] \x1b[2J") == ITERATIONS
    assert "\x1b" not in output.stdout
    assert output.stdout.count("note: 3 prompts are dropped") == 1
    assert output.stdout.count("max_response_tokens (now 16)") == 1
    assert output.stderr == "error: the grader raised\nZeroDivisionError\n"
    assert value_after("Setup", output).startswith("135M parameters")
    assert value_after("Last", output) == "reward 0.300 (from 0.100), eval 0.500 (from 0.125)"
    assert Path(value_after("Model", output)).is_dir()


def test_a_terminal_shows_progress_within_an_iteration_and_gets_its_cursor_back(outputs):
    raw = outputs["terminal"].stdout
    lines = without_escapes(raw).splitlines()
    assert any(re.fullmatch(r"iteration 3 .* generate ━+─+ 3/8  reward ▁█", x) for x in lines)
    assert all(len(line) <= 80 for line in lines if "/" not in line)  # paths are never cut
    assert raw.rindex("\x1b[?25h") > raw.rindex("\x1b[?25l")
    assert "chatter" not in raw


def test_a_misspelt_stop_key_gets_a_hint(outputs):
    text = " ".join(without_escapes(outputs["terminal"].stdout).split())
    assert "Did you mean 'num_tokens_lifetime'?" in text


def test_a_piped_sweep_names_each_trials_settings_and_the_best(outputs):
    output = outputs["sweep"]
    assert value_after("Trial 0", output).startswith("lr=3e-5")
    assert value_after("Best", output) == "trial 1: lr=1e-5"
    assert "_00001_" in value_after("Model", output)
    assert sum(bool(re.match(r" +[01] +[123] ", line)) for line in output.lines) == 2 * ITERATIONS
    assert output.stdout.count("hint:") == 1
    assert re.search(r"hint: Trial \d \(lr=\de-5\): 95%", output.stdout)
    assert value_after("Hints", output) == "replies cut off: trials 0 and 1"


def test_tunes_mode_reaches_a_wrapped_reporter_under_the_older_output(outputs):
    assert value_after("Best", outputs["notebook"]) == "trial 1: lr=1e-5"


def test_a_sweep_on_a_terminal_is_one_table_of_what_varies(outputs):
    lines = without_escapes(outputs["sweep on a terminal"].stdout).splitlines()
    *live, final = [line for line in lines if line.startswith("trial ")]
    assert live
    assert final.split()[:6] == ["trial", "status", "lr", "iter", "reward", "actor/grad_norm"]
    assert all("status" in heading and len(heading) <= 80 for heading in live)


def test_level_zero_shows_every_error_and_a_traceback_only_for_bugs(outputs):
    errors = dict(
        re.findall(
            r"^error: Trial (\d)(.*?)\n(?=error|\d|\Z)", outputs["failures"].stderr, re.M | re.S
        )
    )
    assert errors["0"] == " failed: There is no model [bold]x. Check model_id."
    assert errors["1"] == " failed: The reward returned text.\nReturn numbers."
    assert 'scenarios.py", line' in errors["2"] and errors["2"].endswith("KeyError: 'a bug'")
    assert "Trial 2: the grader raised\nZeroDivisionError" in outputs["failures"].stderr
    assert outputs["failures"].stderr.count("KeyError: 'a bug'") == 1
    assert outputs["failures"].stdout.startswith("3 trials: 3 failed\nResults  ")
