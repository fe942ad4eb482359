"""Keeps the books of a curriculum: which row it chose for each position that is still open."""

import random
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import ConfigError
from rllib_llm.seeds import derive_seed
from rllib_llm.task.curriculum import CheckedCurriculum
from rllib_llm.task.task import Task
from rllib_llm.training.metrics import Metrics, mean
from rllib_llm.trajectory import Group, Row


class Choices:
    """A position's row is chosen once, and is part of the state until its group is observed.

    So the state is whole at any moment, even for a curriculum that changes as it chooses.
    """

    def __init__(self, task: Task, config: ResolvedConfig):
        if task.order is None:
            raise ConfigError(
                "A curriculum chooses among the rows of a dataset, and this env has none. Set "
                "dataset to a row for each of the env's problems, or remove curriculum."
            )
        self._rows, self._order, self._seed = task.prompts["train"], task.order, config.seed
        self._curriculum = CheckedCurriculum(self._rows, config)
        self._curriculum.rehearse(first := self._order.index_at(0), self._order.range_of(first))
        self._identity = {"name": self._curriculum.name, "data_fingerprint": task.fingerprint}
        self._fresh = {"state": self._curriculum.get_state(), "chosen": []}
        self._keep({})

    def row_at(self, position: int) -> Row:
        if position not in self._chosen:
            allowed = self._order.range_of(proposed := self._order.index_at(position))
            rng = random.Random(derive_seed(self._seed, "curriculum", position))
            pending = self._pending[allowed].keys()
            self._add(position, self._curriculum.choose(proposed, allowed, pending, rng))
        return self._rows[self._chosen[position]]

    def observe(self, groups: Sequence[Group], frontier: int, overtaken: Collection[int]) -> None:
        """The positions before `frontier` are done with, except those that were overtaken."""
        still_open = {at for at in self._chosen if at >= frontier}.union(overtaken)
        self._keep({at: index for at, index in self._chosen.items() if at in still_open})
        self._curriculum.observe(groups)

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        replaced = (group.row.index != self._order.index_at(group.group_id) for group in groups)
        return {"curriculum/replaced_ratio": mean(replaced)}

    def get_state(self) -> dict[str, Any]:
        chosen = [list(pair) for pair in self._chosen.items()]
        return {**self._identity, "state": self._curriculum.get_state(), "chosen": chosen}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """What another curriculum learnt, or this one of other rows, is of no use."""
        state = state if self._identity.items() <= state.items() else self._fresh
        self._curriculum.set_state(state["state"])
        self._keep(dict(state["chosen"]))

    def _keep(self, chosen: Mapping[int, int]) -> None:
        self._chosen: dict[int, int] = {}
        self._pending: defaultdict[range, OrderedDict[int, None]] = defaultdict(OrderedDict)
        for position, index in chosen.items():
            self._add(position, index)

    def _add(self, position: int, index: int) -> None:
        self._chosen[position] = index
        pending = self._pending[allowed := self._order.range_of(index)]
        pending[index] = None
        pending.move_to_end(index)
        if len(pending) == len(allowed):  # A row has to repeat, and the oldest does least harm.
            pending.popitem(last=False)
