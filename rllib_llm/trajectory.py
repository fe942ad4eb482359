"""The records that every layer shares. Tokens are the record; text is derived from them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Message = dict[str, Any]
FinishReason = Literal["stop", "length", "max_turns", "timeout", "error"]


@dataclass(frozen=True)
class Row:
    """One row of a dataset."""

    index: int
    """Its position in the whole dataset, from 0."""
    source: str
    """Its `data_source` column, or else the name of the part of the dataset that holds it."""
    location: str
    """Where a person finds it, such as "train.jsonl line 7"."""
    prompt: str | list[Message] | None
    """In the form it was written in. None where an environment makes its own prompts."""
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The whole row as written."""
    part: int = 0
    """Which part of a mixed dataset holds it."""
    pictured_prompt: list[Message] | None = None
    """The prompt with its pictures read in, if it has any."""

    @property
    def shown_prompt(self) -> str | list[Message] | None:
        return self.pictured_prompt or self.prompt


@dataclass(frozen=True)
class Picture:
    """A picture that has been checked. As text, it is the marker that holds its place."""

    name: str
    """A hash of its content, in 16 hexadecimal digits."""
    size: tuple[int, int]
    content: bytes = field(repr=False, compare=False)
    """A file, such as a PNG."""

    def __str__(self) -> str:
        return f"<image:{self.name}>"

    @property
    def key(self) -> int:
        """Takes the place of its token ids wherever contexts are compared. It is negative."""
        return ~(int(self.name, 16) >> 1)


@dataclass(frozen=True, eq=False)
class PictureSpan:
    """The tokens of a context that stand for one picture."""

    start: int
    token_ids: npt.NDArray[np.int64]
    picture: Picture

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)


@dataclass
class TokenSequence:
    """One context as the model saw it, with the tokens that it sampled there."""

    token_ids: npt.NDArray[np.int64]
    loss_mask: npt.NDArray[np.bool_]
    """True on sampled tokens."""
    logprobs: npt.NDArray[np.float32]
    """The sampler's, one per sampled token."""
    picture_spans: tuple[PictureSpan, ...] = ()
    weight_versions: npt.NDArray[np.int32] | None = None
    """For each sampled token, the version of the weights that sampled it."""

    @property
    def num_sampled(self) -> int:
        return len(self.logprobs)


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote, or an attempt at one that cannot be read."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why it cannot be read, in words for the model."""


@dataclass(frozen=True)
class Reply:
    """The parts of one reply, without the tags that mark them."""

    content: str
    """What it says besides its reasoning and its calls."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass
class Grade:
    """What the reward functions made of one episode."""

    score: float | None
    """None takes the episode out of the baseline and the loss."""
    parts: dict[str, float | None] = field(default_factory=dict)
    """Unweighted, per reward function, with any further numbers that a function reported."""
    error: str | None = None
    """The first failure: a traceback, or a sentence for a time-out or NaN."""
    timed_out: bool = False
    logged: dict[str, Any] = field(default_factory=dict)
    """Other values that a function logged for this episode, kept in the rollout files."""


@dataclass
class Episode:
    """One play of a prompt. It has a sequence for each context that is not part of a later one."""

    sample_index: int
    sequences: list[TokenSequence] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """With each reply as the model wrote it. Those of any later context have its number."""
    parsed_replies: list[Reply] = field(default_factory=list)
    num_prompt_messages: int = 0
    prompt_text: str = ""
    turn_lengths: list[int] = field(default_factory=list)
    """Sampled tokens per turn, in the order of the sequences."""
    turn_rewards: list[float] = field(default_factory=list)
    """The environment's reward for each turn."""
    finish_reason: FinishReason = "stop"
    weight_version: int = 0
    """That of its oldest sampled token."""
    has_tools: bool = False
    env_error: str | None = None
    failure_score: float | None = None
    """What it gets if its environment failed."""
    grade: Grade | None = None
    length_penalty: float = 0.0

    def add_messages(self, messages: list[Message], context: int) -> None:
        """Of those that the model is shown. The assistant's are marked, as they are no replies."""
        for message in messages:
            is_given = message["role"] == "assistant" and bool(self.parsed_replies)
            self._add(message | {"is_given": True} if is_given else message, context)

    def add_reply(self, text: str, parsed: Reply, context: int) -> None:
        self._add({"role": "assistant", "content": text}, context)
        self.parsed_replies.append(parsed)

    def _add(self, message: Message, context: int) -> None:
        self.messages.append(message | {"context": context} if context else message)

    @property
    def sampled_ids(self) -> list[int]:
        return [t for s in self.sequences for t in s.token_ids[s.loss_mask].tolist()]

    @property
    def task_score(self) -> float | None:
        """The reward before length shaping, or None if the episode cannot be judged."""
        if not self.sequences:
            return None
        if self.finish_reason in ("error", "timeout"):
            return self.failure_score
        if self.grade is None:
            return sum(self.turn_rewards)
        return None if self.grade.score is None else sum(self.turn_rewards) + self.grade.score

    @property
    def score(self) -> float | None:
        task_score = self.task_score
        return None if task_score is None else task_score + self.length_penalty

    @property
    def error(self) -> str | None:
        """The environment's failure, or else the grader's."""
        return self.env_error or (self.grade.error if self.grade else None)

    @property
    def prompt_length(self) -> int:
        return int(self.sequences[0].loss_mask.argmax()) if self.sequences else 0

    @property
    def response_length(self) -> int:
        return sum(self.turn_lengths)

    @property
    def replies(self) -> list[str]:
        later = self.messages[self.num_prompt_messages :]
        return [message["content"] for message in later if is_reply(message)]


@dataclass
class Group:
    """The episodes sampled for one draw of one row. Equal prompts do not make one group."""

    group_id: int
    row: Row
    episodes: list[Episode]

    @property
    def is_tied(self) -> bool:
        """Whether the task's reward tells none of the episodes apart."""
        scores = [e.task_score for e in self.episodes if e.task_score is not None]
        return not scores or scores_tie(min(scores), max(scores))


def is_reply(message: Message) -> bool:
    """For one of an episode's messages after its prompt, whether it was sampled there."""
    return message.get("role") == "assistant" and not message.get("is_given")


def scores_tie(lowest: Any, highest: Any) -> Any:
    """Whether the gap is only rounding residue, as in 0.1 + 0.2 against 0.3. Takes arrays too."""
    return highest - lowest <= 1e-12 * (abs(lowest) + abs(highest) + 1)
