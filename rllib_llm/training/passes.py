"""Cuts a learner's sequences into micro-batches, and the trunks that several of them continue."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rllib_llm.modeling.prefix_tree import Ids, common_prefix_length, sort_key
from rllib_llm.modeling.tree_recurrence import LEAST_LENGTH

FORWARD, BACKWARD = 1, -1


@dataclass(eq=False)
class Pass:
    """A run of the model. A schedule lists it twice: to go forward, and later to go backward."""

    members: list[int] = field(default_factory=list)
    """Its sequences. A pass without any only keeps step with other learners."""
    parent: "Pass | None" = None
    """The trunk that it continues."""
    stop: int = 0
    """For a trunk, the length of the prefix that it completes. For a micro-batch, 0."""


@dataclass(frozen=True)
class TrunkCosts:
    """What a trunk costs, in tokens."""

    time: int
    """Of any pass, however short. A trunk has to save more."""
    memory: float = 0.0
    """Held beside its activations, whatever its length."""
    memory_per_token: float = 0.0


def schedule_passes(sequences: Sequence[Ids], budget: int, costs: TrunkCosts) -> list[Pass]:
    """A micro-batch and its trunks together keep to the budget, unless it has a single sequence."""
    return list(_Planner(sequences, budget, costs).schedule(range(len(sequences)), None, budget))


def directions_of(schedule: Sequence[Pass]) -> list[int]:
    first = {each: place for place, each in reversed([*enumerate(schedule)])}
    return [FORWARD if first[each] == place else BACKWARD for place, each in enumerate(schedule)]


class _Planner:
    """In depth-first order, the sequences below any node of their tree are a range."""

    def __init__(self, sequences: Sequence[Ids], budget: int, costs: TrunkCosts):
        self._order = sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index]))
        self._ids = [sequences[index] for index in self._order]
        self._lengths = np.array([len(ids) for ids in self._ids])
        shared = itertools.starmap(common_prefix_length, itertools.pairwise(self._ids))
        self._shared = np.array([0, *shared])
        """By each sequence, with the one before it."""
        self._costs = costs
        # A small budget makes short passes anyway, so one more of them is no great cost.
        self._least_saving = max(min(costs.time, budget // 4), 1)

    def schedule(self, subtree: range, parent: Pass | None, budget: float) -> Iterator[Pass]:
        start, kept_whole, pending = parent.stop if parent else 0, [], [subtree] if subtree else []
        while pending:
            subtree = pending.pop()
            stop, size = self._stem_of(subtree), self._size_of(subtree)
            held = self._costs.memory + self._costs.memory_per_token * (stop - start)
            needed = min(math.ceil((size - stop) / max(budget - held - stop, 1)), len(subtree))
            saving = (stop - start) * (needed - 1) if stop - start >= LEAST_LENGTH else 0
            if len(subtree) == 1 or (size <= budget and stop - start >= self._least_saving):
                kept_whole.append(subtree)
            elif size > budget and saving >= self._least_saving:
                trunk = Pass([self._order[subtree.start]], parent, stop)
                yield from (trunk, *self.schedule(subtree, trunk, budget - held), trunk)
            else:
                pending += reversed(self._branches_of(subtree))
        for members in self._packed(kept_whole, budget):
            yield from [Pass([self._order[place] for place in members], parent)] * 2

    def _packed(self, subtrees: list[range], budget: float) -> list[list[int]]:
        """The fewest micro-batches that the budget allows, with the largest as small as can be."""
        sizes = [self._size_of(subtree) for subtree in subtrees]
        pairs = itertools.pairwise(subtrees)
        overlaps = [0, *(int(self._shared[a.stop : b.start + 1].min()) for a, b in pairs)]

        def within(limit: float) -> list[list[int]]:
            batches: list[list[int]] = []
            size = 0
            for subtree, own, overlap in zip(subtrees, sizes, overlaps, strict=False):
                size += own - overlap
                if batches and size <= limit:
                    batches[-1] += subtree
                else:
                    batches.append([*subtree])
                    size = own
            return batches

        fewest, limits = len(within(budget)), range(max(int(budget), 0))
        return within(bisect.bisect(limits, False, key=lambda n: len(within(n)) <= fewest))

    def _forks_of(self, subtree: range) -> Ids:
        return self._shared[subtree.start + 1 : subtree.stop]

    def _size_of(self, subtree: range) -> int:
        total = self._lengths[subtree.start : subtree.stop].sum()
        return int(total - self._forks_of(subtree).sum())

    def _stem_of(self, subtree: range) -> int:
        """The longest trunk that leaves each sequence a token of its own, and cuts no picture."""
        shortest = self._lengths[subtree.start : subtree.stop].min()
        stop, ids = int(self._forks_of(subtree).min(initial=shortest - 1)), self._ids[subtree.start]
        while stop and ids[stop - 1] == ids[stop] < 0:
            stop -= 1
        return stop

    def _branches_of(self, subtree: range) -> list[range]:
        forks = self._forks_of(subtree)
        cuts = (subtree.start + 1 + np.flatnonzero(forks == forks.min())).tolist()
        return [range(*ends) for ends in itertools.pairwise([subtree.start, *cuts, subtree.stop])]
