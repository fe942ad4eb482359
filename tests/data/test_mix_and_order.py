from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_llm.data.order import PromptOrder
from rllib_llm.data.prompts import Part, load_prompts
from tests.data.helpers import jsonl, refusal


def rows(count):
    return [{"prompt": str(n)} for n in range(count)]


def mix(sizes, weights):
    parts = [{"dataset": rows(n), "weight": w} for n, w in zip(sizes, weights, strict=True)]
    return load_prompts({"mix": parts})


def draws(prompts, count, seed=0):
    return list(map(PromptOrder(prompts, seed).index_at, range(count)))


def test_each_part_has_its_own_reward_and_keys(write):
    path = write("sums.jsonl", jsonl([{"q": "a", "gold": "1"}] * 2))
    second = {"dataset": [{"text": "b"}], "name": "own", "prompt_key": "text"}
    first = {"dataset": path, "weight": 2, "reward": [len], "reward_weights": [3]}
    prompts = load_prompts({"mix": [{**first, "answer_key": "gold"}, second]}, prompt_key="q")
    assert prompts.parts == [
        Part("sums", 0, 2, 2.0, [len], [3], ["q", "gold"], True),
        Part("own", 2, 1, 1.0, None, None, ["text"], False),
    ]
    last = prompts[2]
    assert (last.index, last.part, last.source, last.location) == (2, 1, "own", "own row 1")


def test_parts_without_names_get_distinct_ones():
    assert mix([1, 1], [1, 1]).source_names == ["dataset", "dataset_2"]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([], "lists its parts"),
        ([{"dataset": rows(1), "wieght": 1}], "Did you mean 'weight'?"),
        ([{"weight": 1}], "Part 1 of the mix has no 'dataset'"),
        ([{"dataset": rows(1), "weight": -1}], "has the weight -1"),
        ([{"dataset": rows(1), "weight": float("nan")}], "has the weight nan"),
        ([{"dataset": rows(1), "weight": "lots"}], "has the weight 'lots'"),
        ([{"dataset": rows(1), "weight": 0}], "Every weight in the mix is 0"),
        ([{"dataset": rows(1), "weight": []}], "A schedule is [prompts drawn, weight] pairs"),
        ([{"dataset": rows(1), "weight": [0, 1]}], "A schedule is"),
        ([{"dataset": rows(1), "weight": [[5, 1]]}], "A schedule is"),
        ([{"dataset": rows(1), "weight": [[0, 1], [0, 2]]}], "A schedule is"),
        ([{"dataset": rows(1), "weight": [[0, 1], [0.5, 2]]}], "A schedule is"),
        ([{"dataset": rows(1), "weight": [[0, 1], [9, -1]]}], "A schedule is"),
        ([{"dataset": rows(1), "weight": [[0, 1], ["1e3", 0]]}], "is 0 after 1,000 prompts"),
        ([{"dataset": rows(1), "name": "a"}] * 2, "Two parts of the mix are named 'a'"),
        ([{"dataset": {"mix": []}}], "is a mix itself"),
        ([{"dataset": rows(1)}, {"dataset": [], "name": "b"}], "b has no rows"),
    ],
)
def test_broken_mixes(parts, cause):
    assert cause in refusal({"mix": parts})


def test_each_epoch_is_a_fresh_shuffle_of_every_row():
    prompts = load_prompts(rows(30))
    order = draws(prompts, 60)
    assert sorted(order[:30]) == sorted(order[30:]) == list(range(30))
    assert len({tuple(o) for o in (order[:30], order[30:], draws(prompts, 30, 1), range(30))}) == 4
    assert PromptOrder(prompts, 0).epochs_at(45) == 1.5


def test_a_mix_without_weights_is_a_concatenation():
    assert draws(mix([3, 7], [None, None]), 25) == draws(load_prompts(rows(10)), 25)


def test_the_order_never_changes_since_checkpoints_depend_on_it():
    assert draws(load_prompts(rows(5)), 10) == [1, 3, 4, 0, 2, 4, 1, 3, 0, 2]
    assert draws(mix([2, 3], [2, 1]), 10) == [1, 3, 0, 0, 2, 1, 1, 4, 0, 1]


def test_only_the_ratio_of_weights_matters():
    assert draws(mix([4, 5], [0.1, 0.3]), 50) == draws(mix([4, 5], [1, 3]), 50)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), min_size=1, max_size=5))
def test_weights_hold_at_every_position_and_each_part_cycles(parts):
    sizes, weights = zip((3, 1), *parts, strict=True)
    prompts = mix(sizes, weights)
    order = draws(prompts, 60)
    owner = [row.part for row in prompts]
    counts = Counter()
    for position, index in enumerate(order, 1):
        counts[owner[index]] += 1
        for part, weight in enumerate(weights):
            share = Fraction(weight, sum(weights))
            assert abs(counts[part] - position * share) <= (1 + share * (len(weights) - 2)) / 2
            assert weight or not counts[part]
    for number, part in enumerate(prompts.parts):
        own = [index for index in order if owner[index] == number]
        cycles = [own[start : start + part.size] for start in range(0, len(own), part.size)]
        assert all(len(set(cycle)) == len(cycle) for cycle in cycles)


def test_a_position_alone_resumes_the_order():
    prompts = mix([3, 50], [1, 2])
    forwards, resumed = draws(prompts, 200), PromptOrder(prompts, 0)
    assert [resumed.index_at(position) for position in range(199, -1, -1)] == forwards[::-1]
    assert sum(resumed.index_at(3 * 10**15 + n) < 3 for n in range(30)) == 10


def test_a_weight_follows_its_schedule():
    prompts = mix([5, 5], [1, [[0, 0], [100, 0], [700, 3]]])
    second = np.array(draws(prompts, 900)) >= 5
    weight = np.interp(np.arange(900) + 0.5, [100, 700], [0, 3])
    assert np.abs(np.cumsum(second - weight / (1 + weight))).max() < 0.55
    assert not second[:100].any() and second[700:].sum() == 150
    far = PromptOrder(prompts, 0)
    assert sum(far.index_at(10**15 + n) >= 5 for n in range(40)) == 30


def test_a_flat_schedule_is_its_constant():
    assert draws(mix([4, 5], [[[0, 1], [20, 1]], 3]), 50) == draws(mix([4, 5], [1, 3]), 50)


@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), min_size=2, max_size=3))
def test_parts_that_pause_neither_skip_nor_repeat_a_row(schedules):
    schedules[0] = [w or int(not any(own)) for w, *own in zip(*schedules, strict=True)]
    points = [0, 4, 9, 16]
    prompts = mix([30] * len(schedules), [list(zip(points, s, strict=True)) for s in schedules])
    order = list(map(PromptOrder(prompts, 0, shuffle=False).index_at, range(30)))
    weights = np.array([np.interp(np.arange(30) + 0.5, points, own) for own in schedules])
    for part, owed in zip(prompts.parts, (weights / weights.sum(0)).sum(1), strict=True):
        own = [index - part.start for index in order if 0 <= index - part.start < 30]
        assert own == list(range(len(own))) and abs(len(own) - owed) <= 1
