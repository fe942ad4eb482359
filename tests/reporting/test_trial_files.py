"""What a trial writes for others to read: metrics.jsonl, and its progress within an iteration."""

import json
import math

import numpy as np
import pyarrow.fs
import pytest

from rllib_llm.reporting import progress
from rllib_llm.reporting.metrics_log import MetricsLog
from rllib_llm.reporting.progress import ProgressWriter, read_progress
from tests.reporting.results import language_model_result


class ObjectStore(pyarrow.fs.FSSpecHandler):
    def open_append_stream(self, path, metadata):
        raise NotImplementedError("object stores cannot append")


@pytest.fixture(params=["disk", "object store"])
def log(request, tmp_path):
    filesystem = pyarrow.fs.LocalFileSystem()
    if request.param == "object store":
        import fsspec

        filesystem = pyarrow.fs.PyFileSystem(ObjectStore(fsspec.filesystem("file")))
    return MetricsLog(filesystem, str(tmp_path / "metrics.jsonl"))


def lines_in(folder):
    text = (folder / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_a_line_has_totals_then_means_per_optimiser_step(log, tmp_path):
    log.append(language_model_result(4, actor__grad_norm=np.float32(1.5)))
    [line] = lines_in(tmp_path)
    assert list(line.items()) == [
        *(("step", 8), ("steps", 8), ("samples", 240), ("episodes", 256), ("epochs", 0.5)),
        *(("loss", 0.2), ("grad_norm", 1.5), ("lr", 2e-5)),
        *(("update_s", 3.0), ("dataloading_s", 1.5), ("reward", 0.4)),
    ]


def test_what_is_not_available_is_null(log, tmp_path):
    faults = {"actor__loss": math.nan, "actor__grad_norm": math.inf, "actor__optimizer_steps": 0}
    log.append(language_model_result(**faults))
    [line] = lines_in(tmp_path)
    nulls = [key for key, value in line.items() if value is None]
    assert nulls == ["loss", "grad_norm", "update_s", "dataloading_s"]


@pytest.mark.parametrize(("resumed_at", "steps"), [(128, [2, 4, 8]), (192, [2, 4, 6, 8]), (0, [8])])
def test_a_resume_drops_later_and_half_written_lines(log, tmp_path, resumed_at, steps):
    log.rewind(0)
    for iteration in (1, 2, 3):
        log.append(language_model_result(iteration))
    with (tmp_path / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 1, "ste')
    log.rewind(resumed_at)
    log.append(language_model_result(4))
    assert [line["step"] for line in lines_in(tmp_path)] == steps


def test_progress_is_throttled_except_at_the_ends_of_a_phase(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    writer = ProgressWriter(str(tmp_path))

    def seen_after(*update):
        writer.update(*update)
        return read_progress(str(tmp_path))

    assert seen_after("generate", 1, 8) == ("generate", 1, 8)
    assert seen_after("generate", 2, 8) == ("generate", 1, 8)
    clock[0] = 1.0
    assert seen_after("generate", 3, 8) == ("generate", 3, 8)
    assert seen_after("generate", 8, 8) == ("generate", 8, 8)
    assert seen_after("update", 0, 2) == ("update", 0, 2)
    writer.close()
    assert list(tmp_path.iterdir()) == []


def test_progress_with_nowhere_to_go_does_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for folder in (None, "bucket/run", str(tmp_path / "file" / "trial")):
        writer = ProgressWriter(folder)
        writer.update("generate", 1, 8)
        writer.close()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
