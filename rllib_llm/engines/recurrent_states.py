"""The torch engines' cache for a hybrid, with a recurrent state for each context and each reply."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_llm.engines.prefix_cache import PrefixCache, cache_bytes
from rllib_llm.modeling.mixers import Mixer, State
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.prefix_tree import Ids, PrefixTree, common_prefix_length, sort_key
from rllib_llm.modeling.tree_recurrence import Origin, TreeRecurrence
from rllib_llm.trajectory import PictureSpan

_BEYOND_ANY_TOKEN = 2**40


class HybridCache(PrefixCache):
    """A state cannot be cut back, so a prefix counts as held only where a prefill ended.

    A later turn therefore continues from the turn before, and reads its reply again.
    """

    def __init__(self, policy: Policy, limit: int, seats: int):
        super().__init__(policy, limit)
        self._seats = seats
        self._ends: dict[bytes, Origin] = {}
        """By sort key, the newest last."""
        self._pools: dict[Mixer, State] = {}
        """For the replies that are being decoded, by seat."""

    def slots_of(self, token_ids: Ids) -> Ids:
        while place := bisect.bisect(self._entries, sort_key(token_ids), key=lambda e: e[0]):
            _, tokens, slots = self._entries[place - 1]
            shared = common_prefix_length(tokens, token_ids)
            if not self._policy.resumes_states and not shared == len(tokens) == len(token_ids):
                break
            if shared == len(tokens):
                return slots
            token_ids = token_ids[:shared]
        return np.empty(0, np.int64)

    def prefill(self, sequences: Sequence[Ids], spans: Sequence[PictureSpan] = ()) -> None:
        self._ends = dict(list(self._ends.items())[-self._seats :])
        self._entries = [entry for entry in self._entries if entry[0] in self._ends]
        super().prefill(sequences, spans)

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self._ends = {}

    def keeps_reply(self, may_continue: bool) -> bool:
        return False

    def start(self, seat: int, context: Ids) -> None:
        end = self._ends.get(sort_key(context))
        for mixer in self._policy.mixers:
            if mixer not in self._pools:
                self._pools[mixer] = [
                    torch.zeros(self._seats + 1, *part.shape[1:], device=self._policy.device)
                    for part in mixer.empty_state
                ]
            for number, pool in enumerate(self._pools[mixer]):
                pool[seat] = end[mixer][number][0] if end else 0

    def decoding_inputs(self, read: Tensor, written: Tensor, rows: Tensor | None) -> dict[str, Any]:
        def step(mixer: Mixer, hidden: Tensor) -> Tensor:
            pools = self._pools[mixer]
            output, state = mixer.run(hidden[:, None], [p.index_select(0, read) for p in pools])
            for pool, part in zip(pools, state, strict=True):
                own = part if rows is None else part.index_select(0, rows)
                pool.index_copy_(0, written, own.float())
            return output[:, 0]

        return {"recurrence": step}

    def _tree_of(self, sequences: Sequence[Ids]) -> PrefixTree:
        """Sequences that continue from different states share no node, from the first on."""
        marked = [ids.copy() for ids in sequences]
        for ids in marked:
            if len(held := self.slots_of(ids)):
                ids[0] = _BEYOND_ANY_TOKEN + held[-1]
        tree = PrefixTree.of(marked)
        for ids, path in zip(sequences, tree.paths, strict=True):
            tree.token_ids[path[:1]] = ids[:1]
        return tree

    def _prefill_inputs(
        self, sequences: Sequence[Ids], tree: PrefixTree, new: Ids
    ) -> dict[str, Any]:
        paths, origins, keys = [], [], []
        for ids, path in zip(sequences, tree.paths, strict=True):
            if (held := len(self.slots_of(ids))) < len(ids):
                paths.append(np.searchsorted(new, path[held:]))
                origins.append(self._ends[sort_key(ids[:held])] if held else None)
                keys.append(sort_key(ids))
        policy = self._policy
        recurrence = TreeRecurrence(paths, policy.device, policy.resumes_states, origins)
        self._ends.update(zip(keys, recurrence.ends, strict=True))
        return {"recurrence": recurrence}


def cache_for(policy: Policy, limit: int, seats: int) -> PrefixCache:
    return HybridCache(policy, limit, seats) if policy.mixers else PrefixCache(policy, limit)


def seats_that_fit(policy: Policy, wanted: int) -> int:
    """Each takes one state for its reply, and another for a context."""
    state_bytes = sum(part.nbytes for mixer in policy.mixers for part in mixer.empty_state)
    return max(1, min(wanted, cache_bytes(policy) // max(1, 2 * state_bytes)))
