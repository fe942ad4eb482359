"""Turns a given conversation into the tokens that the model would have seen and sampled.

Each reply follows the context that the template gives the model before that reply. So no template
has to mark the assistant's text, and one that rewrites earlier turns gives several sequences.
"""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rllib_llm.data.best_episodes import RECORDED
from rllib_llm.data.conversations import IS_STRING, TOOLS
from rllib_llm.data.message_parts import with_pictures
from rllib_llm.data.pictures import PictureReader
from rllib_llm.envs.session import Opening
from rllib_llm.errors import DataError, ModelError
from rllib_llm.modeling.picture_spans import unkeyed
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.rollout.chat import ChatFormat, Context
from rllib_llm.rollout.reply_format import REASONING_FIELDS
from rllib_llm.rollout.template_probe import Tools, shared_start
from rllib_llm.trajectory import Episode, Message, Row, TokenSequence

# This noncharacter marks where the history ends in two renderings of it.
_LANDMARK = "\ufdd1"


class UnusableRowError(Exception):
    """A row that is well formed, but cannot be learnt from. Both texts complete "it has ..."."""

    def __init__(self, kind: str, detail: str | None = None):
        self.kind, self.detail = kind, detail or kind


@dataclass
class _Sequence:
    """Its text ends with the token `end`, after which the tokenizer starts afresh."""

    text: str
    keyed_ids: Ids
    replies: list[range]
    end: str


class Demonstrator:
    """Makes an episode of a row, with a loss on each reply and on the token that ends it."""

    def __init__(self, chat: ChatFormat, tokenizer: Any, note: Callable[[str, str], None]):
        """`note` takes a text and its topic."""
        self._chat, self._probe, self._note = chat, chat.replies.probe, note
        self._vocabulary_size, self._eos = len(tokenizer), tokenizer.eos_token
        self._end = self._probe.end_of_answer or self._eos
        if not self._end:
            raise ModelError(
                "The chat template ends a reply with no special token, and the tokenizer has no "
                "eos_token, so the model could not learn to stop. Set chat_template."
            )
        self._ends = tuple(sorted({self._end, self._eos or self._end, *self._probe.end_tokens}))
        self._any_end = re.compile("|".join(map(re.escape, self._ends)))
        self._shows_tools: bool | None = None

    def episode(self, row: Row) -> Episode:
        assert isinstance(row.shown_prompt, list)
        messages = with_pictures(row.shown_prompt, PictureReader().read)
        recorded = row.columns.get(RECORDED)
        if recorded and self._can_reuse(recorded, messages):
            own = recorded["sequences"]
            return _episode([_tokens(np.array(s["token_ids"]), s["loss_mask"]) for s in own])
        if recorded and any(message["role"] == "tool" for message in messages):
            raise UnusableRowError("tool calls in another model's format")
        # An env or an agent may have begun several contexts in one episode.
        contexts: dict[int, list[Message]] = {}
        for message in messages:
            contexts.setdefault(message.get("context", 0) if recorded else 0, []).append(message)
        found = [each for context in contexts.values() for each in self._sequences(context, row)]
        if not found:
            raise UnusableRowError("no reply by the assistant to learn from")
        return _episode([self._with_pictures(each) for each in found])

    def _can_reuse(self, recorded: dict[str, Any], messages: list[Message]) -> bool:
        """Whether a run's tokens are this model's. They keep tools and contexts as they were."""
        chat, prompt, sequences = self._chat, recorded["prompt"], recorded["sequences"]
        if chat.with_system_prompt(messages) != messages:
            return False
        first = next((n for n, message in enumerate(messages) if _is_learnt(message)), 0)
        try:
            is_same_text = first > 0 and prompt == chat.render(messages[:first])
        except DataError:
            is_same_text = False
        if not (is_same_text or prompt == messages[0]["content"] or chat.holds_a_turn(prompt)):
            return False
        ids = chat.encode(prompt).token_ids.tolist()
        # A prompt that skipped the template may have been given a BOS.
        starts = (s["token_ids"][skip : skip + len(ids)] for s in sequences for skip in (0, 1))
        highest = max(max(sequence["token_ids"]) for sequence in sequences)
        return ids in starts and highest < self._vocabulary_size

    def _sequences(self, messages: list[Message], row: Row) -> list[_Sequence]:
        chat, tools = self._chat, row.columns.get(TOOLS)
        opening = Opening(messages[:1], tools, bool(row.columns.get(IS_STRING)))
        if chat.is_raw(opening):
            return self._raw(opening, messages[1:])
        given = chat.with_system_prompt(messages)
        messages = list(map(self._for_template, given))
        self._check_tools(messages, tools, row)
        sequences: list[_Sequence] = []
        for number, message in enumerate(given):
            if number and _is_learnt(message):
                text, written = self._turn(messages[: number + 1], tools)
                reply = self._up_to_end(self._with_reasoning(written, message, text), message)
                self._check_what_is_lost(message, reply, row)
                earlier = sequences[-1] if sequences else None
                if earlier and text.startswith(earlier.text):
                    ids = self._encode_after(earlier, text)
                    sequences[-1] = self._answered(Context(text, ids), reply, earlier)
                else:
                    sequences.append(self._answered(chat.encode(text), reply))
        return sequences

    def _raw(self, opening: Opening, replies: list[Message]) -> list[_Sequence]:
        chat = self._chat
        if len(replies) > 1 or any(message.get("tool_calls") for message in replies):
            raise DataError(chat.refusal_of("a completion with several messages or with calls"))
        context = chat.encode_prompt(opening, chat.prompt_text(opening))
        end = self._end if chat.holds_a_turn(context.text) else self._eos or self._end
        contents = (self._checked_content(m) for m in replies if _is_learnt(m))
        return [self._answered(context, content + end) for content in contents]

    def _checked_content(self, message: Message) -> str:
        content: str = message.get("content") or ""
        if content.rstrip().endswith(self._ends):  # It gets one in any case.
            content = content[: list(self._any_end.finditer(content))[-1].start()]
        if _is_learnt(message):
            if message.get("images"):
                raise DataError("A reply has a picture, which no model can write. Remove it.")
            whole = f"{content}{_reasoning_of(message)}{message.get('tool_calls')}"
            if found := self._any_end.search(whole):
                raise UnusableRowError("an end token inside a reply", f"{found[0]} inside a reply")
        return content

    def _for_template(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        probe, content = self._probe, self._checked_content(message)
        reasoning, calls = _reasoning_of(message), message.get("tool_calls")
        for start, end in probe.reasoning_tags:  # Not every template looks for its own tags.
            if not reasoning and content.lstrip().startswith(start) and end in content:
                thought, _, said = content.lstrip().removeprefix(start).partition(end)
                reasoning, content = thought.strip(), said.lstrip()
        message = message | {"content": content}
        if reasoning and probe.reasoning_key:
            message[probe.reasoning_key] = reasoning
        if calls and not probe.written_call:  # Such a model's calls are read in this form.
            texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            message["content"] += "".join(f"<tool_call>{text}</tool_call>" for text in texts)
            del message["tool_calls"]
        return probe.taking(message) if message.get("tool_calls") else message

    def _check_tools(self, messages: list[Message], tools: Tools, row: Row) -> None:
        chat = self._chat
        if any(message["role"] == "tool" for message in messages) and chat.replies.drops_results:
            raise DataError(
                "The chat template leaves out a tool's result. Set chat_template to one that shows "
                "messages whose role is 'tool', or give results as the user's messages."
            )
        if tools and self._shows_tools is None:
            self._shows_tools = chat.render(messages, tools, True) != chat.render(
                messages, None, True
            )
            if not self._shows_tools:
                text = f"This model's chat template does not show it the tools of {row.location}."
                self._note(f"{text} Describe them in system_prompt, or set chat_template.", "tools")

    def _turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The context of the last message, and what the template writes for that message."""
        *history, message = messages
        render = functools.partial(self._chat.render, tools=tools, may_prefill=False)
        context, whole = render(history), render(messages, is_over=True)
        if whole.startswith(context):
            return context, whole[len(context) :]
        # The generation prompt or the history is written otherwise once the reply is there.
        history[-1] = history[-1] | {"content": (history[-1].get("content") or "") + _LANDMARK}
        marked = render(history), render([*history, message], is_over=True)
        texts = marked if all(_LANDMARK in text for text in marked) else (context, whole)
        before, after = (text.rpartition(_LANDMARK)[2] for text in texts)
        shared = len(shared_start(before, after))
        prompted, written = before[shared:], after[shared:]
        # A prompt that rules reasoning out cannot come before a reply that has some.
        if any(end in prompted and end in written for _, end in self._chat.replies.reasoning_tags):
            context = context.removesuffix(prompted)
        return context, written

    def _up_to_end(self, written: str, message: Message) -> str:
        if found := self._any_end.search(written):
            return written[: found.end()]
        # Some templates leave the end to the tag of the next message.
        return written + ((message.get("tool_calls") and self._probe.end_of_call) or self._end)

    def _with_reasoning(self, written: str, message: Message, context: str) -> str:
        """Puts back reasoning that the template cut out, and ends what its prompt has begun."""
        opened, content = self._chat.replies.opened_reasoning(context), message.get("content") or ""
        for start, end in self._chat.replies.reasoning_tags:
            thought, found, said = content.rpartition(end)
            if found and end not in written:
                gap = said[: len(said) - len(said.lstrip())]
                written = thought + end + gap + written.lstrip()
            if opened.startswith(start):
                if written.lstrip().startswith(start):
                    written = (
                        written.lstrip().removeprefix(start).removeprefix(opened[len(start) :])
                    )
                if end not in written:
                    written = _reasoning_of(message) + end + written
        return written

    def _check_what_is_lost(self, message: Message, reply: str, row: Row) -> None:
        said = self._any_end.sub("", message.get("content") or "")
        for start, end in self._chat.replies.reasoning_tags:
            said = said.replace(start, "\n").replace(end, "\n")
        calls = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        if not calls and said.split() and not any(word in reply for word in said.split()):
            raise DataError(
                "The chat template leaves out the assistant's reply. Set chat_template."
            )
        parts = {"text": said.splitlines(), "reasoning": [_reasoning_of(message)], "calls": calls}
        for name, pieces in parts.items():
            if not all(piece.strip() in reply for piece in pieces):
                text = f"The chat template leaves out some of a reply's {name}, which is therefore"
                self._note(f"{text} not learnt, first in {row.location}.", name)

    def _encode_after(self, earlier: _Sequence, text: str) -> Ids:
        """Only what is new is tokenised, so a long conversation costs no more than its length."""
        added = self._chat.encode(earlier.end + text[len(earlier.text) :]).token_ids
        start = int(np.argmax(added == earlier.keyed_ids[-1])) + 1
        return np.concatenate([earlier.keyed_ids, added[start:]])

    def _answered(
        self, context: Context, reply: str, earlier: _Sequence | None = None
    ) -> _Sequence:
        text, known = context.text + reply, context.token_ids
        if not len(known):
            raise UnusableRowError("nothing before the assistant's reply")
        ids = self._encode_after(earlier, text) if earlier else self._chat.encode(text).token_ids
        if not np.array_equal(ids[: len(known)], known):
            # A token would span the border, and the model has no say in the context's tokens.
            ids = np.concatenate([known, self._chat.encode_continuation(reply)])
        replies = [*(earlier.replies if earlier else ()), range(len(known), len(ids))]
        return _Sequence(text, ids, replies, next(e for e in self._ends if text.endswith(e)))

    def _with_pictures(self, sequence: _Sequence) -> TokenSequence:
        mask = np.zeros(len(sequence.keyed_ids), np.bool_)
        for reply in sequence.replies:
            mask[reply.start : reply.stop] = True
        spans = self._chat.pictures.spans_in(sequence.keyed_ids)
        return _tokens(unkeyed(sequence.keyed_ids, spans), mask, spans)


def _is_learnt(message: Message) -> bool:
    """A weight of 0 is how OpenAI's format leaves a reply out of the loss."""
    is_empty = not (message.get("content") or "").strip() and not message.get("tool_calls")
    return message["role"] == "assistant" and message.get("weight", 1) != 0 and not is_empty


def _reasoning_of(message: Message) -> str:
    return next((str(message[key]) for key in REASONING_FIELDS if message.get(key)), "")


def _tokens(token_ids: Ids, mask: Any, spans: Any = ()) -> TokenSequence:
    """No sampler has given log-probs, so they are zeros."""
    mask = np.asarray(mask, np.bool_)
    return TokenSequence(token_ids, mask, np.zeros(mask.sum(), np.float32), spans)


def _episode(sequences: list[TokenSequence]) -> Episode:
    edges = (np.flatnonzero(np.diff(s.loss_mask, prepend=False, append=False)) for s in sequences)
    lengths = [int(length) for each in edges for length in each[1::2] - each[::2]]
    return Episode(0, sequences, turn_lengths=lengths, turn_rewards=[0.0] * len(lengths))
