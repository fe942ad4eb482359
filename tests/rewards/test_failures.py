import os
import re
import signal
import sys
import time

import pytest

from rllib_llm.errors import ConfigError, RewardError
from rllib_llm.rewards import pool
from rllib_llm.rewards.grader import Grader
from tests.rewards.helpers import grade, group, open_grader, scores


def make_fragile():
    """Nested, so that it travels by value and its worker need not import the tests."""

    def fragile(completions):
        for reply in completions:
            if reply == "hang":
                re.match(r"(a+)+$", "a" * 80 + "!")  # holds the interpreter's lock
            if reply == "crash":
                os._exit(7)
            if reply == "exit":
                sys.exit(1)
        return [float(reply) for reply in completions]

    return fragile


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("oops", r"Traceback.*in fragile.*ValueError"),
        ("exit", "SystemExit"),
        ("crash", "died with exit code 7"),
        ("hang", "did not finish in 0.5 s"),
        ("nan", "returned nan"),
        ("-inf", "returned -inf"),
    ],
)
def test_a_bad_completion_fails_alone_and_gains_nothing(reply, message):
    with open_grader(make_fragile(), timeout_s=0.5) as grader:
        grades = grader.submit(group(["1", reply, "-2"])).result()
        assert scores(grader.submit(group(["3"])).result()) == [3]
    assert scores(grades) == [1, -2, -2]
    assert [g.timed_out for g in grades] == [False, reply == "hang", False]
    assert (grades[0].error, grades[2].error, grades[1].parts) == (None, None, {"fragile": None})
    assert re.search(f"fragile failed on train.jsonl line 7.*{message}", grades[1].error, re.DOTALL)


@pytest.mark.parametrize(
    ("on_error", "replies", "expected"),
    [
        ("lowest", ["1", "x"], [1, 0]),
        ("lowest", ["x", "x"], [None, None]),
        ("drop", ["1", "x"], [1, None]),
        (-5, ["1", "x"], [1, -5]),
    ],
)
def test_on_error(on_error, replies, expected):
    assert scores(grade(make_fragile(), replies, on_error=on_error)) == expected


def test_on_error_can_raise():
    with pytest.raises(RewardError, match="could not convert"):
        grade(make_fragile(), ["1", "x"], on_error="raise")


def test_failing_does_not_shed_another_functions_penalty():
    rewards = [make_fragile(), lambda completions: [0, -3]]
    assert scores(grade(rewards, ["1", "x"])) == [1, -3]


def test_a_function_that_hangs_once_is_replaced_and_counted(tmp_path):
    def once(completions):
        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(600)
        return [1] * len(completions)

    grades = grade(once, "ab", timeout_s=0.5)
    assert (scores(grades), sum(g.timed_out for g in grades)) == ([1, 1], 1)


def test_a_function_that_always_hangs_is_not_waited_for_but_may_recover(monkeypatch):
    monkeypatch.setattr(pool, "_HOPELESS_STREAK", 2)
    with open_grader(make_fragile(), timeout_s=0.3) as grader:
        grades = grader.submit(group(["hang"] * 8)).result()
        assert ["not called" in g.error for g in grades] == [False] + [True] * 7
        assert scores(grader.submit(group(["1", "x", "2"])).result()) == [1, 0, 2]


def test_a_function_may_set_an_alarm_and_leave_it_set():
    def with_alarm(completions):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return [signal.alarm(100)]

    with open_grader(with_alarm) as grader:
        assert [grader.submit(group("a")).result()[0].score for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "settings", [{"on_error": "zero"}, {"on_error": float("nan")}, {"timeout_s": 0}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings)).removeprefix("on_")):
        Grader([], **settings)
