import json

import pytest

from rllib_llm.reporting import LANGUAGE_MODEL
from rllib_llm.reporting.curation import select_details, select_line
from rllib_llm.reporting.details import group_lines, sample_lines
from rllib_llm.reporting.line_table import LineTable
from rllib_llm.reporting.stopping import progress_towards
from rllib_llm.reporting.values import values_of
from tests.reporting.results import language_model_result


def row_of(iteration, **changes):
    values = values_of(language_model_result(iteration, **changes))
    return values | progress_towards({"training_iteration": 100_000}, values)


def table_at(width, always=()):
    return LineTable(select_line(row_of(1), LANGUAGE_MODEL, always), row_of(1), width)


def test_a_hundred_columns_hold_the_whole_line():
    assert table_at(100).heading().plain.split() == [
        *("iter", "reward", "eval", "length", "tied", "entropy"),
        *("prompts", "episodes", "tokens", "time", "done", "left"),
    ]


@pytest.mark.parametrize("width", [40, 80, 100])
def test_lines_fit_and_align_whatever_the_values(width):
    table = table_at(width, always=["actor/grad_norm", "num_tokens_lifetime"])
    rows = [row_of(1), row_of(99_999, actor__grad_norm=-1.23e-5, actor__entropy=float("nan"))]
    [length] = {line.cell_len for line in (table.heading(), *map(table.row, rows))}
    assert length <= width
    assert {"reward", "actor/grad_norm", "tokens"} <= set(table.heading().plain.split())


def test_progress_follows_the_nearest_running_total_and_never_a_reward():
    values = {"training_iteration": 2, "epochs": 0.5, "time_total_s": 30, "score": 0.79}
    stop = {"training_iteration": 20, "epochs": 2, "score": 0.8}
    assert list(progress_towards(stop, values).values()) == [0.25, 90]
    assert progress_towards({"score": 0.8}, values) == {}


def test_a_huge_group_is_cut_before_the_others():
    values = row_of(1, **{f"reward__part_{n}__mean": 0.5 for n in range(300)})
    groups = select_details(values, LANGUAGE_MODEL, select_line(values, LANGUAGE_MODEL))
    lines = [line.plain for line in group_lines(groups, values, 80, max_lines=15)]
    assert len(lines) == 15
    assert max(map(len, lines)) <= 80
    assert any("grad norm 1.50" in line for line in lines)
    assert "the rest is in result.json" in lines[-1]


def test_a_long_sample_keeps_the_question_and_the_start_of_the_reply():
    sample = {"prompt": "Rules. " * 999 + "Who?", "completion": "Ada" + "語\n" * 999, "score": 1}
    lines = sample_lines({"sample": json.dumps(sample)}, 80)
    assert len(lines) == 5
    assert max(line.cell_len for line in lines) <= 80
    assert lines[0].plain.endswith("Who?")
    assert lines[1].plain.split()[1].startswith(r"Ada語\n")
