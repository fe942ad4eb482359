"""Reads a model's replies as its template writes them, and gives them back to that template."""

import dataclasses
import functools
import re
from typing import Any, Literal

from rllib_llm.envs.reading import read_without_template
from rllib_llm.envs.tool_calls import read_parsed_calls
from rllib_llm.errors import ConfigError, DataError, first_line
from rllib_llm.modeling.source import ModelSource
from rllib_llm.rewards.replies import REASONING_TAGS
from rllib_llm.rollout.response_templates import ResponseTemplate, candidates
from rllib_llm.rollout.template_probe import (
    ANSWER,
    ASKED,
    CALL,
    RESULT,
    RETURNED,
    TOOLS,
    Render,
    TemplateProbe,
    Tools,
)
from rllib_llm.trajectory import Message, Reply, ToolCall

NO_TOOL_ROLE = (
    "Set chat_template to one that shows messages whose role is 'tool', or use an env of your own "
    "that returns results as the user's messages."
)
_UNREADABLE = "The tool call cannot be read. Write it in the format that you were given."
_PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError)
REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")


class ReplyFormat:
    """How one chat template marks a reply's reasoning, its tool calls and its end."""

    def __init__(
        self,
        source: ModelSource,
        render: Render,
        response_template: ResponseTemplate | Literal["none"] | None = None,
    ):
        self._tokenizer = tokenizer = source.tokenizer
        self._render = render
        added = tokenizer.get_added_vocab()
        eos_tokens = [token for token, token_id in added.items() if token_id in source.eos_ids]
        self.probe = probe = TemplateProbe(render, added, eos_tokens)
        self.end_ids = source.eos_ids | {added[token] for token in probe.end_tokens}
        self.reasoning_tags = list(dict.fromkeys([*REASONING_TAGS, *probe.reasoning_tags]))
        openers = "|".join(re.escape(start) for start, _ in self.reasoning_tags)
        self._open_reasoning = re.compile(rf"(?:{openers})\s*\Z")

        self._template: ResponseTemplate | None = None
        self._reads_prefix = self._has_checked_tools = False
        self._around_content = ("", "")
        self._is_off = response_template == "none"
        if isinstance(response_template, dict):
            self._take_users_template(response_template)
        elif not self._is_off:
            self._choose_template(" ".join(added))
        # A template may put tags of its own around every answer.
        before, found, after = self._read_probe(probe.written_answer).content.partition(ANSWER)
        self._around_content = (before, after) if found else ("", "")

    def opened_reasoning(self, prompt: str) -> str:
        """The tag with which `prompt` has begun the reply's reasoning, if it has."""
        opened = self._open_reasoning.search(prompt[-64:])
        return opened.group() if opened else ""

    def read(self, prompt: str, tools: Tools, text: str, with_calls: bool) -> Reply:
        """`text` is the reply to `prompt`, and starts with its `opened_reasoning`."""
        reply = read_without_template(text, with_calls)
        if self._template is not None:
            try:
                reply = self._parse(self._template, prompt, tools, text, with_calls) or reply
            except _PARSE_ERRORS:
                if with_calls and not reply.tool_calls:
                    reply = dataclasses.replace(reply, tool_calls=(ToolCall(problem=_UNREADABLE),))
        before, after = self._around_content
        content = reply.content.removeprefix(before).removesuffix(after).strip()
        return dataclasses.replace(reply, content=content)

    def as_message(self, text: str, reply: Reply, results: list[Message]) -> Message:
        """The reply as the template takes it. What it has no place for stays in the content."""
        probe = self.probe
        as_written = {"role": "assistant", "content": text}
        if self._is_off or (reply.tool_calls and not probe.written_call):
            return as_written
        if reply.tool_calls:
            call_ids = (result.get("tool_call_id", "") for result in results)
            calls = list(zip(call_ids, reply.tool_calls, strict=False))
            message = probe.calling(reply.content, calls)
        elif reply.content == text.strip() or (
            probe.writes_bare_answers and not probe.reasoning_key
        ):
            return as_written
        else:
            message = {"role": "assistant", "content": reply.content}
        if reply.reasoning and probe.reasoning_key:
            message[probe.reasoning_key] = reply.reasoning
        return message

    def respelled_calls(self, added: str, reply: Reply) -> str | None:
        """The template's spelling of a reply with calls, with which `added` starts.

        None if the template has dropped the reply's reasoning, or if its end is not certain.
        """
        end = self.probe.end_of_call
        if not reply.tool_calls or end is None or end in repr(reply):
            return None
        written, found, _ = added.partition(end)
        has_reasoning = reply.reasoning in written or not self.probe.reasoning_key
        return written if found and has_reasoning else None

    def check_tools(self) -> None:
        """Puts a call and its result through the template and back, and refuses to lose either."""
        if self._has_checked_tools:
            return
        text = self.probe.written_call
        if text and not self._is_off and not self._reads_calls():
            raise ConfigError(
                f"This model's chat template writes a tool call as {text.strip()!r}, which cannot "
                "be read back, so no tool would ever run. Set response_template to describe that "
                "form. Or set it to 'none', and ask for <tool_call> with JSON in system_prompt."
            )
        try:
            shown = self._render_result()
        except DataError as error:
            cause = first_line(error.__cause__ or error).rstrip(".")
            raise ConfigError(
                f"This model's chat template rejects a tool's result: {cause}. {NO_TOOL_ROLE}"
            ) from error
        if RESULT not in shown:
            raise ConfigError(
                "This model's chat template leaves out a tool's result, so the model would never "
                f"see one. {NO_TOOL_ROLE}"
            )
        self._has_checked_tools = True

    @functools.cached_property
    def drops_results(self) -> bool:
        """Whether the template leaves tool messages out without an error."""
        try:
            return RESULT not in self._render_result()
        except DataError:
            return False

    def _render_result(self) -> str:
        text = f'<tool_call>{{"name": "{CALL.name}", "arguments": {{}}}}</tool_call>'
        message = self.as_message(text, Reply("", tool_calls=(CALL,)), [RETURNED])
        return self._render([ASKED, message, RETURNED], TOOLS, False)

    def _take_users_template(self, template: ResponseTemplate) -> None:
        try:
            self._tokenizer.get_response_parser(template, prefix="")
        except (ValueError, TypeError) as error:
            raise ConfigError(f"response_template is not valid: {first_line(error)}") from error
        self._template, self._reads_prefix = template, True
        if "content" not in template["fields"] or not self._reads_answers():
            raise ConfigError(
                "response_template finds no content in an answer as the chat template writes it. "
                "Give it a field named content that matches such an answer."
            )

    def _choose_template(self, added_tokens: str) -> None:
        """Takes the first that reads back what the chat template writes."""
        probe, own = self.probe, getattr(self._tokenizer, "response_template", None)
        # Where the template writes no calls, the model's tokens tell which form it has learnt.
        evidence = probe.written_answer + (probe.written_call or probe.prompt + added_tokens)
        has_other_tags = len(self.reasoning_tags) > len(REASONING_TAGS)
        options = [own] if own else []
        options += [
            template
            for template in candidates(evidence, self.reasoning_tags)
            if "tool_calls" in template["fields"] or has_other_tags
        ]
        for needs_calls in (bool(probe.written_call), False):
            for template in [*options, None]:
                self._template, self._reads_prefix = template, template is own
                if self._reads_answers() and (not needs_calls or self._reads_calls()):
                    return

    def _reads_answers(self) -> bool:
        if self._template is None or not self.probe.written_answer:
            return True
        text = self.probe.written_answer
        try:
            reply = self._parse(self._template, self.probe.prompt, TOOLS, text, True)
        except _PARSE_ERRORS:
            return False
        return reply is not None and ANSWER in reply.content

    def _reads_calls(self) -> bool:
        def spelled(call: ToolCall) -> tuple[str, dict[str, str]]:
            return call.name, {key: str(value) for key, value in call.arguments.items()}

        calls = self._read_probe(self.probe.written_call).tool_calls
        return list(map(spelled, calls)) == [spelled(CALL)]

    def _read_probe(self, text: str) -> Reply:
        return self.read(self.probe.prompt, TOOLS, text, True)

    def _prefix(self, template: ResponseTemplate, prompt: str) -> str:
        """The prompt, unless some of it would count as the reply's own content or calls."""
        prefix = prompt.removesuffix(self.opened_reasoning(prompt))
        try:
            found = self._tokenizer.parse_response("", template, prefix=prefix)
        except _PARSE_ERRORS:
            return prefix  # It lacks a field that a whole reply must have.
        return "" if found.get("content") or found.get("tool_calls") else prefix

    def _parse(
        self, template: ResponseTemplate, prompt: str, tools: Tools, text: str, with_calls: bool
    ) -> Reply | None:
        """None if the reply has none of the template's parts."""
        if not with_calls:
            fields = {k: field for k, field in template["fields"].items() if k != "tool_calls"}
            template = {**template, "fields": fields}
        prefix = self._prefix(template, prompt) if self._reads_prefix else ""
        parsed: dict[str, Any] = self._tokenizer.parse_response(
            text, template, prefix=prefix, tools=tools
        )
        reasoning = next((str(parsed[k]) for k in REASONING_FIELDS if parsed.get(k)), "")
        calls = read_parsed_calls(parsed.get("tool_calls") or [])
        # A prompt may have taught the model other tags than those of its template.
        rest = read_without_template(str(parsed.get("content") or ""), with_calls and not calls)
        calls = [
            dataclasses.replace(call, problem=_UNREADABLE) if call.problem else call
            for call in calls or rest.tool_calls
        ]
        reply = Reply(rest.content, reasoning or rest.reasoning, tuple(calls))
        return reply if reply != Reply("") else None
