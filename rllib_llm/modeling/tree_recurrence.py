"""Recurrent layers on a tree. A shared stretch runs once, and its branches take its state."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_llm.modeling.mixers import Mixer, State
from rllib_llm.modeling.prefix_tree import Ids, common_prefix_length, sort_key
from rllib_llm.modeling.transfer import on_device

# A stretch of its own costs a call, so a fork that saves fewer tokens is computed in each branch.
LEAST_SAVING = 64
# Branches go into one padded batch if their lengths are within this factor, or below the least.
PADDING_FACTOR, LEAST_PADDED = 1.5, 32
# For a single token a mixer takes its decoding path, which has no gradient.
LEAST_LENGTH = 2

Origin = dict[Mixer, State]
"""Each mixer's state after some prefix, in a single row."""


@dataclass(eq=False)
class _Stretch:
    rows: Ids
    parent: "_Stretch | None"
    """Whose state it starts from."""
    depth: int = 0
    states: Origin | None = None
    """Those after its last row, if they are given or must be kept."""
    is_leaf: bool = False
    """Whether nothing needs its state, so that it may be padded."""


class TreeRecurrence:
    """`paths` has each sequence's rows in the layer's input. Together they cover all rows."""

    def __init__(
        self,
        paths: Sequence[Ids],
        device: torch.device,
        resumes: bool,
        origins: Sequence[Origin | None] | None = None,
        least_saving: int = LEAST_SAVING,
    ):
        """With `origins`, paths continue from those states, and `ends` gets their last ones."""
        self._paths, self._least_saving = paths, least_saving if resumes else math.inf
        self._keeps_ends = origins is not None
        self._stretches: list[_Stretch] = []
        self.ends: list[Origin] = [{} for _ in paths]
        by_origin = defaultdict(list)
        for index in sorted(range(len(paths)), key=lambda index: sort_key(paths[index])):
            by_origin[id(origins and origins[index])].append(index)
        for members in by_origin.values():
            origin = origins[members[0]] if origins else None
            self._cut(members, _Stretch(paths[0][:0], None, states=origin) if origin else None)
        self._plan(device)

    def __call__(self, mixer: Mixer, hidden: Tensor, start: State | None = None) -> Tensor:
        """All paths go on from the state `start`, if there is one."""
        states: dict[_Stretch, State] = {}
        outputs = []
        for stretches, rows in self._batches:
            parents = [stretch.parent for stretch in stretches if stretch.parent]
            before = [states.get(parent) or (parent.states or {})[mixer] for parent in parents]
            before = before or [start or []] * len(stretches)
            state = [torch.cat(parts) for parts in zip(*before, strict=True)]
            inputs = hidden.index_select(0, rows).unflatten(0, (len(stretches), -1))
            output, state = mixer.run(inputs, state)
            outputs.append(output.flatten(0, 1))
            for number, stretch in enumerate([] if stretches[0].is_leaf else stretches):
                states[stretch] = [part[number : number + 1] for part in state]
                if stretch.states is not None:
                    stretch.states[mixer] = states[stretch]
        return torch.cat(outputs).index_select(0, self._places)

    def _cut(self, everyone: list[int], origin: _Stretch | None) -> None:
        """`everyone` is in depth-first order, so its first and last share what all of them do."""
        paths, pending = self._paths, [(everyone, 0, origin)]
        while pending:
            members, start, parent = pending.pop()
            first = paths[members[0]]
            shared = common_prefix_length(first, paths[members[-1]])
            length, is_last = shared - start, len(members) == 1
            pays = length >= LEAST_LENGTH and length * (len(members) - 1) >= self._least_saving
            if pays or (is_last and length):
                depth = parent.depth + 1 if parent else 0
                is_leaf = is_last and not self._keeps_ends
                parent, start = _Stretch(first[start:shared], parent, depth, None, is_leaf), shared
                self._stretches.append(parent)
            if is_last:
                if self._keeps_ends and parent:
                    parent.states = {} if parent.states is None else parent.states
                    self.ends[members[0]] = parent.states
                continue
            # A sequence that ends at the fork is a branch by itself.
            branches = [paths[i][shared] if len(paths[i]) > shared else -1 - i for i in members]
            for _, branch in itertools.groupby(zip(branches, members, strict=True), lambda p: p[0]):
                pending.append(([member for _, member in branch], start, parent))

    def _plan(self, device: torch.device) -> None:
        """Batches in an order in which every parent precedes its branches."""

        def batch_of(stretch: _Stretch) -> tuple[float, bool, int]:
            length, has_parent = len(stretch.rows), stretch.parent is not None
            if not stretch.is_leaf:
                return stretch.depth, has_parent, length
            return (
                math.inf,
                has_parent,
                int(math.log(max(length / LEAST_PADDED, 1), PADDING_FACTOR)),
            )

        self._batches: list[tuple[list[_Stretch], Tensor]] = []
        places, offset = np.empty(max(path.max() for path in self._paths) + 1, np.int64), 0
        for _, batch in itertools.groupby(sorted(self._stretches, key=batch_of), batch_of):
            stretches = list(batch)
            width = max(LEAST_LENGTH * stretches[0].is_leaf, *(len(s.rows) for s in stretches))
            for stretch in stretches:
                places[stretch.rows] = offset + np.arange(len(stretch.rows))
                offset += width
            rows = np.concatenate([np.pad(s.rows, (0, width - len(s.rows))) for s in stretches])
            self._batches.append((stretches, on_device(rows, device)))
        self._places = on_device(places, device)
