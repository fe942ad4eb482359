"""What an episode in play can wait for: a reply from the engine, or a call into users' code."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, Protocol

from rllib_llm.engines.interface import Engine, Request, Sampling
from rllib_llm.rewards.submission import Submission
from rllib_llm.rollout.chat import Context
from rllib_llm.rollout.rules import EpisodeRules
from rllib_llm.trajectory import Group

# Quick environments are waited for. Batches then do not depend on thread timing, which keeps a
# run repeatable bit for bit.
GRACE_S = 0.25
NAP_S = 0.02
Then = Callable[[Future[Any] | None], None]
"""Gets the future, or None on a time-out."""


class Stage:
    """Runs every callback on the thread that calls `step`, so episodes need no locks."""

    def __init__(self, engine: Engine, sampling: Sampling, is_repeatable: bool = True):
        self.sampling = sampling
        self._engine = engine
        self._generating: dict[Request, Callable[[], None]] = {}
        self._awaited: dict[Future[Any], tuple[float, Then]] = {}
        self._watched: dict[Future[Any], Then] = {}
        self._patient = is_repeatable

    def generate(self, request: Request, then: Callable[[], None]) -> None:
        self._generating[request] = then
        self._engine.submit(request)

    def wait_for(self, future: Future[Any], then: Then, timeout_s: float | None) -> None:
        self._watched.pop(future, None)
        self._awaited[future] = (time.monotonic() + (timeout_s or float("inf")), then)

    def watch(self, future: Future[Any], then: Then) -> None:
        """For something that may never happen, and so holds nothing up."""
        self._watched[future] = then

    def step(self) -> float:
        """Returns the seconds for which the engine stood still, waiting for users' code."""
        started = time.monotonic()
        if self._awaited and self._patient:
            self._patient = not wait(self._awaited, GRACE_S).not_done
        elif self._awaited and not self._generating:
            wait(self._awaited, NAP_S, FIRST_COMPLETED)
        now = time.monotonic()
        for future in [f for f, (limit, _) in self._awaited.items() if f.done() or now > limit]:
            self._awaited.pop(future)[1](future if future.done() else None)
        for future in [future for future in self._watched if future.done()]:
            self._watched.pop(future)(future)
        for request in self._engine.step():
            self._generating.pop(request)()
        return now - started


@dataclass
class LiveGroup:
    """A group whose episodes are being played."""

    group: Group
    seed: int
    rules: EpisodeRules
    contexts: dict[str, Context] = field(default_factory=dict)
    """By their text, so that the group's prompt is tokenised once."""
    submissions: dict[int, Submission | None] = field(default_factory=dict)
    """By sample index, for each episode that has ended."""


OnEnd = Callable[[Submission | None, Future[Any] | None], None]
"""Gets what is to be graded, and the episode's clean-up if that is worth waiting for."""


class Play(Protocol):
    """One episode, which goes on through callbacks on its stage until it calls its `OnEnd`."""

    def start(self) -> None: ...

    def close(self) -> object:
        """For an episode that is given up."""
