"""Under streaming: how many groups may start, and which finished ones make the next batch."""

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.rollout.collector import CollectedGroups
from rllib_llm.trajectory import Group


class Schedule:
    """Keeps every group within `max_staleness`, without ever discarding one for its age.

    Batch number v is trained at version v, so a group that starts at version v is due in batch
    v + `max_staleness`. The invariant is that every group has a place in a batch up to its due
    one. No group starts without such a place, and no batch leaves if that would cost one its place.
    """

    def __init__(self, config: ResolvedConfig):
        self._size = config.num_unique_prompts_per_iter
        self._staleness = config.max_staleness
        self._drops_ties = config.dynamic_sampling
        self._rounds = config.max_sampling_rounds
        self._version = self._next_batch = 0
        self._due: dict[int, int] = {}
        """By id, for the groups in play and for those that wait for a batch."""
        self._kept: list[Group] = []
        self._tied: list[Group] = []

    @property
    def finished(self) -> list[Group]:
        """Those that no batch has taken yet."""
        return [*self._kept, *self._tied]

    @property
    def room(self) -> int:
        """A tied group frees its place, until a batch has used up `max_sampling_rounds`."""
        places = (self._version + self._staleness + 1 - self._next_batch) * self._size
        unreplaced = max(len(self._tied) - (self._rounds - 1) * self._size, 0)
        return max(places - len(self._due) - unreplaced, 0)

    def advance(self) -> None:
        """Says that groups now start with weights that have learnt from every batch taken."""
        self._version = self._next_batch

    def start(self, group_id: int) -> None:
        self._due[group_id] = self._version + self._staleness

    def withdraw(self, group_id: int) -> None:
        del self._due[group_id]

    def finish(self, group: Group) -> None:
        if self._drops_ties and group.is_tied:
            self.withdraw(group.group_id)
            self._tied.append(group)
        else:
            self._kept.append(group)

    def take(self) -> CollectedGroups | None:
        """The finished groups that are due first, or None if the batch has to wait."""
        has_given_up = len(self._kept) + len(self._tied) >= self._rounds * self._size
        if len(self._kept) < self._size and not has_given_up:
            return None
        self._kept.sort(key=lambda group: (self._due[group.group_id], group.group_id))
        taken = {group.group_id for group in self._kept[: self._size]}
        left = {id_: due for id_, due in self._due.items() if id_ not in taken}
        for place, due in enumerate(sorted(left.values())):
            if self._next_batch + 1 + place // self._size > due:
                return None
        kept, self._kept = self._kept[: self._size], self._kept[self._size :]
        tied, self._tied, self._due = self._tied, [], left
        self._next_batch += 1
        return CollectedGroups(sampled=_as_drawn(kept + tied), kept=_as_drawn(kept))


def _as_drawn(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.group_id)
