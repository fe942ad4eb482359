"""The streaming schedule, against groups that finish, tie and get lost in any order."""

import itertools
import random
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.rollout.schedule import Schedule


def schedule_of(size, staleness, rounds=None):
    return Schedule(
        SimpleNamespace(
            num_unique_prompts_per_iter=size,
            max_staleness=staleness,
            dynamic_sampling=rounds is not None,
            max_sampling_rounds=rounds or 10,
        )
    )


def group(number, is_tied=False):
    return SimpleNamespace(group_id=number, is_tied=is_tied)


def ids(groups):
    return [each.group_id for each in groups]


@given(
    size=st.integers(1, 5),
    staleness=st.integers(1, 3),
    rounds=st.sampled_from([None, 1, 3]),
    tie_chance=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 999),
)
def test_each_group_is_trained_once_and_in_time(size, staleness, rounds, tie_chance, seed):
    schedule, rng = schedule_of(size, staleness, rounds), random.Random(seed)
    numbers, in_play, started_at = itertools.count(), {}, {}

    def go_on(version):
        for number in itertools.islice(numbers, schedule.room):
            schedule.start(number)
            in_play[number], started_at[number] = rng.paretovariate(0.5), version
        if not in_play:
            return False
        [number] = rng.choices(list(in_play), [1 / slowness for slowness in in_play.values()])
        del in_play[number]
        if rng.random() < 0.1:
            schedule.withdraw(number)
            del started_at[number]
        else:
            schedule.finish(group(number, rng.random() < tie_chance))
        return True

    for version in range(12):
        schedule.advance()
        while (batch := schedule.take()) is None:
            assert go_on(version), "Nothing is in play, so the batch would never come."
        assert all(version - started_at.pop(n) <= staleness for n in ids(batch.sampled))
        assert all(version - start < staleness for start in started_at.values())
        assert len(batch.kept) == size or (rounds and len(batch.sampled) >= rounds * size)
        assert len(batch.sampled) <= ((rounds or 1) + staleness) * size
        assert not (rounds and any(each.is_tied for each in batch.kept))
        for _ in range(rng.randrange(3 * size)):  # The learner trains.
            go_on(version)


def test_a_slow_group_is_overtaken_until_it_is_due_and_then_waited_for():
    schedule = schedule_of(size=2, staleness=1)
    assert schedule.room == 4
    for number in range(4):
        schedule.start(number)
    for number in (3, 2, 1):
        schedule.finish(group(number))
    assert ids(schedule.take().kept) == [1, 2] and schedule.room == 0
    schedule.advance()
    for number in (4, 5):
        schedule.start(number)
        schedule.finish(group(number))
    assert schedule.take() is None and schedule.room == 0
    schedule.finish(group(0))
    assert ids(schedule.take().kept) == [0, 3]
