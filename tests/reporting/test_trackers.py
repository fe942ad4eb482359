"""Replies in real event files. The tests of `train` and of sweeps get them from real runs."""

import struct
from html.parser import HTMLParser
from types import SimpleNamespace

import markdown
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from tensorboardX.proto.event_pb2 import Event

from rllib_llm.reporting import TensorBoardLogger
from rllib_llm.rollout.records import file_name
from tests.reporting.results import language_model_result

MARKUP = (
    "</pre></blockquote><img src=x> &lt; <!--\n\n```\n# a *b* [c](d) ![e](f)\n```\n\n"
    "| g |\n|---|\n    `h` <a href=i>"
)


def texts_in(folder):
    """By tag and step. A record is its length, a checksum, an event and another checksum."""
    [file] = folder.glob("events.out.tfevents*")
    content, texts = file.read_bytes(), {}
    while content:
        [length] = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name == "text":
                key = value.tag.removesuffix("/text_summary"), event.step
                assert key not in texts
                texts[key] = value.tensor.string_val[0].decode()
    return texts


class Rendered(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


class Trial:
    """What a logger reads of Tune's."""

    def __init__(self, folder):
        self.config, self.evaluated_params, self.local_path = {}, {}, str(folder)
        filesystem = pyarrow.fs.LocalFileSystem()
        self.storage = SimpleNamespace(storage_filesystem=filesystem, trial_fs_path=str(folder))

    def init_local_path(self):
        pass


@pytest.fixture
def logged(tmp_path):
    def log(last, files, reply="Ada"):
        (tmp_path / "rollouts" / "evaluation").mkdir(parents=True)
        row = {"episode_id": "0", "prompt": "Who?", "completion": reply, "reference": "Bo"}
        table = pa.Table.from_pylist([row | {"group_id": n, "score": 0.5} for n in range(9)])
        logger, trial = TensorBoardLogger(), Trial(tmp_path)
        for iteration in range(last + 1):
            for split in (split for split in files if iteration in files[split]):
                file = tmp_path / "rollouts" / split / file_name(iteration)
                file.write_bytes(b"PAR1") if reply is None else pq.write_table(table, file)
            result = language_model_result(iteration, done=iteration == last)
            if iteration:
                logger.log_trial_result(0, trial, result)
        logger.log_trial_end(trial)
        return texts_in(tmp_path)

    return log


def test_the_newest_replies_come_first_last_and_at_every_tenth_iteration(logged):
    texts = logged(23, {"": set(range(1, 24)) - {20}, "evaluation": {0, 7}})
    assert set(texts) == {
        *(("replies/training", step) for step in (1, 10, 19, 23)),
        *(("replies/evaluation", step) for step in (0, 7)),
    }
    one = ["Prompt", "Who?", "Reply, with score 0.500", "Ada", "Reference", "Bo"]
    assert Rendered(texts["replies/training", 10]).texts == one * 4


def test_a_reply_stays_text_with_tensorboards_markdown_and_without(logged):
    [text] = logged(1, {"": {1}}, MARKUP + "\u202e\0").values()
    for markup in (text, markdown.markdown(text, extensions=["tables", "fenced_code"])):
        page = Rendered(markup)
        assert page.tags == {"blockquote", "h4", "pre"}
        assert page.texts[3] == MARKUP + r"\u202e\x00"


def test_a_broken_file_does_not_end_the_run(logged, caplog):
    assert logged(1, {"": {1}}, reply=None) == {}
    assert "no replies of iteration 1" in caplog.text
