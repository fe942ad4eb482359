import gzip
import json

import pytest

from rllib_llm.cli.main import main
from rllib_llm.reporting.logs.discovery import read_runs
from tests.reporting.results import HOSTILE, language_model_result, old_stack_result, write_lines

RUNS_TABLE = """\
Name,critic/score/mean,actor/entropy,actor/ppo_kl,actor/pg_clipfrac,response_length/mean
calm,0.48787,0.79301,0.00024,0.0002,3540.125
wild,0.48047,-,1.96133,0.24399,918.6
"""


@pytest.fixture
def report(capsys):
    def run(*arguments, exit_code=0):
        assert main(["report", *map(str, arguments)]) == exit_code
        return capsys.readouterr()

    return run


def read(file, content, encoding="utf-8"):
    file.write_bytes(content.encode(encoding))
    return read_runs([str(file)])


def test_an_old_stack_result_is_one_line(report, tmp_path):
    _, heading, line = report(
        write_lines(tmp_path / "a.jsonl", [old_stack_result()])
    ).out.splitlines()
    assert heading.split()[:2] == ["iter", "reward"]
    assert line.split() == ["1", "1.21", "717", "25.2k"]


def test_a_pasted_log_gives_every_point_and_shows_the_first_and_last(report, tmp_path):
    points = ({"step": 100 * n, "loss": 1 / n} for n in range(1, 307))
    file = tmp_path / "log.txt"
    file.write_text("".join(f"| {json.dumps(point)} |\n" for point in points) + "|\n|\n")
    output = report(file)
    title, _, first, *_, last, _ = output.out.splitlines()
    assert "306 points" in title
    assert (first.split(), last.split()) == (["100", "1.00"], ["30600", "0.003"])
    assert output.err == ""


def test_a_half_written_last_line_is_tolerated_but_an_earlier_one_is_reported(report, tmp_path):
    file = tmp_path / "log.jsonl"
    file.write_text('{"loss": 1}\n{"loss": 2}\n{"loss": 3, "a": {"b": 1}, "c')
    output = report(file)
    assert "2 points" in output.out and output.err == ""
    file.write_text('{"loss": 1}\n{"loss": 2\n{"loss": 3}\n')
    output = report(file)
    assert "2 points" in output.out and "line 2" in output.err


@pytest.mark.parametrize(
    "content",
    [
        '{"step": 1, "loss": 0.5}\r\n{"step": 2, "loss": 0.25}\r\n',
        '\ufeff{"step": 1, "data": {"loss": 0.5}}\n{"step": 2, "data": {"loss": 0.25}}',
        "INFO {'step': 1, 'loss': '0.5', 'kl': nan}\nsaving\nINFO {'step': 2, 'loss': 0.25}\n",
        '\x1b[1m{"step": 1, "loss": 0.5}\x1b[0m\n\x1b[1m{"step": 2, "loss": 0.25}\x1b[0m\n',
        '[{"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.25}]',
        json.dumps(
            {"log_history": [{"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.25}]}, indent=1
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_logs_as_other_programs_write_them(tmp_path, content, encoding):
    [run] = read(tmp_path / "log.txt", content, encoding)
    assert {key: list(s) for key, s in run.series.items()} == {"step": [1, 2], "loss": [0.5, 0.25]}
    assert run.warnings == []


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "step,durée\n1,2\n"), ("a.log", '{"step": 1, "durée": 2}')]
)
def test_a_log_that_is_not_unicode_gets_a_warning(tmp_path, name, content):
    [run] = read(tmp_path / name, content, "cp1252")
    assert run.latest["durée"] == 2
    assert ["Windows-1252" in warning for warning in run.warnings] == [True]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("step,time\n1,2.5 s\n2,3 s\n", "line 2: '2.5 s' under 'time'"),
        ("Title\nstep,day,loss\n1,Mon,#DIV/0!\n2,Tue,3\n", "line 3: '#DIV/0!' under 'loss'"),
        ("step,loss,kl\n1,2,3\n2,3\n", "line 3 lacks cells"),
    ],
)
def test_no_number_in_a_table_is_dropped_in_silence(tmp_path, content, note):
    [run] = read(tmp_path / "a.csv", content)
    assert [note in warning for warning in run.warnings] == [True]


def test_a_long_compressed_log_keeps_a_late_metric_in_its_place(tmp_path):
    points = [{"step": n} | ({"late": 7} if n == 4500 else {}) for n in range(5000)]
    file = tmp_path / "log.jsonl.gz"
    file.write_bytes(gzip.compress("\n".join(map(json.dumps, points)).encode()))
    [run] = read_runs([str(file)])
    assert run.point(4500) == {"step": 4500, "late": 7}
    assert run.point(4499) == {"step": 4499}
    assert run.latest == {"step": 4999, "late": 7}


def test_a_runs_table_is_compared_and_only_the_wild_run_gets_a_hint(report, tmp_path):
    (tmp_path / "runs.csv").write_text(RUNS_TABLE)
    lines = report(tmp_path / "runs.csv").out.splitlines()
    assert lines[2].split() == ["calm", "0.488", "3540", "0.793"]
    assert lines[3].split() == ["wild", "0.480", "919", "-"]
    [hint] = [line for line in lines if line.startswith("hint:")]
    assert "wild" in hint and "1.96" in hint and "24%" in hint


@pytest.mark.parametrize(
    "content",
    [
        RUNS_TABLE.replace(",", ";").replace(".", ",").replace("3540", "3.540"),
        RUNS_TABLE.replace(",", "\t"),
        RUNS_TABLE.replace(",", ";").replace("0.48", "0,48"),
        RUNS_TABLE.replace("Name", "NAME").replace("0.48", "\uff10\uff0e48"),
        RUNS_TABLE.replace("3540.125", '"3,540.125"').replace("0.24399", "24.399%"),
        f"Exported runs,,,,,\n\n{RUNS_TABLE}\n,,,,,\n",
        RUNS_TABLE + "half,0.1",
    ],
)
def test_a_table_reads_the_same_after_a_spreadsheet(tmp_path, content):
    expected = [pytest.approx(run.latest) for run in read(tmp_path / "a.csv", RUNS_TABLE)]
    assert [run.latest for run in read(tmp_path / "b.csv", content)] == expected


def test_a_chart_export_has_a_run_per_column(tmp_path):
    content = (
        '"Step","a - loss","a - loss__MIN","b - 2 - loss"\n"1","0.5","0.1",""\n"2","0.4","0","3"\n'
    )
    a, b = read(tmp_path / "chart.csv", content)
    assert (a.name, list(a.series["loss"])) == ("a", [0.5, 0.4])
    assert (b.name, b.latest) == ("b - 2", {"Step": 2, "loss": 3})


def test_an_experiment_shows_each_trial_once_with_the_settings_that_vary(report, tmp_path):
    for number, lr in enumerate((1e-5, 3e-5)):
        config = {"lr": lr, "seed": 7, "reward": f"<function f at 0x{number}>"}
        trial = tmp_path / f"GRPO_ab12c_0000{number}_{number}_lr=0.0000_2026-01-01_00-00-00"
        results = [language_model_result(n, config=config) for n in range(1, 3 + number)]
        write_lines(trial / "result.json", results)
        write_lines(trial / "metrics.jsonl", [{"step": 1, "loss": 0.1}])
    _, heading, *rows = report(tmp_path, trial).out.partition("\n\n")[0].splitlines()
    assert heading.split()[:5] == ["run", "status", "lr", "iter", "reward"]
    assert [row.split()[:6] for row in rows] == [
        ["trial", "0", "unfinished", "1e-5", "2", "0.200"],
        ["trial", "1", "unfinished", "3e-5", "3", "0.300"],
    ]


def test_metrics_jsonl_is_judged_with_the_config_beside_it(report, tmp_path):
    file = write_lines(tmp_path / "metrics.jsonl", [{"update_s": 1, "dataloading_s": 9}] * 3)
    assert "waits for data 90%" in report(file).out
    (tmp_path / "params.json").write_text('{"num_env_runners": 0}')
    assert "hint" not in report(file).out


def test_a_lower_level_prints_less_and_no_level_passes_control_codes_on(report, tmp_path):
    results = [language_model_result(n, **{HOSTILE: 1.0}) for n in (1, 2, 3)]
    file = write_lines(tmp_path / "a\x1b[2J.jsonl", results)
    outputs = [report(file, "-v", level).out for level in range(3)]
    assert len(outputs[0]) < len(outputs[1]) < len(outputs[2])
    assert r"[bold red]x[/] \x1b[2J" in outputs[2]
    assert all(line.isprintable() for output in outputs for line in output.split("\n"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.jsonl", None, "no file or folder"),
        ("", None, "holds no results"),
        ("empty.csv", b"", "holds no metrics"),
        ("prose.txt", b"nothing {to} see\n", "holds no metrics"),
        ("a.parquet", b"PAR1\x00\x01", "is not text"),
        ("a.jsonl.gz", b"not gzip", "Cannot read"),
        ("a.csv", b'step,tokens\n1,"1,234"\n', "line 2: the comma in '1,234'"),
        ("a.csv", b"step,loss\n1,0,5\n", "line 2 has 3 cells"),
    ],
)
def test_bad_input_names_the_file_and_the_cause(report, tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    error = report(tmp_path / name, exit_code=2).err
    assert cause in error and str(tmp_path / name) in error


def test_the_page_never_overwrites_a_log(report, tmp_path):
    a, b = (write_lines(tmp_path / name, [{"loss": 1}]) for name in ("a.jsonl", "b.jsonl"))
    assert "would overwrite" in report("--html", a, b, exit_code=2).err
    assert a.read_text() == b.read_text()
