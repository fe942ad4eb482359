"""The order in which rows are drawn, as a pure function of the seed and a position."""

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from rllib_llm.data.mix import Weight, turning_points, weight_at
from rllib_llm.data.prompts import PromptSet
from rllib_llm.seeds import derive_seed

STRETCHES_PER_LINE = 100
"""A weight's schedule goes from one of its pairs to the next in this many steps."""


class PromptOrder:
    """Says which row is drawn at each position of a run.

    It keeps no state that matters, so a run resumes from its position alone.
    """

    def __init__(self, prompts: PromptSet, seed: int, shuffle: bool = True) -> None:
        self._num_rows = len(prompts)

        def cycle(start: int, size: int, *labels: int) -> _Cycle:
            own_seed = derive_seed(seed, "prompt order", *labels) if shuffle else None
            return _Cycle(start, size, own_seed)

        weights: list[Weight] = [1.0]
        if prompts.parts[0].weight is None:
            self._cycles = [cycle(0, len(prompts))]
            self._ranges = [range(len(prompts))]
        else:
            drawn = [(number, part) for number, part in enumerate(prompts.parts) if part.weight]
            self._cycles = [cycle(part.start, part.size, number) for number, part in drawn]
            self._ranges = [range(part.start, part.start + part.size) for part in prompts.parts]
            weights = [part.weight for part in prompts.parts if part.weight]
        starts = _starts_of_stretches(turning_points(weights))
        middles = [Fraction(start + end, 2) for start, end in itertools.pairwise(starts)]
        shares = [_rounded(_shares_at(weights, middle)) for middle in middles]
        shares.append(_shares_at(weights, starts[-1]))
        self._quotas = [_Quota(starts, own) for own in zip(*shares, strict=True)]

    def index_at(self, position: int) -> int:
        if position < 0:
            raise IndexError(f"Positions start at 0, not {position}.")
        cycle, draw = self._turn_at(position) if len(self._cycles) > 1 else (0, position)
        return self._cycles[cycle].index_at(draw)

    def range_of(self, index: int) -> range:
        """The rows that can take this one's place without changing the weights of a mix."""
        return next(rows for rows in self._ranges if index in rows)

    def epochs_at(self, position: int) -> float:
        """Rows drawn over rows held. The parts of a weighted mix each go at their own pace."""
        return position / self._num_rows

    def _turn_at(self, position: int) -> tuple[int, int]:
        """Which part is drawn at a position, and how often it was drawn before.

        A part's draw k falls due when its quota passes k + 1/2, and draws go in order of time. That
        is Webster's method of apportionment, which keeps every part near its share at all times.
        """
        half, quotas = Fraction(1, 2), self._quotas
        # The number of draws due before time t differs from t by at most half the number of parts.
        time = max(0, position - (len(quotas) + 1) // 2)
        counts = [math.ceil(quota.at(time) - half) for quota in quotas]
        due = [(quota.passes(counts[part] + half), part) for part, quota in enumerate(quotas)]
        heapq.heapify(due)
        for _ in range(position - sum(counts)):
            part = due[0][1]
            counts[part] += 1
            heapq.heapreplace(due, (quotas[part].passes(counts[part] + half), part))
        part = due[0][1]
        return part, counts[part]


class _Quota:
    """The draws that a part is owed over time. Its share is constant within each stretch."""

    def __init__(self, starts: Sequence[int], shares: Sequence[Fraction]) -> None:
        self._starts, self._shares = starts, shares
        gains = (share * (b - a) for share, a, b in zip(shares, starts, starts[1:], strict=False))
        self._owed = [Fraction(0), *itertools.accumulate(gains)]

    def at(self, time: int) -> Fraction:
        stretch = bisect.bisect_right(self._starts, time) - 1
        return self._owed[stretch] + (time - self._starts[stretch]) * self._shares[stretch]

    def passes(self, draws: Fraction) -> Fraction | float:
        """The last time at which it is no more than `draws`."""
        stretch = bisect.bisect_right(self._owed, draws) - 1
        share = self._shares[stretch]
        return self._starts[stretch] + (draws - self._owed[stretch]) / share if share else math.inf


def _starts_of_stretches(points: Sequence[int]) -> list[int]:
    lines, steps = itertools.pairwise(points), range(STRETCHES_PER_LINE)
    between = (a + (b - a) * step // STRETCHES_PER_LINE for a, b in lines for step in steps)
    return sorted({*between, *points})


def _shares_at(weights: Sequence[Weight], position: Fraction | int) -> list[Fraction]:
    values = [weight_at(weight, position) for weight in weights]
    total = sum(values)
    return [value / total for value in values]


def _rounded(shares: Sequence[Fraction]) -> list[Fraction]:
    """To one denominator, so that sums over many stretches stay short. They still add up to 1."""
    sums = [Fraction(round(total * 2**40), 2**40) for total in itertools.accumulate(shares)]
    return [after - before for before, after in itertools.pairwise([Fraction(0), *sums])]


class _Cycle:
    """A range of rows, in one fresh shuffle after another, or as written if there is no seed."""

    def __init__(self, start: int, size: int, seed: int | None) -> None:
        self._start = start
        self._size = size
        self._seed = seed
        self._latest: tuple[int, npt.NDArray[np.uint32]] | None = None

    def index_at(self, draw: int) -> int:
        epoch, place = divmod(draw, self._size)
        if self._seed is None:
            return self._start + place
        latest = self._latest
        if latest is None or latest[0] != epoch:
            shuffle = np.arange(self._size, dtype=np.uint32)
            # NumPy keeps RandomState's stream the same in every version, but not Generator's.
            bits = np.random.PCG64(derive_seed(self._seed, epoch))
            np.random.RandomState(bits).shuffle(shuffle)
            latest = self._latest = epoch, shuffle
        return self._start + int(latest[1][place])
