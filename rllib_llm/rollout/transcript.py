"""An episode's tokens: which context each turn gets, and which sequence its reply joins."""

import functools
import itertools
from dataclasses import dataclass, field

import numpy as np

from rllib_llm.engines.interface import Request
from rllib_llm.envs.reading import ReplyReader
from rllib_llm.errors import DataError, EnvError
from rllib_llm.modeling.picture_spans import unkeyed
from rllib_llm.rollout.chat import ChatFormat, Context
from rllib_llm.rollout.reply_format import NO_TOOL_ROLE
from rllib_llm.rollout.rules import Limits
from rllib_llm.rollout.template_probe import Tools
from rllib_llm.trajectory import Episode, Message, TokenSequence


@dataclass(eq=False)
class Turn:
    """One context, and once it is sampled, the reply to it."""

    for_template: list[Message]
    """The template gets each earlier reply in its parts, while the record keeps it as written."""
    tools: Tools
    context: Context
    extends: Request | None = None
    """The earlier request whose context and whole reply this context starts with."""
    request: Request = field(init=False)
    text: str = field(init=False)
    kept_ids: list[int] = field(init=False)
    """Those of the sampled ids that later turns are shown."""
    read: ReplyReader = field(init=False)


class Transcript:
    """Keeps an episode's sequences, in which each sampled token is trained on exactly once."""

    def __init__(self, episode: Episode, chat: ChatFormat, limits: Limits, may_prefill: bool):
        self._episode, self._chat, self._limits = episode, chat, limits
        self._render = functools.partial(chat.render, may_prefill=may_prefill)
        self._ending_with: dict[Request, tuple[TokenSequence, list[int]]] = {}
        """Each sequence and its turns' lengths, by its last request. The newest comes last."""

    def begin(self, messages: list[Message], tools: Tools) -> Turn:
        context = self._chat.encode(self._render(messages, tools))
        if not len(context.token_ids):
            raise DataError("The messages are empty, so the model has nothing to go on from.")
        return Turn(messages, tools, context)

    def follow(
        self, last: Turn, observed: list[Message], tools: Tools, answered: list[Message]
    ) -> Turn:
        """`answered` has a `tool_call_id` for each call that counts as one."""
        chat = self._chat
        reply = last.read(last.text, bool(answered))
        messages = [*last.for_template, chat.replies.as_message(last.text, reply, answered)]
        try:
            text = self._render([*messages, *observed], tools)
        except DataError:  # Some templates take only one call in a message.
            messages[-1] = {"role": "assistant", "content": last.text}
            text = self._render([*messages, *observed], tools)
        if answered and chat.replies.drops_results:
            raise EnvError(f"The chat template leaves out the env's tool messages. {NO_TOOL_ROLE}")
        extended = chat.extend(last.context, last.kept_ids, reply, text) if last.kept_ids else None
        extends = last.request if extended and last.kept_ids == last.request.token_ids else None
        return Turn([*messages, *observed], tools, extended or chat.encode(text), extends)

    def request_for(self, turn: Turn, seed: int, is_last: bool) -> Request:
        token_ids = turn.context.token_ids
        room = self._limits.max_episode_tokens - len(token_ids)
        turn.request = Request(
            token_ids,
            max_tokens=min(self._limits.max_response_tokens, room),
            seed=seed,
            ends_turn=self._chat.ends_turn,
            may_continue=not is_last,
            picture_spans=self._chat.pictures.spans_in(token_ids),
            end_ids=self._chat.end_ids,
        )
        return turn.request

    def record(self, turn: Turn) -> None:
        """Of the turns that extend one reply, the first takes over its sequence."""
        episode, request = self._episode, turn.request
        spans, lengths = request.picture_spans, [len(request.token_ids)]
        token_ids = np.concatenate([unkeyed(request.context, spans), request.token_ids])
        loss_mask = np.arange(len(token_ids)) >= len(request.context)
        logprobs = np.array(request.logprobs, np.float32)
        versions, oldest = np.array(request.weight_versions, np.int32), request.weight_versions[0]
        # An agent's requests may run side by side, and so end in any order.
        if not episode.turn_lengths or oldest < episode.weight_version:
            episode.weight_version = oldest
        if turn.extends in self._ending_with:
            earlier, earlier_lengths = self._ending_with.pop(turn.extends)
            loss_mask[: len(earlier.loss_mask)] = earlier.loss_mask
            logprobs, lengths = np.r_[earlier.logprobs, logprobs], earlier_lengths + lengths
            versions = np.r_[earlier.weight_versions, versions]
        sequence = TokenSequence(token_ids, loss_mask, logprobs, spans, versions)
        self._ending_with[request] = sequence, lengths
        sequences, all_lengths = zip(*self._ending_with.values(), strict=True)
        episode.sequences, episode.turn_lengths = [*sequences], [*itertools.chain(*all_lengths)]
        turn.text = self._chat.reply_text(turn.context, request.token_ids)
        turn.kept_ids = request.token_ids
        read = functools.partial(self._chat.replies.read, turn.context.text, turn.tools)
        turn.read = functools.cache(read)
