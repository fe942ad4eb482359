import math
import random

import pytest

from rllib_llm.rollout.evidence import (
    Attempt,
    AttemptGroup,
    answer_shares,
    ends_with_one_of,
    length_preference,
    likelier_answer_key,
    references_of,
)


@pytest.mark.parametrize(
    ("reply", "answer", "holds"),
    [
        ("So it is 18.", 18, True),
        ("So it is 18", 18.0, True),
        ("So it is 18", "9 * 2 = 18\n#### 18", True),
        ("it is PARIS!", ["Rome", "Paris"], True),
        ("答案是北京。", "北京", True),
        ("a (b+ c", "(b+", True),
        ("So it is 180.", 18, False),
        ("So it is 18.5", 18, False),
        ("So it is 2,018", "018", False),
        ("It is -5", 5, False),
        ("It is -5", -5, True),
        ("A hard one: C", "C", True),
        ("This is a hard one: C", "A", False),
        ("Parisian", "Paris", False),
        ("18, or wait. " + "Let me think. " * 20, 18, False),
        ("anything", "", False),
        ("{'a': 1}", {"a": 1}, False),
    ],
)
def test_a_reply_holds_its_reference_as_a_whole_and_near_its_end(reply, answer, holds):
    assert ends_with_one_of(reply, references_of(answer)) == holds


def groups_scored_by(reward, cut_off=lambda reply: False):
    rng = random.Random(0)

    def attempt():
        reply = "x" * rng.randint(1, 50) + rng.choice([" 7", " 8"])
        return Attempt(reply, reward(reply, rng), cut_off(reply), 1)

    return [AttemptGroup([attempt() for _ in range(8)], ["7"]) for _ in range(16)]


def test_only_a_reward_that_length_alone_can_win_prefers_a_length():
    def preference(*arguments):
        return length_preference(groups_scored_by(*arguments))

    assert preference(lambda reply, _: len(reply)) == 1
    assert preference(lambda reply, _: -len(reply)) == -1
    assert abs(preference(lambda _, rng: rng.random())) < 0.2
    assert math.isnan(preference(lambda reply, _: ("7" in reply) / len(reply)))
    assert abs(preference(lambda reply, _: ("7" in reply) - len(reply) / 1000)) < 0.6
    assert math.isnan(preference(lambda reply, _: len(reply) < 30, lambda reply: len(reply) >= 30))


def test_among_cut_off_replies_only_a_count_of_characters_prefers_a_length():
    def preference(noise, is_cut_off):
        groups = groups_scored_by(lambda r, rng: len(r) + rng.gauss(0, noise), lambda _: is_cut_off)
        return length_preference(groups)

    assert preference(0, is_cut_off=True) == 1
    assert preference(4, is_cut_off=False) > 0.7
    assert math.isnan(preference(4, is_cut_off=True))


def test_a_column_is_a_likelier_answer_unless_replies_only_repeat_it_from_the_prompt():
    def key(prompt, **columns):
        attempts = [Attempt("12 times 34 is 408", 0.0, False, 1)] * 4
        return likelier_answer_key([AttemptGroup(attempts, ["row-1"], prompt, columns)], found=0.0)

    assert key("12 times 34?", a=12, b=34, product=408) == "product"
    assert key("12 times 34?", a=12, b=34) == ""
    assert key("Repeat: 12 times 34 is 408", line="12 times 34 is 408") == "line"
    assert key("Which of 408 and 407?", first=408, gold=408) == "gold"


def test_an_answer_is_unpaid_if_it_scores_no_more_than_a_reply_without_it():
    def shares(right, wrong):
        attempts = [Attempt("7", right, False, 1), Attempt("8", wrong, False, 1)]
        return answer_shares([AttemptGroup(attempts, ["7"])])

    assert shares(0, 0) == shares(0.1, 0.1) == shares(-1, -1) == (0.5, 0.5)
    assert shares(1, 0) == shares(1.1, 0.1) == shares(1, -1) == (0.5, 0)
