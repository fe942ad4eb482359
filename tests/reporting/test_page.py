"""The data in the HTML report. test_browser.py shows what becomes of it."""

import math
from html.parser import HTMLParser

import pytest

from rllib_llm.cli.main import main
from rllib_llm.reporting.page import document
from tests.reporting.pages import BREAKOUT, data_in, episode, groups_in, write_seeds, write_trial
from tests.reporting.results import language_model_result


@pytest.fixture
def page_of(tmp_path):
    def build(*paths):
        assert main(["report", *map(str, paths), "--html", str(tmp_path / "out" / "a.html")]) == 0
        return tmp_path / "out" / "a.html"

    return build


def elements_of(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda *element: found.append(element)
    parser.feed(page.read_text())
    return found


def lines_of(page, label):
    [comparison] = data_in(page, "report")["comparisons"]
    return next(chart["lines"] for chart in comparison["charts"] if chart["label"] == label)


def test_no_text_changes_the_markup(page_of, tmp_path):
    harmless = elements_of(page_of(write_trial(tmp_path / "plain", {})))
    results = [language_model_result(n, **{f"reward/{BREAKOUT}/mean": n}) for n in (1, 2)]
    rows = [episode(0, 0, later=[("tool", BREAKOUT + "\ud800")], reference=BREAKOUT)]
    page = page_of(write_trial(tmp_path / "<!--<script>", {"iteration_000001": rows}, results))
    assert elements_of(page) == harmless
    [group] = groups_in(page)
    assert group["reference"] == BREAKOUT.replace("\u202e", r"\u202e")
    assert group["episodes"][0]["turns"][1]["text"] == group["reference"] + r"\ud800"
    assert str(tmp_path) not in page.read_text()


def test_seeds_are_one_line_with_a_band_that_ends_with_the_shortest(page_of, tmp_path):
    rewards = {(0.1, 1): [0, 0.25, 0.5], (0.1, 2): [0.5, 0.75, 1, 0.9], (0.2, 1): [0, 0.1, 0.2]}
    page = page_of(write_seeds(tmp_path / "sweep", rewards))
    [comparison] = data_in(page, "report")["comparisons"]
    assert [setting["name"] for setting in comparison["settings"]] == ["lr=0.1", "lr=0.2"]
    mean, tail, other = lines_of(page, "reward")
    assert (mean["x"], mean["y"]) == ([1, 2, 3], [0.25, 0.5, 0.75])
    assert (mean["low"], mean["high"]) == ([0, 0.25, 0.5], [0.5, 0.75, 1])
    assert tail == {"setting": 0, "x": [3, 4], "y": [1, 0.9], "is_alone": True}
    assert other == {"setting": 1, "x": [1, 2, 3], "y": [0, 0.1, 0.2]}


def test_a_long_curve_keeps_its_spike_and_an_evaluation_is_drawn_once(page_of, tmp_path):
    results = [
        {"training_iteration": n, "critic/score/mean": {700: 9.0, 5: math.inf}.get(n, 0.5)}
        | {"evaluation/iteration": n // 500 * 500, "evaluation/score/mean": n // 500 / 4}
        for n in range(1, 1001)
    ]
    page = page_of(write_trial(tmp_path / "run", {}, results))
    [reward], [held_out] = lines_of(page, "reward"), lines_of(page, "eval")
    assert len(reward["x"]) == 400 and max(reward["y"]) < max(reward["high"]) == 9
    assert (held_out["x"], held_out["y"]) == ([0, 500, 1000], [0, 0.25, 0.5])


def test_the_held_out_loss_of_sft_starts_before_training(page_of, tmp_path):
    results = [
        {"training_iteration": n, "actor/loss": 1.0, "num_prompts_lifetime": n}
        | {"evaluation/iteration": n, "evaluation/loss": 2 / n, "evaluation/initial_loss": 3.0}
        for n in (1, 2)
    ]
    [line] = lines_of(page_of(write_trial(tmp_path / "run", {}, results)), "eval loss")
    assert (line["x"], line["y"]) == ([0, 1, 2], [3, 2, 1])


def test_a_small_run_is_held_whole_also_without_references(page_of, tmp_path):
    tool_use = episode(1, 0, "Let me look.", later=[("tool", "order 417"), ("assistant", "Bo")])
    released = [episode(0, 0, "wrong", 0.0), episode(0, 1), tool_use, dict(tool_use)]
    for row in released:
        del row["reference"], row["thumbnails"]
    files = {f"iteration_{n:06d}": released for n in range(1, 46)}
    page = page_of(write_trial(tmp_path / "run", files))
    assert data_in(page, "rollout")["coverage"].endswith("all that was recorded: 135 episodes.")
    first, second, *_ = groups_in(page)
    assert [each["turns"] for each in first["episodes"]] == [[{"text": "Ada"}], [{"text": "wrong"}]]
    assert [turn["text"] for turn in second["episodes"][0]["turns"]] == [
        *("Let me look.", "order 417", "Bo")
    ]


def test_a_file_beyond_its_share_gets_the_room_that_others_leave(page_of, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "ROLLOUT_BYTES", 20_000)
    large = [episode(group, 0, "x" * 1000) for group in range(12)]
    files = {"iteration_000001": [episode(0, 0)], "iteration_000002": large}
    assert len(groups_in(page_of(write_trial(tmp_path / "run", files)))) == 13


def test_a_large_run_is_sampled_within_the_budget_and_says_so(page_of, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "ROLLOUT_BYTES", 50_000)
    rows = [episode(group, 0, "é<" * 15_000) for group in range(3)]
    files = {f"iteration_{n:06d}": rows for n in range(1, 61)}
    files |= {"evaluation/iteration_000000": rows, "evaluation/iteration_000060": None}
    empty = page_of(write_trial(tmp_path / "empty", {})).stat().st_size
    page = page_of(write_trial(tmp_path / "run", files))
    assert 45_000 < page.stat().st_size - empty < 50_500
    data, groups = data_in(page, "rollout"), groups_in(page)
    held = {file["iteration"] for file in data["files"] if file["split"] == "training"}
    assert {1, 15, 30, 45, 60} <= held
    assert f"from {len(held)} of 60 training iterations and 1 of 2 evaluations" in data["coverage"]
    assert f"{len(groups)} of their {3 * len(data['files'])} groups" in data["coverage"]
    assert "29,200 characters left out" in groups[0]["episodes"][0]["turns"][0]["text"]
    assert data["problems"] == ["The file of run, evaluation iteration 60 cannot be read."]


def test_a_large_sweep_keeps_its_best_within_the_budget_and_says_so(page_of, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "OVERVIEW_BYTES", 5000)
    rewards = {(n / 1000, 1): [0, n / 100] for n in range(1, 41)}
    page = page_of(write_seeds(tmp_path / "sweep", rewards))
    data = data_in(page, "report")
    assert len(document.embedded(data)) < 5000 and "stop after 15 runs" in data["omitted"]
    [comparison] = data["comparisons"]
    assert comparison["settings"][-1]["name"] == "lr=0.04" and "lr=0.04" in comparison["headline"]
