import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.envs.tool_calls import ToolCall, parse_tool_calls
from tests.envs.helpers import call

ADD = '{"name": "add", "arguments": {"a": 1}}'
LLAMA = '{"name": "add", "parameters": {"a": 1}}'


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        (f"Let me see.\n<tool_call>\n{ADD}\n</tool_call>", 1),
        (f"<tool_call>{ADD}</tool_call>\n<tool_call>{ADD}", 2),
        (f"<tool_call>[{ADD}, {ADD}]</tool_call>", 2),
        (LLAMA, 1),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", 2),
        ('{"type": "function", "name": "add", "parameters": {"a": 1}}', 1),
        (f"[TOOL_CALLS] [{ADD}]", 1),
        ('[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[CALL_ID]abc123def[ARGS]{"a": 1}', 2),
        ('<tool_call>{"function": {"name": "add", "arguments": "{\\"a\\": 1}"}}</tool_call>', 1),
        (f"<think><tool_call>{ADD}</tool_call></think>It is 1.", 0),
        ('{"name": "Ada", "age": 36}', 0),
        ("", 0),
    ],
)
def test_formats(reply, count):
    assert parse_tool_calls(reply) == [ToolCall("add", {"a": 1})] * count


@pytest.mark.parametrize(
    "body",
    ["", "add(1)", ADD[:-1], "[]", '{"arguments": {}}', '{"name": "a", "arguments": [1]}'],
)
def test_a_malformed_call_is_a_problem_and_spares_the_next(body):
    broken, whole = parse_tool_calls(f"<tool_call>{body}</tool_call><tool_call>{ADD}</tool_call>")
    assert broken.problem
    assert whole == ToolCall("add", {"a": 1})


def test_json_beyond_pythons_limits_is_a_problem():
    assert all(parse_tool_calls("<tool_call>" + c * 50_000)[0].problem for c in "[1")


@given(st.lists(st.text() | st.sampled_from(["<tool_call>", "</tool_call>", "[TOOL_CALLS]"])))
def test_any_arguments_come_back_as_written(texts):
    reply = "".join(call("f", text=text) for text in texts)
    assert parse_tool_calls(reply) == [ToolCall("f", {"text": text}) for text in texts]
