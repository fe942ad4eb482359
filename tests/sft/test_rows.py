"""Which tokens of a row are trained on, for each form of row and each kind of template."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from tokenizers import processors

from rllib_llm.errors import ConfigError, DataError
from tests.rollout.templates import FORMATS, tokenizer_for
from tests.sft.helpers import marked, sequences_of, task_for, turns
from tests.tiny import text_settings, tiny_tokenizer

ASKED = "<|bos|><|start|>u\nq<|end|>\n<|start|>a\n"
DEPTH = {"name": "depth", "parameters": {"type": "object"}}
RESULT = {"role": "tool", "name": "depth", "content": "RESULT"}


def calling(arguments):
    call = {"type": "function", "function": {"name": "depth", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.fixture
def model_with(tmp_path):
    """A folder without weights, since none are read."""

    def save(tokenizer):
        settings = text_settings(tokenizer) | {"architectures": ["LlamaForCausalLM"]}
        transformers.LlamaConfig(**settings | {"max_position_embeddings": 999}).save_pretrained(
            tmp_path / "model"
        )
        tokenizer.save_pretrained(tmp_path / "model")
        return str(tmp_path / "model")

    return save


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("q", "12")},
        {"prompt": "q", "messages": turns("q", "12")},
        {"prompt": "q", "completion": "12"},
        {"prompt": "q", "completion": "12<|end|>"},
        {"prompt": turns("q"), "completion": turns("q", "12")[1:]},
        {"prompt": turns("q"), "completion": "12"},
        {"Question": "q", "answer": 12},
        {"prompt": ASKED, "completion": "12"},
        {"messages": [*turns("q"), {"role": "gpt", "content": [{"type": "text", "text": "12"}]}]},
    ],
)
def test_every_form_of_a_row_gives_the_same_tokens(tiny_model, row):
    assert marked(task_for(tiny_model, [row])) == [f"{ASKED}«12<|end|>»"]


def test_replies_in_a_prompt_or_with_no_weight_are_context(tiny_model):
    unweighted = turns("q", "1", "r", "2")
    unweighted[1]["weight"] = 0
    expected = [f"{ASKED}1<|end|>\n<|start|>u\nr<|end|>\n<|start|>a\n«2<|end|>»"]
    for row in ({"prompt": turns("q", "1", "r"), "completion": "2"}, {"messages": unweighted}):
        assert marked(task_for(tiny_model, [row])) == expected


def test_a_worked_solution_is_learnt_whole(tiny_model):
    [text] = marked(task_for(tiny_model, [{"question": "q", "answer": "so\n#### 5"}]))
    assert text.startswith(f"{ASKED}«so\n")


def test_a_base_model_gets_one_bos_and_learns_its_eos_which_is_also_its_padding(model_with):
    tokenizer = tiny_tokenizer(None, pad_token="<|end|>")
    bos = [("<|bos|>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|bos|> $A", None, bos
    )
    rows = [{"prompt": "c<|end|>a", "completion": "bc"}]
    for prompt_format in ("auto", "raw"):
        task = task_for(model_with(tokenizer), rows, prompt_format=prompt_format)
        # Together, the prompt's "a" and the reply's "b" would be one token.
        assert marked(task) == ["<|bos|>c<|end|>a«bc<|end|>»"]


@pytest.mark.parametrize("name", FORMATS)
def test_calls_and_answers_are_learnt_as_each_family_reads_them(name, model_with):
    form, arguments = FORMATS[name], {"lake": "Tarn", "times": 2}
    messages = [
        *turns("ASK"),
        calling(json.dumps(arguments)),
        RESULT,
        *turns("", "82", "ASK", "9")[1:],
    ]
    model = model_with(tokenizer_for(form.template, form.call + form.answer))
    task = task_for(model, [{"messages": messages, "tools": json.dumps([DEPTH])}])
    texts = marked(task)
    assert task.notes == [] and all(text.startswith("depth;") for text in texts)
    replies = [reply for text in texts for reply in re.findall("(?s)«(.*?)»", text)]
    assert not re.search("ASK|RESULT", "".join(replies))
    read = []
    for reply in replies:
        ids = task.chat.encode(reply).token_ids.tolist()
        assert [token in task.chat.end_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        prompt = task.chat.render(turns("ASK"))
        text = task.chat.reply_text(task.chat.encode(prompt), ids)
        read.append(task.chat.replies.read(prompt, None, text, True))
    assert [reply.content for reply in read] == ["", "82", "9"]
    [call] = read[0].tool_calls
    assert (call.name, call.arguments["lake"], int(call.arguments["times"])) == ("depth", "Tarn", 2)


def thinking_template(reply, prompt=""):
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<|u|>{{ m.content }}{% else %}"
        f"<|a|>{reply}</s>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|a|>{prompt}{{% endif %}}"
    )


ONLY_THE_LAST = (
    "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
NEVER = "{{ m.content.split('</think>')[-1] }}"


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        (thinking_template(ONLY_THE_LAST), "«<think>hm</think>", "«<think></think>"),
        (thinking_template(ONLY_THE_LAST, "<think>"), "<think>«hm</think>", "<think>«</think>"),
        (thinking_template(NEVER), "«<think>hm</think>", "«"),
        (thinking_template(NEVER, "<think>"), "<think>«hm</think>", "<think>«</think>"),
        (
            thinking_template(ONLY_THE_LAST, "<think></think>"),
            "<think>«hm</think>",
            "<think></think>«",
        ),
    ],
)
def test_reasoning_is_learnt_in_its_turn_and_dropped_from_later_contexts(
    template, first, second, model_with
):
    rows = [{"messages": turns("q", "<think>hm</think>1", "r", "2")}]
    assert marked(task_for(model_with(tokenizer_for(template)), rows)) == [
        f"<|u|>q<|a|>{first}1</s>»",
        f"<|u|>q<|a|>1</s><|u|>r<|a|>{second}2</s>»",
    ]


def test_a_system_prompt_that_moves_to_the_last_question_is_where_the_model_would_see_it(
    model_with,
):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    rows = [{"messages": turns("q", "1", "r", "2")}]
    assert marked(task_for(model_with(tokenizer_for(template)), rows, system_prompt="S:")) == [
        "[INST]S:q[/INST]«1</s>»",
        "[INST]q[/INST]1</s>[INST]S:r[/INST]«2</s>»",
    ]


def test_what_a_template_has_no_place_for_is_never_lost_in_silence(model_with):
    model = model_with(tokenizer_for(thinking_template("{{ m.content }}")))
    reasoned = {"role": "assistant", "content": "1", "reasoning_content": "hm"}
    task = task_for(
        model, [{"messages": [*turns("q"), calling({}), *turns("r"), reasoned], "tools": [DEPTH]}]
    )
    assert '«<tool_call>{"name": "depth", "arguments": {}}</tool_call></s>»' in marked(task)[0]
    assert "not show it the tools of dataset row 1" in task.notes[0]
    assert "reasoning, which is therefore not learnt, first in dataset row 1" in task.notes[1]
    rows = [{"messages": [*turns("q"), calling({}), RESULT]}]
    silent = "{% for m in messages if m.role != 'ROLE' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(DataError, match="row 1: The chat template leaves out a tool's result"):
        task_for(model, rows, chat_template=silent.replace("ROLE", "tool"))
    with pytest.raises(DataError, match="row 1: The chat template leaves out the assistant's"):
        task_for(
            model,
            [{"messages": turns("q", "1")}],
            chat_template=silent.replace("ROLE", "assistant"),
        )


def test_parquet_gives_no_call_the_arguments_of_another(model_with, tmp_path):
    model = model_with(tokenizer_for(FORMATS["qwen"].template))
    rows = [{"messages": [*turns("q"), calling(each)]} for each in ({"a": 1}, {"b": "x"})]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    assert marked(task_for(model, file)) == marked(task_for(model, rows))


GOOD = {"messages": turns("q", "1")}
UNUSABLE = {
    "row 2 has 73 tokens, and the limit is 40": turns("q", "x" * 62),
    "row 2 has no reply by the assistant": turns("q"),
    "row 2 has no reply by the assistant to": turns("q", " "),
    "row 2 has <|end|> inside a reply": turns("q", "a<|end|>b"),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_a_row_that_cannot_be_learnt_is_dropped_and_named_and_never_cut(tiny_model, cause):
    bad = {"messages": UNUSABLE[cause]}
    task = task_for(tiny_model, [GOOD, bad], max_episode_tokens=40)
    [note] = task.notes
    assert note.startswith("1 of 2 rows") and cause in note and len(sequences_of(task)) == 1
    with pytest.raises(DataError, match="No row can be learnt from: dataset row 1 has"):
        task_for(tiny_model, [bad], max_episode_tokens=40)


def test_one_long_row_among_many_is_found_before_training(tiny_model):
    rows = [GOOD] * 1001 + [{"messages": turns("q", "x" * 200)}] + [GOOD] * 2000
    with pytest.raises(DataError, match=r"row 1002 has 211 tokens.* Raise max_episode_tokens"):
        task_for(tiny_model, rows, max_episode_tokens=150, on_long_prompt="error")


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        ([{"text": "a"}], "neither a column named messages, nor prompt and completion.*'text'"),
        ([{"prompt": "q", "answer": "1", "solution": "so 1"}], "'answer' or 'solution'"),
        ([GOOD, {"messages": None}], "row 2: 'messages' is missing"),
        ([GOOD, {"messages": [{"from": "human"}]}], "row 2: 'messages' has no role in message 1"),
        ([GOOD, {"messages": json.dumps(turns("q", "1"))}], "row 2: .* saved as text"),
        ([GOOD, {"messages": "hello"}], "row 2: 'messages' is text"),
        (
            [GOOD, {"messages": [*turns("q"), calling("{")]}],
            "row 2: .* no JSON object in message 2",
        ),
        ([GOOD, GOOD | {"tools": "depth"}], "row 2: 'tools' is not a list of JSON schemas"),
        ([{"prompt": "q", "completion": {"a": 1}}], "row 1: 'completion' is of type dict"),
    ],
)
def test_a_malformed_row_is_refused_with_its_place(tiny_model, rows, error):
    with pytest.raises(DataError, match=error):
        task_for(tiny_model, rows)


def test_a_mix_keeps_its_weights_and_its_parts_their_columns(tiny_model):
    own = {"dataset": [{"x": "q", "y": "2"}], "prompt_key": "x", "answer_key": "y", "weight": 3}
    task = task_for(tiny_model, {"mix": [{"dataset": [GOOD], "weight": 1}, own]})
    assert sorted(task.training_row(position).part for position in range(4)) == [0, 1, 1, 1]
    assert marked(task) == [f"{ASKED}«1<|end|>»", f"{ASKED}«2<|end|>»"]
    with pytest.raises(ConfigError, match="sets reward, which SFT would ignore"):
        task_for(tiny_model, {"mix": [own | {"reward": "exact_match"}]})


def test_a_part_of_the_prompt_that_is_left_out_gets_a_note(tiny_model):
    task = task_for(tiny_model, [{"instruction": "Add", "context": "2 and 2", "response": 4.0}])
    assert "«4<|end|>»" in marked(task)[0]
    assert [note for note in task.notes if "not shown the column 'context'" in note]
