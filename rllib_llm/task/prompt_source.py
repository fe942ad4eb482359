"""Decides which prompts a run trains on next."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import DataError
from rllib_llm.rollout.rollouts import GroupRequest
from rllib_llm.seeds import derive_seed
from rllib_llm.task.task import Task
from rllib_llm.trajectory import Group

MAX_DROPPED_IN_A_ROW = 100_000


class PromptSource:
    """Draws a task's prompts in its seeded order, and learns what came of them.

    Under `max_staleness`, drawing runs ahead of `observe`, on another thread. The state covers
    only what was observed, so a resumed run draws the rest again. Under `streaming` groups are
    observed out of order, so the state also lists the draws that were overtaken.
    """

    _frontier: int
    """The position after the last draw that was observed."""
    _overtaken: list[int]
    _unobserved: set[int]

    def __init__(self, task: Task, config: ResolvedConfig):
        self._task = task
        self._config = config
        self.set_state({"position": 0})

    @property
    def position(self) -> int:
        """The number of draws that were observed, with the prompts dropped between them."""
        return self._frontier - len(self._overtaken)

    def draw(self) -> Iterator[GroupRequest]:
        """An endless, lazy stream, since dynamic sampling cannot say how many it will take."""
        while True:
            yield self._next_that_fits()

    def observe(self, groups: Sequence[Group]) -> None:
        """Takes an iteration's scored groups in the order drawn, the dropped ones included."""
        self._unobserved.difference_update([group.group_id for group in groups])
        self._frontier = max(self._frontier, *(group.group_id + 1 for group in groups))
        self._overtaken = [at for at in sorted(self._unobserved) if at < self._frontier]

    def get_state(self) -> dict[str, Any]:
        """It goes into a checkpoint's manifest, so JSON must be able to hold it."""
        overtaken = {"overtaken": list(self._overtaken)} if self._overtaken else {}
        return {"position": self._frontier, **overtaken}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._frontier = state["position"]
        self._overtaken = list(state.get("overtaken", ()))
        self._next, self._again = self._frontier, deque(self._overtaken)
        self._unobserved = set(self._overtaken)

    def _next_that_fits(self) -> GroupRequest:
        for _ in range(MAX_DROPPED_IN_A_ROW):
            position = self._again.popleft() if self._again else self._next
            self._next = max(self._next, position + 1)
            if row := self._task.training_row(position):
                self._unobserved.add(position)
                seed = derive_seed(self._config.seed, "train", position)
                return GroupRequest(position, row, self._config.generations_per_prompt, seed)
            self._unobserved.discard(position)
        raise DataError("Every prompt drawn is too long. Raise max_prompt_tokens.")
