"""`rllib-llm explain`, on the files of real runs and on files whose answer is known."""

import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rllib_llm.cli.main import main
from rllib_llm.rollout.records import file_name
from tests.algorithms.helpers import running, train
from tests.reporting.results import HOSTILE, write_lines
from tests.reporting.test_hints import FLAT, NOTHING, RISING, run_of


@pytest.fixture
def explain(capsys):
    def run(*arguments, code=0):
        assert main(["explain", *map(str, arguments)]) == code
        output = capsys.readouterr()
        return output.err if code else output.out

    return run


def write_rollouts(folder, iteration):
    """Polite replies win and cut-off ones lose. Row 7 never succeeds, and row 8 always does."""
    replies = {
        "Thank you kindly, 4": (1.0, "stop"),
        "Thank you kindly: 4": (1.0, "stop"),
        "Well let me see now, one and one and one": (0.0, "length"),
        f"Well let me see {HOSTILE}": (0.0, "length"),
    }
    rows = [
        {
            **{"group_id": row, "episode_id": f"{row}-{number}", "row_index": row},
            **{"row_location": f"line {row}", "prompt": f"question {row}", "reference": "4"},
            **{"completion": reply, "finish_reason": ending},
            "score": {7: 0.0, 8: 1.0}.get(row, score),
            "advantage": 0.0 if row in (7, 8) else 2 * score - 1,
            "reward_parts": f'{{"polite": {score}, "brief": {1 - score}, "format": 0}}',
        }
        for row in (5, 6, 7, 8)
        for number, (reply, (score, ending)) in enumerate(replies.items())
    ]
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / file_name(iteration))


def trial_with(folder, results):
    write_lines(folder / "result.json", results)
    for iteration in range(1, len(results) + 1):
        write_rollouts(folder / "rollouts", iteration)
    return folder


def test_it_says_what_was_pushed_which_way(explain, tmp_path):
    text = " ".join(explain(trial_with(tmp_path, run_of(2, **FLAT)), "--iteration", 2).split())
    for said in (
        "Iteration 2 of 2.",
        "2 of 4 groups moved the model",
        "reference 4 up +1.00 Thank you kindly",
        "polite: mean 0.500, pushed up (correlation with advantage +1.00)",
        "brief: mean 0.500, pushed down",
        "format: mean 0, no push",
        'up "Thank you kindly" in 4 replies, mean advantage +1.00',
        'down "Well let me" in 4 replies, mean advantage -1.00',
        "Shorter replies were pushed up",
        "8 of 16 replies were cut off, and that was pushed down (-1.00)",
        "1 of 4 prompts never succeed. question 7 (line 7, 2 draws)",
        "1 of 4 prompts always succeed. question 8 (line 8, 2 draws)",
    ):
        assert said in text
    assert "\x1b" not in text and "\u202e" not in text and r"\u202eend" in text


def test_replies_that_are_all_cut_off_differ_in_no_length(explain, tmp_path):
    trial = trial_with(tmp_path, run_of(1, **FLAT))
    file = trial / "rollouts" / file_name(1)
    rows = [row | {"finish_reason": "length"} for row in pq.read_table(file).to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows), file)
    text = explain(trial, "--iteration", 1)
    assert "16 of 16 replies were cut off" in text and "replies were pushed" not in text


@pytest.mark.parametrize(
    ("curves", "start"),
    [
        ({"reward": [0.3, 0.3, 0.3, 0.3, 0], "entropy": [1, 1, 1, 1, 6]}, "4 of 8. Its update did"),
        (NOTHING, "3 of 8. The first warning"),
        (RISING | {"held_out": [0.5, 0.5, 0.5, 0.2]}, "2 of 8. Its update raised"),
        ({"reward": [0.1, 0.1, 0.1, 0.2, 0.2, 0.7]}, "5 of 8. Nothing went wrong"),
    ],
)
def test_it_picks_the_iteration_where_the_run_went_wrong(explain, tmp_path, curves, start):
    trial_with(tmp_path / "trial_00000", run_of(8, **curves))
    assert explain(tmp_path).startswith(f"Iteration {start}")


def test_what_cannot_be_explained_gets_a_message(explain, tmp_path):
    trial = trial_with(tmp_path / "a", run_of(2))
    assert "no rollouts of iteration 9, but of 1 to 2" in explain(trial, "--iteration", 9, code=2)
    (trial / "rollouts" / file_name(2)).write_bytes(b"half")
    assert "cannot be read" in explain(trial, "--iteration", 2, code=2)
    assert "1 draw" in explain(trial, "--iteration", 1)
    other = trial_with(tmp_path / "b", run_of(1))
    assert str(other) in explain(tmp_path, code=2)
    shutil.rmtree(other / "rollouts")
    assert "rollout_keep_ratio" in explain(other, code=2)


def test_a_real_run_is_explained_without_torch(tiny_model, tmp_path):
    with running(tiny_model, rollout_dir=str(tmp_path), overlong_buffer_tokens=2) as algorithm:
        train(algorithm, 2)
    script = (
        "import sys; from rllib_llm.cli.main import main\n"
        "assert main(['explain', sys.argv[1]]) == 0 and 'torch' not in sys.modules"
    )
    text = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert text.startswith("Iteration 2 of 2.") and "reference  x" in text
    assert "share_of_x: mean" in text and "(length penalty): mean -" in text
