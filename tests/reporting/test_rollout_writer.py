"""Rollout files that take longer to write than training waits."""

import subprocess
import sys
import threading

import pytest

from rllib_llm.reporting import rollout_writer
from rllib_llm.reporting.rollout_writer import RolloutWriter
from rllib_llm.rollout import records
from rllib_llm.storage import Folder
from rllib_llm.trajectory import Episode
from tests.algorithms.helpers import ROWS, rollouts_in, running, train
from tests.rollout.helpers import ScriptedEngine, play
from tests.rollout.test_tokens import END, TwoTurns, ids
from tests.training.helpers import group_of

GROUPS = [group_of([1, 0], [3, 5]), group_of([0, 1], [1, 9], group_id=1)]
INTERRUPTED = """
import sys, time
from rllib_llm.reporting import rollout_writer
from rllib_llm.storage import Folder
write, rollout_writer.PATIENCE_S = Folder.write, 0
Folder.write = lambda *arguments: time.sleep(0.2) or write(*arguments)
writer = rollout_writer.RolloutWriter()
for iteration, place in enumerate(sys.argv[1:]):
    writer.write(Folder.at(place), iteration, [], {})
raise KeyboardInterrupt
"""


@pytest.fixture
def storage(monkeypatch):
    """No rollout file is written until this event is set."""
    is_ready, write = threading.Event(), Folder.write

    def held(folder, name, content):
        assert not name.endswith(".parquet") or is_ready.wait(60)
        write(folder, name, content)

    monkeypatch.setattr(Folder, "write", held)
    monkeypatch.setattr(rollout_writer, "PATIENCE_S", 0)
    yield is_ready
    is_ready.set()


@pytest.mark.parametrize("row_group_tokens", [1, 20, 1000])
def test_a_file_holds_every_token_however_it_is_cut(tmp_path, monkeypatch, row_group_tokens):
    monkeypatch.setattr(records, "ROW_GROUP_TOKENS", row_group_tokens)
    failed, writer = group_of([], group_id=2), RolloutWriter()
    failed.episodes = [Episode(0, env_error="no first turn")]
    writer.prepare(1, [*GROUPS, failed], {(0, 1): 9.0})  # What is recorded in the end counts.
    writer.write(Folder.at(tmp_path), 1, [*GROUPS, failed], {(0, 1): -0.5})
    writer.flush()
    *rows, last = rollouts_in(tmp_path)
    sequences = [episode.sequences[0] for group in GROUPS for episode in group.episodes]
    for name in ("token_ids", "loss_mask", "logprobs"):
        assert [row[name] for row in rows] == [getattr(s, name).tolist() for s in sequences]
        assert last[name] == []
    assert [row["advantage"] for row in rows] == [None, -0.5, None, None]


def test_a_write_that_fails_late_is_raised_and_the_others_go_on(tmp_path, storage):
    writer, blocked = RolloutWriter(), tmp_path / "file"
    blocked.touch()
    writer.write(Folder.at(blocked), 1, GROUPS, {})
    writer.write(Folder.at(tmp_path), 2, GROUPS, {})
    storage.set()
    with pytest.raises(OSError, match=r"iteration_000001\.parquet could not be written"):
        writer.flush()
    assert {row["iteration"] for row in rollouts_in(tmp_path)} == {2}


def test_a_program_that_is_interrupted_ends_its_writes_and_tells_of_failures(tmp_path):
    (tmp_path / "file").touch()
    command = [sys.executable, "-c", INTERRUPTED, tmp_path, tmp_path / "file"]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert (tmp_path / "iteration_000000.parquet").exists()
    assert "iteration_000001.parquet could not be written" in errors


def test_under_streaming_each_token_keeps_its_weight_version(tiny_model, tmp_path):
    class Updating(ScriptedEngine):
        def step(self):
            self.weight_version += 1
            return super().step()

    group, writer = group_of([]), RolloutWriter(records.STREAMING_SCHEMA)
    group.episodes = play(tiny_model, Updating([*ids("ok"), END], [*ids("a"), END]), TwoTurns)
    writer.write(Folder.at(tmp_path), 1, [group], {})
    writer.flush()
    [row] = rollouts_in(tmp_path)
    assert (row["weight_version"], row["weight_versions"]) == (1, [1, 1, 1, 2, 2])


@pytest.mark.parametrize("ending", ["save_to_path", "stop"])
def test_training_goes_on_and_a_checkpoint_or_a_stop_waits(tiny_model, tmp_path, storage, ending):
    with running(tiny_model, rollout_dir=tmp_path) as algorithm:
        train(algorithm, 2)
        assert not rollouts_in(tmp_path)
        threading.Timer(0.5, storage.set).start()
        algorithm.stop() if ending == "stop" else algorithm.save_to_path(tmp_path / "checkpoint")
        assert {row["iteration"] for row in rollouts_in(tmp_path)} == {1, 2}


def test_an_evaluations_file_is_there_when_it_returns(tiny_model, tmp_path, storage):
    with running(tiny_model, rollout_dir=tmp_path, eval_dataset=ROWS[:1]) as algorithm:
        threading.Timer(0.5, storage.set).start()
        algorithm.evaluate()
        assert rollouts_in(tmp_path / "evaluation")
