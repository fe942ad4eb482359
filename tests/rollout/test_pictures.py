"""Pictures from a dataset, an env or a tool, on their way to tokens and to the report."""

import base64
import io
import json
import re
import shutil

import PIL.Image
import pyarrow as pa
import pytest

from rllib_llm.cli.main import main
from rllib_llm.data.message_parts import with_pictures
from rllib_llm.data.pictures import PictureReader
from rllib_llm.envs import TextEnv, ToolEnv
from rllib_llm.envs.session import EnvSession
from rllib_llm.errors import ConfigError, DataError, ModelError
from rllib_llm.modeling.loading import empty_model
from rllib_llm.modeling.picture_spans import unkeyed
from rllib_llm.modeling.source import ModelSpec, inspect_model
from rllib_llm.modeling.vision import Vision
from rllib_llm.rollout.chat import ChatFormat
from rllib_llm.task.task import Task
from rllib_llm.trajectory import Row
from tests.algorithms.helpers import rollouts_in, running, tiny_config
from tests.families import family_folder
from tests.pictures import marker_of, png
from tests.reporting.pages import groups_in
from tests.reporting.results import language_model_result, write_lines

CAT, DOG = png(0), png(1)
ROW = {"prompt": "<image>what?", "images": [CAT]}
ONLY_STRINGS = "{% for m in messages %}{{ '<|start|>' + m.content }}{% endfor %}:"
ONLY_PARTS = (
    "{% for m in messages %}<|start|>{% for p in m.content %}{{ p.text if p.type == 'text' "
    "else '<|boi|><|image|><|eoi|>' if p.type == 'image' }}{% endfor %}{% endfor %}:"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_folder("smolvlm", tmp_path_factory)


def task_for(model, rows, **settings):
    return Task(tiny_config(model, dataset=rows, **settings).resolved)


@pytest.mark.parametrize("template", [ONLY_STRINGS, ONLY_PARTS], ids=["strings", "parts"])
def test_a_template_may_know_only_one_kind_of_content(template, tmp_path_factory):
    source = inspect_model(family_folder("qwen3_vl", tmp_path_factory))
    chat = ChatFormat(source, chat_template=template)
    given = [{"role": "system", "content": "s"}, {"role": "user", "content": "a<image>b"}]
    messages = with_pictures(given, PictureReader().read, [CAT])
    ids = chat.encode(chat.render(messages)).token_ids
    text = chat.decode(unkeyed(ids, chat.pictures.spans_in(ids)))
    assert text == f"<|start|>s<|start|>a<|boi|>{'<|image|>' * 6}<|eoi|>b:"


def test_a_template_that_only_the_processor_reads_is_used(model, tmp_path):
    base, adapter = shutil.copytree(model, tmp_path / "base"), tmp_path / "adapter"
    (base / "chat_template.jinja").unlink()
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    for folder, template in ((base, ONLY_PARTS), (adapter, "own" + ONLY_PARTS)):
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    chats = (ChatFormat(inspect_model(str(base), own)) for own in (None, str(adapter)))
    texts = [chat.render([{"role": "user", "content": "a"}]) for chat in chats]
    assert texts == ["<|start|>a:", "own<|start|>a:"]


def test_an_adapter_s_own_processor_is_used(tmp_path_factory, tmp_path):
    base = family_folder("qwen3_vl", tmp_path_factory)
    (tmp_path / "adapter_config.json").write_text("{}")
    shutil.copy(f"{base}/preprocessor_config.json", file := tmp_path / "preprocessor_config.json")
    file.write_text(file.read_text().replace(str(2**14), str(2**12)))
    for adapter, count in ((None, 16), (str(tmp_path), 4)):
        source = inspect_model(base, adapter)
        vision = Vision(empty_model(source.config), ModelSpec(base, lora_adapter=adapter))
        for side in (ChatFormat(source).pictures, vision):
            assert len(side.processor.layout((256, 256)).token_ids) == count


def test_a_template_that_loses_a_picture_is_refused(model):
    with pytest.raises(DataError, match="row 1: The chat template leaves a picture out"):
        task_for(model, [ROW], chat_template="hello")


@pytest.mark.parametrize(
    "row", [ROW, {"prompt": [{"role": "user", "content": [{"type": "image", "image": CAT}]}]}]
)
def test_a_text_model_is_refused_a_prompt_with_a_picture(tiny_model, row):
    with pytest.raises(DataError, match=r"row 2: the prompt refers to a picture.* only text"):
        task_for(tiny_model, [{"prompt": "a"}, row])


def test_a_column_that_is_not_shown_gets_a_note(tiny_model, model):
    rows = [{"prompt": "fix it", "image": "python:3.11"}]
    assert "not shown the column 'image'" in task_for(tiny_model, rows).notes[0]
    assert task_for(model, rows, image_key="").notes == []


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_a_row_that_is_shown_nothing_gets_a_note_or_is_refused(tiny_model, model, form):
    def rows(text, **columns):
        prompts = ([{"role": "user", "content": content}] for content in ("a", text))
        return form([{"prompt": prompt} | columns for prompt in prompts])

    for folder, remedy in ((tiny_model, "Choose a vision"), (model, "Set image_key")):
        [note] = task_for(folder, rows("<image>?", image_path="a.png")).notes
        assert re.search(f"row 2 has <image>.*{remedy}", note)
    assert task_for(tiny_model, rows("HTML has <video>")).notes == []
    with pytest.raises(DataError, match="row 2: the prompt has <video>"):
        task_for(tiny_model, rows("<video>?", videos=["a.mp4"]))
    [note] = task_for(model, form([ROW, {"prompt": "a", "images": []}])).notes
    assert re.search("1 of 2 rows have no picture.*row 2", note)


def test_a_small_picture_that_the_processor_rejects_is_found(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("rllib_llm.rollout.prompt_lengths.MAX_CHECKED_WITH_PICTURES", 1)
    rows = [ROW, ROW | {"images": [png(0, 420, 2)]}, ROW | {"images": [png(0, 1, 1)]}]
    with pytest.raises(DataError, match=r"row 2 .*rejects a picture of 420 x 2"):
        task_for(family_folder("qwen3_vl", tmp_path_factory), rows)


def test_a_teacher_must_see_too(model, tmp_path):
    inspect_model(model).config.text_config.save_pretrained(tmp_path)
    inspect_model(model).tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"row 1 has a picture.* only text"):
        task_for(model, [ROW], teacher_model_id=str(tmp_path), advantage="distillation")


def test_a_picture_s_tokens_count_towards_the_limit(model):
    rows, settings = [{"prompt": "what?"}, ROW], {"max_prompt_tokens": 100}
    assert "1 of 2 prompts are too long" in task_for(model, rows, **settings).notes[1]
    whole = {"do_image_splitting": False}
    [note] = task_for(model, rows, **settings, image_processor_kwargs=whole).notes
    assert "1 of 2 rows have no picture" in note
    with pytest.raises(ConfigError, match="'do_splitting'"):
        task_for(model, rows, image_processor_kwargs={"do_splitting": False})


def test_a_tool_may_return_a_picture_but_not_name_one(tmp_path):
    (tmp_path / "secret.png").write_bytes(DOG)

    def look():
        """Takes a photograph."""
        named = {"type": "image", "image": str(tmp_path / "secret.png")}
        return ["x" * 50, PIL.Image.new("RGB", (3, 2)), named]

    row = Row(0, "rows", "row 1", "go")
    session = EnvSession(lambda: ToolEnv([look]), row, 0, max_observation_chars=20)
    session.reset()
    [message] = session.step('<tool_call>{"name": "look", "arguments": {}}</tool_call>').messages
    session.close()
    [picture] = message["images"]
    assert picture.size == (3, 2)
    assert f"characters cut ...]{picture}" in message["content"]


class ShowsAnother(TextEnv):
    def step(self, action):
        return (
            {"role": "user", "content": "and <image>?", "images": [DOG]},
            len(action),
            False,
            False,
            {},
        )


def test_the_report_shows_each_picture_in_its_place(model, tmp_path):
    settings = {"env": ShowsAnother, "reward": None, "max_turns": 2, "stop_strings": [*"abcdef>"]}
    sizes = {"num_unique_prompts_per_iter": 1, "generations_per_prompt": 2}
    settings |= sizes | {"max_response_tokens": 60, "rollout_dir": tmp_path / "rollouts"}
    with running(model, dataset=[ROW], **settings) as algorithm:
        assert algorithm.train()["rollout/logprob_gap"] < 1e-4
    rows = rollouts_in(tmp_path / "rollouts")
    assert marker_of(CAT) in rows[0]["prompt"]
    assert sum(len(row["thumbnails"]) for row in rows) == 2
    write_lines(tmp_path / "metrics.jsonl", [language_model_result(1)])
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
    [group] = groups_in(tmp_path / "page.html")
    assert marker_of(CAT) in group["prompt"]
    assert [marker_of(DOG) in str(each["turns"]) for each in group["episodes"]] == [True, True]
    assert [f"<image:{name}>" for name in group["pictures"]] == list(map(marker_of, (CAT, DOG)))
    cat = base64.b64decode(next(iter(group["pictures"].values())))
    assert PIL.Image.open(io.BytesIO(cat)).size == (96, 64)
