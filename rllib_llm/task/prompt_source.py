"""Decides which prompts a run trains on next."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import DataError
from rllib_llm.rollout.rollouts import GroupRequest
from rllib_llm.seeds import derive_seed
from rllib_llm.task.curriculum_choices import Choices
from rllib_llm.task.task import Task
from rllib_llm.training.metrics import Metrics
from rllib_llm.trajectory import Group, Row

MAX_DROPPED_IN_A_ROW = 100_000


class PromptSource:
    """Draws a task's prompts in its seeded order, and learns what came of them.

    Under `max_staleness`, drawing runs ahead of `observe`, on another thread. The state covers
    only what was observed, so a resumed run draws the rest again. Under `streaming` groups are
    observed out of order, so the state also lists the draws that were overtaken. A curriculum
    changes which row is at a position, and nothing else.
    """

    _frontier: int
    """The position after the last draw that was observed."""
    _overtaken: list[int]
    _unobserved: set[int]

    def __init__(self, task: Task, config: ResolvedConfig):
        self._task = task
        self._config = config
        self._choices = None if config.curriculum is None else Choices(task, config)
        if config.curriculum_config and not self._choices:  # A sweep may turn the curriculum off.
            task.notes.append("curriculum_config has no effect, since curriculum is not set.")
        self._lock = threading.Lock()  # A curriculum is called by one thread at a time.
        self.metrics: Metrics = {}
        """What a curriculum did to the groups that were observed last."""
        self.set_state({"position": 0})

    @property
    def position(self) -> int:
        """The number of draws that were observed, with the prompts dropped between them."""
        return self._frontier - len(self._overtaken)

    def draw(self) -> Iterator[GroupRequest]:
        """An endless, lazy stream, since dynamic sampling cannot say how many it will take."""
        if self._choices and self._config.max_staleness and not self._config.streaming:
            self._choose_ahead()
        return iter(self._next_request, None)

    def observe(self, groups: Sequence[Group]) -> None:
        """Takes an iteration's scored groups in the order drawn, the dropped ones included."""
        with self._lock:
            self._unobserved.difference_update([group.group_id for group in groups])
            self._frontier = max(self._frontier, *(group.group_id + 1 for group in groups))
            self._overtaken = [at for at in sorted(self._unobserved) if at < self._frontier]
            if self._choices:
                self._choices.observe(groups, self._frontier, self._overtaken)
                self.metrics = self._choices.metrics(groups)

    def get_state(self) -> dict[str, Any]:
        """It goes into a checkpoint's manifest, so JSON must be able to hold it."""
        with self._lock:
            overtaken = {"overtaken": list(self._overtaken)} if self._overtaken else {}
            curriculum = {"curriculum": self._choices.get_state()} if self._choices else {}
            return {"position": self._frontier, **overtaken, **curriculum}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._frontier = state["position"]
        self._overtaken = list(state.get("overtaken", ()))
        self._next, self._again = self._frontier, deque(self._overtaken)
        self._unobserved = set(self._overtaken)
        self._ahead: deque[int] = deque()
        if self._choices:
            self._choices.set_state(state.get("curriculum", {}))

    def _choose_ahead(self) -> None:
        """Chooses all that the collector's thread can take before `draw` is called again.

        If that thread chose, what the curriculum had observed by then would be a matter of timing.
        """
        config = self._config
        rounds = config.max_sampling_rounds if config.dynamic_sampling else 1
        most = (config.max_staleness + 1) * rounds * config.num_unique_prompts_per_iter
        with self._lock:
            while len(self._unobserved) - len(self._again) < most:
                self._ahead.append(self._next_that_fits()[0])  # Rows may hold large pictures.

    def _next_request(self) -> GroupRequest:
        with self._lock:
            if self._choices and self._ahead:
                position = self._ahead.popleft()
                row = self._choices.row_at(position)
            else:
                position, row = self._next_that_fits()
        seed = derive_seed(self._config.seed, "train", position)
        return GroupRequest(position, row, self._config.generations_per_prompt, seed)

    def _next_that_fits(self) -> tuple[int, Row]:
        for _ in range(MAX_DROPPED_IN_A_ROW):
            position = self._again.popleft() if self._again else self._next
            self._next = max(self._next, position + 1)
            if row := self._row_at(position):
                self._unobserved.add(position)
                return position, row
            self._unobserved.discard(position)
        drawn = "that the curriculum chose" if self._choices else "drawn"
        raise DataError(f"Every prompt {drawn} is too long. Raise max_prompt_tokens.")

    def _row_at(self, position: int) -> Row | None:
        if self._choices is None:
            return self._task.training_row(position)
        row = self._choices.row_at(position)
        return row if self._task.fits("train", row) else None
