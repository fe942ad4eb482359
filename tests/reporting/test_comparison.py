"""What `rllib-llm report` concludes from the folders of several runs."""

import json
import math
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rllib_llm.cli.main import main
from rllib_llm.reporting.comparison import compare, rank_by
from rllib_llm.reporting.logs.discovery import read_runs
from tests.reporting.results import HOSTILE, language_model_result, write_lines

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "experiments"
QUESTIONS = [f"Question {number}?" for number in range(40)]


class Experiment:
    """Writes a folder as `rllib-llm train` left it before the reporter kept a record."""

    def __init__(self, folder, scheduler=None, stop=None):
        self.folder, self.count = folder, 0
        spec = {"stop": stop or {"training_iteration": 4}, "metric": None, "time_budget_s": None}
        write_lines(folder / "experiment.json", [spec | {"scheduler": scheduler}])

    def add(self, score, iterations=4, *, end="done", metrics=None, **config):
        """The held-out score rises evenly, to `score` at iteration 4."""
        trial = self.folder / f"trial_{self.count:05d}"
        self.count += 1
        results = [
            language_model_result(n, config=config, done=n == iterations and end == "done")
            | {"evaluation/score/mean": score * n / 4, "evaluation/iteration": n, **(metrics or {})}
            for n in range(1, iterations + 1)
        ]
        write_lines(trial / "result.json", results)
        if end == "error":
            (trial / "error.txt").touch()
        return trial

    def add_graded(self, right, questions=QUESTIONS, **config):
        trial = self.add(sum(q in right for q in questions) / len(questions), **config)
        system = config.get("system_prompt", "")
        rows = [
            {
                "group_id": number,
                "prompt": f"{system} {question}",
                "messages": json.dumps(
                    [{"role": "system", "content": system}, {"role": "user", "content": question}]
                ),
                "score": float(question in right),
            }
            for number, question in enumerate(questions)
        ]
        file = trial / "rollouts" / "evaluation" / "iteration_000004.parquet"
        file.parent.mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows), file)
        return file

    def compare(self):
        [comparison] = compare(read_runs([str(self.folder)]))
        return comparison


@pytest.fixture
def sweep(tmp_path):
    return Experiment(tmp_path / "sweep")


def said(comparison):
    return " ".join(comparison.verdicts)


def table(comparison):
    return [list(row) for row in zip(*comparison.row_table()[:4], strict=True)][1:]


def test_the_best_is_a_setting_over_paired_seeds_and_not_the_luckiest_trial(sweep):
    scores = {1e-5: (0.5, 0.7, 0.9), 2e-5: (0.41, 0.6, 0.79), 3e-5: (0.2, 0.3, 1.0)}
    for lr, by_seed in scores.items():
        for seed, score in enumerate(by_seed):
            sweep.add(score, lr=lr, seed=seed)
    comparison = sweep.compare()
    assert comparison.headline == "Best: lr=1e-5, with eval 0.700 ±0.497 over 3 seeds."
    assert (
        comparison.names[comparison.runs.index(comparison.top_run)] == "trial 2 (lr=1e-5, seed=2)"
    )
    close, lucky, widened = comparison.verdicts
    # The two intervals overlap almost wholly, yet each seed is behind by about the same.
    assert close == "lr=2e-5 is behind by 0.100 ±0.044 on 3 paired seeds: more than the noise."
    assert lucky.startswith("lr=3e-5 is behind by 0.200") and lucky.endswith("within the noise.")
    assert "best of 3" in widened


def test_other_seeds_or_none_are_not_paired(sweep):
    for score, seed in ((0.5, 0), (0.7, 1), (0.9, 2)):
        sweep.add(score, lr=1, seed=seed)
        sweep.add(score - 0.1, lr=2, seed=None)
    assert "on 3 and 3 unpaired seeds: within the noise" in said(sweep.compare())


def test_repeats_of_a_seed_are_one_piece_of_evidence(sweep):
    for score in (0.8, 0.801, 0.802):
        sweep.add(score, lr=1, seed=0)
        sweep.add(score / 2, lr=2, seed=0)
    comparison = sweep.compare()
    assert table(comparison)[0] == ["lr=1", "1", "4", "0.801"]
    assert "count as one" in said(comparison) and "One seed can show" in said(comparison)
    assert "more than the noise" not in said(comparison)


def test_equal_seeds_get_no_interval(sweep):
    for seed in range(3):
        sweep.add(1.0, lr=1, seed=seed)
        sweep.add(0.5, lr=2, seed=seed)
    comparison = sweep.compare()
    assert table(comparison)[0][3] == "1.00 ±?"
    assert "no spread to measure the noise by" in said(comparison)


def test_failed_and_unfinished_seeds_are_left_out_and_named(sweep):
    for seed, end in enumerate(("done", "done", "error", None)):
        sweep.add(0.8 + seed / 50, 4 if end == "done" else 1, end=end, lr=1, seed=seed)
    sweep.add(9.0, 3, end="error", lr=2, seed=0)
    comparison = sweep.compare()
    assert table(comparison) == [["lr=1", "2", "4", "0.810 ±0.127"], ["lr=2", "0", "-", "-"]]
    assert "Left out of the mean: 1 failed, 1 unfinished of lr=1." in said(comparison)
    assert "too good" in said(comparison) and "Not ranked: lr=2 (1 failed)" in said(comparison)


def test_a_setting_is_not_judged_by_the_seeds_that_asha_spared(tmp_path):
    sweep = Experiment(tmp_path, scheduler={"type": "asha"})
    for lr, seed, score, iterations in (
        (1, 0, 1.0, 4),
        (1, 1, 0.2, 2),
        (2, 0, 0.6, 4),
        (2, 1, 0.7, 4),
    ):
        sweep.add(score, iterations, lr=lr, seed=seed)
    comparison = sweep.compare()
    assert table(comparison)[0] == ["lr=1", "2", "2", "0.300 ±2.54"]
    assert comparison.best.label == "lr=2" and "1 setting stopped early" in said(comparison)
    assert comparison.statuses[:2] == ["finished", "stopped by ASHA at iteration 2"]
    assert comparison.events == ["Stopped by ASHA at iteration 2: trial 1 (lr=1, seed=1)."]


def test_runs_of_different_lengths_are_read_at_one_iteration_unless_a_budget_ended_them(tmp_path):
    Experiment(tmp_path / "a" / "short").add(0.8, lr=1)
    long = Experiment(tmp_path / "a" / "long", stop={"training_iteration": 8})
    long.add(0.6, 8, lr=2)
    [comparison] = compare(read_runs([str(tmp_path / "a")]))
    assert comparison.names == ["long (lr=2)", "short (lr=1)"]
    assert comparison.headline == "Best: lr=1, with eval 0.800 at iteration 4."

    budget = Experiment(tmp_path / "b", stop={"num_tokens_lifetime": 1})
    budget.add(0.8, lr=1)
    budget.add(0.6, 8, lr=2)
    assert budget.compare().best.label == "lr=2"
    assert "between iterations 4 and 8" in said(budget.compare())


def test_a_short_trial_run_does_not_drag_the_others_back_to_its_end(tmp_path):
    Experiment(tmp_path / "smoke", stop={"training_iteration": 1}).add(3.0, 1, lr=1, seed=0)
    full = Experiment(tmp_path / "full")
    full.add(0.8, lr=2, seed=0)
    full.add(0.8, 2, end=None, lr=2, seed=1)
    [comparison] = compare(read_runs([str(tmp_path)]))
    assert comparison.headline == "Best: lr=2, with eval 0.800."
    assert "between iterations 1 and 4" in said(comparison)
    assert "Left out of the mean: 1 unfinished of lr=2." in said(comparison)


def test_runs_that_end_together_but_were_scored_apart_get_a_warning(sweep):
    sweep.add(0.8, lr=1, metrics={"evaluation/iteration": 4})
    sweep.add(0.6, lr=2, metrics={"evaluation/iteration": 3})
    assert "its last score, between iterations 3 and 4" in said(sweep.compare())


@pytest.mark.parametrize("metric", ["evaluation/score/mean", "critic/score/mean"])
def test_a_run_that_diverged_does_not_win_with_its_last_finite_score(sweep, metric):
    sweep.add(0.5, lr=1, metrics={metric: 0.5})
    file = sweep.add(0.9, lr=2, metrics={metric: 0.9}) / "result.json"
    *earlier, last = map(json.loads, file.read_text().splitlines())
    write_lines(file, [*earlier, last | {metric: math.nan}])
    rank_by(runs := read_runs([str(sweep.folder)]), metric, "max")
    [comparison] = compare(runs)
    assert comparison.best.label == "lr=1" and comparison.best_score.endswith(" 0.500")
    assert comparison.verdicts == ["Not ranked: lr=2 (1 without a score)."]


def test_nan_between_measurements_is_no_divergence(tmp_path):
    for name, loss in (("a", 0.2), ("b", 0.1)):
        points = [{"loss": x, "config": {"optimizer": name}} for x in (math.nan, loss, math.nan)]
        write_lines(tmp_path / name / "result.json", points)
    assert compare(read_runs([str(tmp_path)]))[0].headline == "Best: optimizer=b, with loss 0.100."


def test_the_held_out_score_ranks_once_any_trained_model_has_one(sweep):
    untrained = {"evaluation/iteration": 0, "evaluation/score/mean": 0.9}
    sweep.add(0, lr=1, metrics=untrained)
    sweep.add(0, lr=2, metrics={"evaluation/score/mean": math.nan})
    assert sweep.compare().headline == "Best: lr=1, with reward 0.400."
    sweep.add(0.5, lr=3)
    assert sweep.compare().headline == "Best: lr=3, with eval 0.500."
    assert "Not ranked: lr=1 (1 without a score) and lr=2" in said(sweep.compare())


def test_winning_every_prompt_is_more_than_luck_and_ties_are_not_behind(sweep):
    sweep.add_graded(QUESTIONS, lr=0)
    sweep.add_graded([], lr=1)
    assert "by 1.00 ±0.176 on 40 paired prompts: more than the luck" in said(sweep.compare())
    for lr in range(2, 7):
        sweep.add_graded(QUESTIONS, lr=lr)
    assert "behind" not in said(sweep.compare())
    assert "The table has 2 more settings." in said(sweep.compare())


@pytest.mark.parametrize("key", ["env", "dataset", "overlong_buffer_tokens"])
def test_another_task_gets_a_warning_whatever_the_metric(sweep, key):
    sweep.add(0.5, **{key: 1})
    sweep.add(0.7, **{key: 2})
    sweep.add(0.7, 1, end="error", reward="of a run that does not count")
    rank_by(runs := read_runs([str(sweep.folder)]), "critic/score/mean", None)
    assert f"The runs differ in {key}, so" in said(*compare(runs))


def test_experiments_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for folder, value, rates in (("monday", 1, [1]), ("tuesday", 2, [1, 2])):
        sweep = Experiment(tmp_path / folder / "grpo")
        for lr, seed in ((lr, seed) for lr in rates for seed in (0, 1)):
            sweep.add(0.5, a=value, b=value, c=value, lr=lr, seed=seed)
    [comparison] = compare(read_runs([str(tmp_path)]))
    assert comparison.ids[:3] == ["monday/grpo/0", "monday/grpo/1", "tuesday/grpo/0"]
    labels = [row.label for row in comparison.rows]
    assert labels == ["monday/grpo", "tuesday/grpo, lr=1", "tuesday/grpo, lr=2"]


def test_a_single_run_is_named_after_its_experiment(sweep, capsys):
    sweep.add(0.5)
    assert main(["report", str(sweep.folder)]) == 0
    assert capsys.readouterr().out.startswith("sweep: 4 points")


def test_prompts_are_paired_by_their_question_whatever_the_order_and_system_prompt(sweep):
    sweep.add_graded(QUESTIONS[:26], system_prompt="Be brief.")
    sweep.add_graded(QUESTIONS[:20], QUESTIONS[::-1], system_prompt="Think.")
    comparison = sweep.compare()
    assert "by 0.150 ±0.116 on 40 paired prompts: more than the luck of the" in said(comparison)
    assert "not which setting is better" in said(comparison)


def test_the_same_lead_on_other_prompts_is_within_the_noise(sweep):
    sweep.add_graded(QUESTIONS[:26], lr=1)
    sweep.add_graded(QUESTIONS[20:], lr=2)
    assert "by 0.150 ±0.295 on 40 paired prompts: within the noise" in said(sweep.compare())


def test_only_the_same_prompts_are_paired(sweep):
    others = [f"Another {question}" for question in QUESTIONS]
    sweep.add_graded(QUESTIONS[:30], eval_dataset="/data/a.jsonl")
    sweep.add_graded(others[:4], others, eval_dataset="/data/b.jsonl")
    sweep.add_graded(QUESTIONS[:5], QUESTIONS[:10], eval_dataset="/data/c.jsonl")
    text = said(sweep.compare())
    assert "eval_dataset=b.jsonl was scored on other prompts" in text
    assert "eval_dataset=c.jsonl is behind by 0.500" in text and "10 prompts in common" in text
    assert "differ in eval_dataset" in text


@pytest.mark.parametrize("damage", ["stale", "truncated"])
def test_a_file_that_is_not_the_reported_evaluation_is_not_used(sweep, damage):
    first, second = sweep.add_graded(QUESTIONS[:30], lr=1), sweep.add_graded(QUESTIONS[:9], lr=2)
    second.write_bytes(first.read_bytes() if damage == "stale" else b"PAR1")
    assert "prompts" not in said(sweep.compare())


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (["/a/long/way/x/model", "/a/long/way/y/model"], ["x/model", "y/model"]),
        (["/r/sft/trial_00000/model", "/r/rl/trial_00000/model"], ["sft/…/model", "rl/…/model"]),
        (["Qwen/Qwen2.5-0.5B", "/code/../code/task.py:score"], ["Qwen2.5-0.5B", "task.py:score"]),
        ([1.0001e-5, 1.0002e-5], ["1.0001e-05", "1.0002e-05"]),
        (["You are a helpful assistant. Be brief.", "You are a helpful assistant. Be bold."],
         ["…brief.", "…bold."]),
        (["<function a.<locals>.f at 0x1>", "<m.Judge object at 0x2>"], ["f", "Judge"]),
        (["<m.Judge object>", "<n.Judge object>", None], ["Judge#1", "Judge#2", "None"]),
    ],
)  # fmt: skip
def test_a_name_is_short_and_holds_only_what_differs(sweep, values, texts):
    for number, value in enumerate(values):
        noise = {"rollout_dir": f"/tmp/{number}", "user_code": {"a.py": number}}
        sweep.add(
            0.5, key=value, hook=f"<function f at 0x{number}>", flag=(0, False)[number % 2], **noise
        )
    assert [row.label for row in sweep.compare().rows] == [f"key={text}" for text in texts]


def test_a_hint_is_said_once_under_its_own_tag(sweep, capsys):
    for lr in (HOSTILE, "b"):
        for seed in range(4):
            metrics = {"actor/pg_loss": 1e-4, "actor/loss": 1e-4}
            metrics |= {"rollout/reward_failure_ratio": 0.3} if lr == "b" else {}
            sweep.add(0.5, 9, metrics=metrics, lr=lr, seed=seed)
    assert main(["report", str(sweep.folder)]) == 0
    lines = capsys.readouterr().out.split("\n")
    hint, note = (line for line in lines if line.startswith(("hint:", "note:")))
    assert hint.startswith("hint: lr=b: At iteration 1 of trial 4:")
    assert note.startswith("note: all 8 runs:")
    assert all(line.isprintable() for line in lines)


def test_the_direction_comes_from_the_metric_or_from_the_user(tmp_path, capsys):
    for name, loss in (("a", 0.2), ("b", 0.1)):
        point = {"step": 1, "loss": loss, "speed": loss, "config": {"optimizer": name}}
        write_lines(tmp_path / name / "result.json", [point])

    def report(*options, code=0):
        assert main(["report", str(tmp_path), *options]) == code
        return "".join(capsys.readouterr())

    assert "Best: optimizer=b, with loss 0.100." in report()
    assert "Best: optimizer=a, with speed 0.200." in report("--metric", "speed", "--mode", "max")
    assert "Add --mode" in report("--metric", "speed", code=2)
    assert "Did you mean 'speed'?" in report("--metric", "sped", code=2)


@pytest.mark.parametrize("metric", ["reward/error_free/mean", "rollout/reward_failure_ratio"])
def test_a_name_that_points_both_ways_needs_a_mode(sweep, metric, capsys):
    sweep.add(0.5, metrics={metric: 0.1})
    assert main(["report", str(sweep.folder), "--metric", metric]) == 2
    assert "Add --mode" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", "[]", '{"trial_data": 3, "copies": [1], "stop": 2}'])
def test_damaged_side_files_cost_no_results(sweep, content):
    sweep.add(0.5, lr=1)
    sweep.add(0.7, lr=2)
    for name in ("experiment.json", "sweep.json", "experiment_state-1.json", "pbt_global.txt"):
        (sweep.folder / name).write_text(content)
    assert sweep.compare().top_run.config == {"lr": 2}


def test_released_folders_of_one_setting_and_seed_are_repeats(tmp_path):
    shutil.copytree(RELEASED, tmp_path / "runs", ignore=shutil.ignore_patterns("*.safetensors"))
    [comparison] = compare(read_runs([str(tmp_path / "runs")]))
    assert comparison.ids == ["run", "sweep", "tuner"]
    assert comparison.statuses == ["finished", "unfinished", "unfinished"]
    assert [(row.num_seeds, row.remark) for row in comparison.rows] == [(1, "2 repeats")]
