"""The one place where text becomes tokens, and tokens become text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rllib_llm.envs.session import Opening
from rllib_llm.errors import DataError, first_line
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.source import ModelSource
from rllib_llm.rollout.picture_text import PictureText
from rllib_llm.rollout.reply_format import ReplyFormat
from rllib_llm.rollout.template_probe import Tools, turn_pattern
from rllib_llm.trajectory import Message, Reply

# For a base model: the prompt as it is, then each reply, with a line break before an observation.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if not loop.first and message.role != 'assistant' %}{{ '\\n' }}{% endif %}"
    "{{ message.content }}{% endfor %}"
)


@dataclass(frozen=True)
class Context:
    """What the model is about to continue."""

    text: str
    token_ids: Ids
    """Keyed: each picture's tokens are its key."""


class ChatFormat:
    """A model's chat template and tokenizer, with the run's system prompt and stop strings."""

    def __init__(
        self,
        source: ModelSource,
        *,
        system_prompt: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop_strings: Sequence[str] = (),
        image_processor_kwargs: Mapping[str, Any] | None = None,
        response_template: dict[str, Any] | Literal["none"] | None = None,
        prompt_format: Literal["auto", "chat", "raw"] = "auto",
    ):
        self.pictures = PictureText(source, image_processor_kwargs)
        self._tokenizer = tokenizer = source.tokenizer
        self._vocabulary_size = len(tokenizer)
        added = tokenizer.added_tokens_decoder
        self._special_tokens = {i: token.content for i, token in added.items() if token.special}
        self._system_prompt = system_prompt
        self._template_kwargs = dict(chat_template_kwargs or {})
        self._stop_strings = tuple(stop_strings)
        self._template = chat_template
        self._adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        if not chat_template and not tokenizer.chat_template:
            self._template = ("{{ bos_token }}" if self._adds_bos else "") + PLAIN_TEMPLATE
        self.prompt_format = prompt_format
        self._users_turn = turn_pattern(self.render, tokenizer.eos_token or "")
        self.replies = ReplyFormat(source, self.render, response_template)
        self.end_ids = self.replies.end_ids

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if self._system_prompt is None or messages[0]["role"] == "system":
            return list(messages)
        return [{"role": "system", "content": self._system_prompt}, *messages]

    def holds_a_turn(self, text: str) -> bool:
        """Whether it has a user's turn between this template's markers."""
        return self._users_turn.search(text) is not None

    def is_raw(self, opening: Opening) -> bool:
        """Whether the prompt skips the template. Raises DataError if it should and cannot."""
        last = opening.messages[-1]
        if not opening.is_string or self.prompt_format == "chat":
            return False
        if self.prompt_format == "auto" and not self.holds_a_turn(last["content"]):
            return False
        needs_template = {
            "system_prompt": self._system_prompt is not None,
            "tools": opening.tools,
            "pictures": last.get("images"),
            "the env's other messages": len(opening.messages) > 1,
        }
        if needs := [name for name, is_there in needs_template.items() if is_there]:
            raise DataError(self.refusal_of(" or ".join(needs)))
        return True

    def refusal_of(self, needs_template: str) -> str:
        why = "it already holds the template's turn markers"
        return (
            "The prompt is a string that skips the chat template, because "
            f"{why if self.prompt_format == 'auto' else 'prompt_format is raw'}, so there is no "
            f"place for {needs_template}. Give messages, or set prompt_format: chat."
        )

    def prompt_text(self, opening: Opening) -> str:
        if self.is_raw(opening):
            return str(opening.messages[0]["content"].encode(errors="replace").decode())
        return self.render(self.with_system_prompt(opening.messages), opening.tools)

    def encode_prompt(self, opening: Opening, text: str) -> Context:
        """A raw one gets the BOS that the tokenizer would add, unless it has its own."""
        token_ids, bos = self.encode(text).token_ids, self._tokenizer.bos_token_id
        if self._adds_bos and self.is_raw(opening) and token_ids[:1].tolist() != [bos]:
            token_ids = np.concatenate([[bos], token_ids])
        return Context(text, token_ids)

    def render(
        self,
        messages: list[Message],
        tools: Tools = None,
        is_over: bool = False,
        may_prefill: bool = True,
    ) -> str:
        """With `may_prefill`, a last message of the assistant's is the start of the reply."""
        prefilled = may_prefill and messages[-1]["role"] == "assistant" and not is_over
        return self.pictures.render(
            messages, lambda given: self._apply_template(given, tools, is_over, prefilled)
        )

    def _apply_template(
        self, messages: list[Message], tools: Tools, is_over: bool, prefilled: bool
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._template,
                add_generation_prompt=not (prefilled or is_over),
                continue_final_message=prefilled,
                tokenize=False,
                **self._template_kwargs,
            )
        except Exception as error:  # a template can raise anything
            raise DataError(f"The chat template rejects it: {first_line(error)}") from error
        # Tokenizers refuse lone surrogates, which a JSON escape in a tool call can produce.
        return text.encode(errors="replace").decode()

    def encode(self, text: str) -> Context:
        return Context(text, self.pictures.encode(text, self._tokenize))

    def _tokenize(self, text: str) -> Ids:
        # The template has written whatever special tokens belong here, BOS included.
        token_ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return np.array(token_ids, np.int64)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        known = [i for i in token_ids if i < self._vocabulary_size]  # heads are often wider
        return str(
            self._tokenizer.decode(
                known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def ends_turn(self, sampled: list[int]) -> bool:
        return sampled[-1] in self.end_ids or self.completes(sampled, self._stop_strings)

    def completes(self, sampled: list[int], stops: Sequence[str]) -> bool:
        if not stops:
            return False
        # A token is at least one byte, so this many always cover a stop string.
        tail = self.decode(sampled[-1 - max(len(stop.encode()) for stop in stops) :])
        return any(stop in tail for stop in stops)

    def reply_text(self, context: Context, sampled: list[int]) -> str:
        """With special tokens, and with a reasoning tag that the template opened; without EOS."""
        return self.replies.opened_reasoning(context.text) + self.decode(self._without_eos(sampled))

    def plain_text(self, sampled: list[int]) -> str:
        """As TRL and verl decode it: without special tokens, or a tag that the prompt opened."""
        return self.decode(self._without_eos(sampled), skip_special_tokens=True)

    def special_tokens_in(self, sampled: list[int]) -> list[str]:
        return [self._special_tokens[i] for i in set(sampled) if i in self._special_tokens]

    def extend(
        self, context: Context, sampled: list[int], reply: Reply, text: str
    ) -> Context | None:
        """The context for `text` with the sampled ids kept, or None if `text` rewrites the past."""
        if not text.startswith(context.text):
            return None
        new = text[len(context.text) :]
        written = self.replies.respelled_calls(new, reply)
        if written is None:
            written = self.decode(self._without_eos(sampled))
        if not new.startswith(written):
            return None
        added = self.encode_continuation(new[len(written) :])
        if sampled[-1] in self.end_ids and added[:1].tolist() == sampled[-1:]:
            added = added[1:]
        return Context(text, np.concatenate([context.token_ids, sampled, added]))

    def encode_continuation(self, text: str) -> Ids:
        """Without the space that SentencePiece puts before the start of a text."""
        digit = self._tokenize("0").tolist()
        # A lead takes that space, but is of no use if it merges with the text into one token.
        for lead in ("", "0", "\n"):
            skipped = len(self._tokenize(lead))
            token_ids = self._tokenize(lead + text)[skipped:].tolist()
            if self.decode(digit + token_ids) == self.decode(digit) + text:
                return self.encode(lead + text).token_ids[skipped:]
        return self.encode(text).token_ids

    def _without_eos(self, sampled: list[int]) -> list[int]:
        return sampled[:-1] if sampled[-1] in self.end_ids else sampled
