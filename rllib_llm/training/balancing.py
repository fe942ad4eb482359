"""Shares samples out between learners, so that none waits for another."""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from rllib_llm.training.samples import Sample

# Groups are split only while the loads differ by more than this share of their mean.
TOLERANCE = 0.005


def balance(samples: Sequence[Sample], num_learners: int) -> list[list[Sample]]:
    if num_learners == 1:
        return [list(samples)]
    shards = _deal_whole_groups(samples, num_learners)
    loads = np.array([load_of(shard) for shard in shards])
    while np.ptp(loads) > TOLERANCE * loads.mean():
        order = np.argsort(-loads, kind="stable").tolist()
        if len(shards[order[0]]) == 1:  # all wait for this one sequence, whatever the others hold
            break
        pairs = itertools.chain(
            ((order[0], lighter) for lighter in reversed(order[1:])),
            ((heavier, order[-1]) for heavier in order[1:-1]),
        )
        for heavier, lighter in pairs:
            if moved := _trade(shards[heavier], shards[lighter], loads[heavier] - loads[lighter]):
                loads[heavier] -= moved
                loads[lighter] += moved
                break
        else:
            break
    return shards


def load_of(samples: Sequence[Sample]) -> int:
    return sum(sample.length for sample in samples)


def _deal_whole_groups(samples: Sequence[Sample], num_learners: int) -> list[list[Sample]]:
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group_id, []).append(sample)
    shards: list[list[Sample]] = [[] for _ in range(num_learners)]
    lightest = [(0, learner) for learner in range(num_learners)]
    for group in sorted(groups.values(), key=load_of, reverse=True):
        load, learner = lightest[0]
        shards[learner] += group
        heapq.heapreplace(lightest, (load + load_of(group), learner))
    return shards


def _trade(heavier: list[Sample], lighter: list[Sample], gap: int) -> int:
    """Makes the move or swap that narrows the gap most, and returns the tokens that it shifts."""
    if not heavier:
        return 0
    given = np.array([sample.length for sample in heavier])
    taken = np.array([0, *(sample.length for sample in lighter)])
    shifts = given[:, None] - taken
    give, take = np.unravel_index(np.abs(gap - 2 * shifts).argmin(), shifts.shape)
    if not 0 < shifts[give, take] < gap:
        return 0
    lighter.append(heavier.pop(give))
    if take:
        heavier.append(lighter.pop(take - 1))
    return int(shifts[give, take])
