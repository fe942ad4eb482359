"""Learns how a chat template writes replies, by having it render some made-up conversations."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

from rllib_llm.errors import DataError
from rllib_llm.trajectory import Message, ToolCall

Tools = list[dict[str, Any]] | None
Render = Callable[[list[Message], Tools, bool], str]
"""The last argument says whether the conversation is over, and so gets no generation prompt."""

QUESTION, ANSWER, REASONING, RESULT = "probequestion", "probeanswer", "probethought", "proberesult"
CALL = ToolCall("probe_tool", {"place": "probeplace", "days": 2})
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": CALL.name,
            "description": "Gives a forecast.",
            "parameters": {
                "type": "object",
                "properties": {
                    "place": {"type": "string", "description": "Where."},
                    "days": {"type": "integer", "description": "How far ahead."},
                },
                "required": ["place", "days"],
            },
        },
    }
]
ASKED = {"role": "user", "content": QUESTION}
RETURNED = {"role": "tool", "name": CALL.name, "tool_call_id": "call00001", "content": RESULT}

_ANSWERED = {"role": "assistant", "content": ANSWER}
_TAG = r"(?:<[^<>]+>|\[[^\[\]]+\])"
_PART_OF_A_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")


class TemplateProbe:
    """What a chat template does with an answer, with reasoning and with a tool call.

    A text is empty where the template rejects the conversation or leaves that part out.
    """

    def __init__(self, render: Render, added_tokens: Collection[str], eos_tokens: Collection[str]):
        self._render = render
        tokens = sorted((t for t in added_tokens if t.strip()), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self.prompt = self._rendered([ASKED], TOOLS, False)
        self._arguments_as_text, self._no_content, called = self._find_form_of_calls()
        self.reasoning_key, reasoned = self._find_reasoning_key()
        tags = re.search(rf"({_TAG}\w*)\s*{REASONING}\s*({_TAG})", reasoned)
        self.reasoning_tags = [(tags[1], tags[2])] if tags else []
        self._shows_content_before_calls = self._find_content_before_calls()

        self.end_tokens = set(eos_tokens)
        """Those at which a reply ends."""
        answered = self._reply(_ANSWERED)
        self.end_of_answer = self._add_end_of_answer(answered, reasoned)
        self.end_of_call = self._add_end_of_call(called)
        """The end token that stands between a call and its result, if there is one."""
        self.written_answer = self._up_to_end(answered, ANSWER)
        self.written_call = self._up_to_end(called, CALL.arguments["place"])
        """This and `written_answer` are what the model would sample."""

    @property
    def writes_bare_answers(self) -> bool:
        return not re.search(_TAG, self.written_answer)

    def calling(self, content: str, calls: list[tuple[Any, ToolCall]]) -> Message:
        """The message with these ids and calls, in the form that the template takes."""
        shown = content if content and self._shows_content_before_calls else self._no_content
        return _calling(shown, calls, self._arguments_as_text)

    def taking(self, message: Message) -> Message:
        """A dataset's message with calls, in the form that the template takes."""
        calls = [
            (call.get("id", f"call{number:05d}"), ToolCall(**call["function"]))
            for number, call in enumerate(message["tool_calls"], 1)
        ]
        return message | self.calling(message.get("content") or "", calls)

    def _find_form_of_calls(self) -> tuple[bool, str | None, str]:
        for as_text, no_content in ((False, ""), (True, ""), (False, None), (True, None)):
            called = self._reply(_calling(no_content, [(RETURNED["tool_call_id"], CALL)], as_text))
            if CALL.arguments["place"] in called:
                return as_text, no_content, called
        return False, "", ""

    def _find_reasoning_key(self) -> tuple[str | None, str]:
        # Some templates show reasoning only before a call.
        for message in (_ANSWERED, self._calls(1)):
            for key in ("reasoning_content", "thinking", "reasoning"):
                reasoned = self._rendered([ASKED, {**message, key: REASONING}], TOOLS, True)
                if REASONING in reasoned:
                    return key, reasoned
        return None, ""

    def _find_content_before_calls(self) -> bool:
        """Given both, other templates raise, drop the calls, or end the turn after the results."""
        reasoning = {self.reasoning_key: REASONING} if self.reasoning_key else {}
        written = self._reply({**self._calls(1), **reasoning, "content": ANSWER})
        return CALL.arguments["place"] in written.partition(ANSWER)[2]

    def _add_end_of_answer(self, answered: str, reasoned: str) -> str | None:
        last = answered.partition(ANSWER)[2]
        continued = self._rendered([ASKED, _ANSWERED, ASKED], None, False)
        earlier = continued.partition(ANSWER)[2].partition(QUESTION)[0]
        # A template may close the last turn in its own way, or leave that to the next role's tag.
        ending = (shared_start(last, earlier).strip() or last.strip() or earlier).split()
        tokens = self._added_token.findall(ending[0]) if ending else []
        inside_reply = self._added_token.findall(
            reasoned.partition(REASONING)[2].rpartition(ANSWER)[0]
        )
        if tokens and self.end_tokens.isdisjoint(tokens) and tokens[0] not in inside_reply:
            self.end_tokens.add(tokens[0])
        return next((token for token in tokens if token in self.end_tokens), None)

    def _add_end_of_call(self, called: str) -> str | None:
        place = CALL.arguments["place"]
        returned = self._rendered([ASKED, self._calls(1), RETURNED], TOOLS, False)
        between, result, _ = returned.partition(place)[2].partition(RESULT)
        tokens: list[str] = self._added_token.findall(between) if result else []
        if self.end_tokens.isdisjoint(tokens):
            # The end is the last token of the call's message or the first of the result's, but
            # not one that a reply with two calls has to pass.
            own = len(self._added_token.findall(shared_start(called.partition(place)[2], between)))
            _, *after_each = self._reply(self._calls(2)).split(place)
            passed = after_each[0] if len(after_each) == 2 else ""
            ends = [token for token in tokens[max(own - 1, 0) : own + 1] if token not in passed]
            self.end_tokens.update(ends[:1])
        return next((token for token in tokens if token in self.end_tokens), None)

    def _calls(self, count: int) -> Message:
        return self.calling("", [(f"call{n + 1:05d}", CALL) for n in range(count)])

    def _reply(self, message: Message) -> str:
        """The text that `message` adds to the generation prompt."""
        text = self._rendered([ASKED, message], TOOLS, True).partition(QUESTION)[2]
        return text.removeprefix(shared_start(text, self.prompt.partition(QUESTION)[2]))

    def _up_to_end(self, text: str, landmark: str) -> str:
        before, found, after = text.partition(landmark)
        for token in self.end_tokens:
            after = after.partition(token)[0]
        return before + found + after if found else ""

    def _rendered(self, messages: list[Message], tools: Tools, is_over: bool) -> str:
        try:
            return self._render(messages, tools, is_over)
        except DataError:
            return self._rendered(messages, None, is_over) if tools else ""


def turn_pattern(render: Render, eos_token: str) -> re.Pattern[str]:
    """Finds a user's turn as the template opens and closes it, whatever the white space."""
    before = after = ""
    with contextlib.suppress(DataError):
        before, _, after = render([ASKED], None, False).partition(QUESTION)
        # A later turn has no BOS or default system prompt before it.
        later = render([ASKED, _ANSWERED, ASKED], None, False).partition(ANSWER)[2]
        before = later.partition(QUESTION)[0].replace(eos_token, "") if later else before
    last_tag = re.search(rf"(?s).*({_TAG}.*)", before)
    first_tag = re.search(_TAG, after)
    marks = last_tag[1] if last_tag else before, first_tag[0] if first_tag else after
    opens, closes = (r"\s*".join(map(re.escape, mark.split())) for mark in marks)
    if not opens or not closes:
        return re.compile("(?!)")
    # Plain words such as "User:" may be a quotation, unless the text ends where a reply begins.
    return re.compile(rf"(?s)\A(?>.*?{opens}).*{closes}" + ("" if last_tag else r"\s*\Z"))


def _calling(content: str | None, calls: list[tuple[Any, ToolCall]], as_text: bool) -> Message:
    written = []
    for call_id, call in calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
        function = {"name": call.name or "error", "arguments": arguments}
        written.append({"id": call_id, "type": "function", "function": function})
    return {"role": "assistant", "content": content, "tool_calls": written}


def shared_start(first: str, second: str) -> str:
    """It does not end inside a tag, as that of `<think>` and `</think>` would."""
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return _PART_OF_A_TAG.sub("", "".join(character for character, _ in same))
