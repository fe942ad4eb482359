"""What the rollout loop needs of a generation engine: ids in, ids and log-probs out."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.trajectory import PictureSpan


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Only the temperature changes the log-probs that are recorded."""

    temperature: float = 1.0
    """0 is greedy; log-probs are then those of temperature 1."""
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(eq=False)
class Request:
    """One turn. The engine fills in the last five fields."""

    context: Ids
    """Keyed, so that no cache takes one picture for another. It never ends in a picture."""
    max_tokens: int
    seed: int
    ends_turn: Callable[[list[int]], bool]
    """Whether the tokens sampled so far make a whole reply."""
    may_continue: bool = False
    """Whether a later request may extend this one, which makes its cache worth keeping."""
    picture_spans: tuple[PictureSpan, ...] = ()
    position_shift: int = 0
    """What the pictures add to the rotary position of every later token."""
    end_ids: frozenset[int] = frozenset()
    """Tokens at which `ends_turn` is always true, for an engine that cannot ask it at each one."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    stopped: bool = False

    def append(self, token_id: int, logprob: float, weight_version: int) -> None:
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)
        self.weight_versions.append(weight_version)
        self.stopped = self.ends_turn(self.token_ids)

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.token_ids) >= self.max_tokens


class Engine(Protocol):
    """Lives as long as its runner, and takes requests between any two steps."""

    weight_version: int
    """Whoever changes the weights sets it, and every token that is sampled records it."""

    def session(self, sampling: Sampling) -> AbstractContextManager[None]:
        """No request outlives it. Within it, weights change only inside `new_weights`."""

    def new_weights(self, version: int) -> AbstractContextManager[None]:
        """The caller loads weights inside it, between two steps or outside a session.

        Replies in flight go on. What older weights computed serves no reply that has yet to begin.
        """

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Request]:
        """Does a little work on what was submitted, and returns the requests that finished."""
