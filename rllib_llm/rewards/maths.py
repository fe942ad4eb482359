"""The reward for maths problems. math-verify extracts and compares; we refuse its false matches."""

import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rllib_llm.rewards.final_answer import conclusion
from rllib_llm.rewards.replies import Text, accepted_answers, final_reply, last_question, one_each

_LIMIT_S = 5
_WORDS = re.compile(r"(?![^aeiou]{2}$)[^\W\d_]{2,}(?:[ ,'-]+[^\W\d_]+)*")  # "xy" is a product.
_CLOCK_OR_DATE = re.compile(r"\d:[0-5]\d\b|\d{4}-\d\d-\d\d|\d/\d\d?/\d{4}")
_SUFFIXES = (r"\d\}?_\{?\(?(\d+)", r"\d:\d\d\W*([ap])\.?m\b")  # A base; morning or afternoon.
_POWER_OF_TEN_OR_EULER = re.compile(r"(?<=\d)e(?=[-+]\d)")
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_RATIONAL = re.compile(r"-?(?:[\d,.]+(?:/\d+)?|\\frac\{\d+\}\{\d+\})")
_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*\xd7]|\\times|\\cdot)\s*[-({\d\\]")
_DIVISION = re.compile(r"[/\xf7]|\\div|frac")


def math_answer(
    completions: Sequence[Text], answer: Any, *, prompts: Sequence[Text] | str = "", **_: Any
) -> list[float | None]:
    """1 where the reply's final answer equals the reference, which may be a worked solution."""
    scores: list[float | None] = []
    columns = one_each(answer, completions, "answer"), one_each(prompts, completions, "prompts")
    for completion, given, prompt in zip(completions, *columns, strict=True):
        references = accepted_answers(given)
        # "3,5" is a list in one dataset and a decimal in another.
        references += [r.replace(",", ".") for r in references if re.fullmatch(r"-?\d+,\d\d?", r)]
        reply, asked = final_reply(completion), _numbers_in(last_question(prompt))
        is_right = any(_is_right_in_some_reading(each, reply, asked) for each in references)
        scores.append(float(is_right) if references else None)
    return scores


def _is_right_in_some_reading(reference: str, reply: str, asked: set[str]) -> bool:
    """The text 2e-2 is 0.02 in a table of numbers, and 2(e - 1) in calculus."""
    if _is_right(conclusion(reference), conclusion(reply), asked):
        return True
    parted = [_POWER_OF_TEN_OR_EULER.sub("e ", text) for text in (reference, reply)]
    if parted == [reference, reply]:
        return False
    return _is_right(conclusion(parted[0]), conclusion(parted[1]), asked, needs_e=True)


def _is_right(reference: str, reply: str, asked: set[str], *, needs_e: bool = False) -> bool:
    import math_verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # The library's time limit is an alarm signal, which only the main thread can set.
    limit_s = _LIMIT_S if threading.current_thread() is threading.main_thread() else None
    latex = math_verify.LatexExtractionConfig(boxed_match_priority=0)
    # Taking off units also takes the end off "north east" and "4:30 pm".
    verbatim = replace(latex, normalization_config=replace(latex.normalization_config, units=False))

    def extract(text: str, config: Any) -> list[Any]:
        targets = [config] if r"\boxed" in text else [config, math_verify.ExprExtractionConfig()]
        # Unless it raises, the library logs the whole reply when it runs out of time.
        return math_verify.parse(text, targets, "first_match", "first_match", limit_s, True) or [""]

    try:
        expected, said = (_plain(str(extract(text, verbatim)[-1])) for text in (reference, reply))
        if needs_e and not re.search(r"(?<![a-z\\])e\b", expected):
            return False  # Of a power of ten in prose, only the exponent would be compared.
        if _repeats_the_question(expected, said, asked):
            return False
        if (verdict := _compare_as_written(expected, said)) is not None:
            return verdict
        gold, target = extract(reference, latex), extract(reply, latex)
        zeros = timeout(limit_s)(_leading_zeros)([gold[0], target[0]])
        places = min(max(map(len, re.findall(r"\.(\d+)", t)), default=0) for t in (expected, said))
        return math_verify.verify(
            gold,
            target,
            float_rounding=max(6, zeros + 4, min(places, 12)),
            numeric_precision=15 + zeros,
            timeout_seconds=limit_s,
        )
    except (Exception, TimeoutException):  # A model can write what sympy cannot read or work out.
        return False


def _plain(latex: str) -> str:
    return re.sub(r"\\(?:text|mbox)\s*\{([^{}]*)\}", r"\1", latex).strip()


def _numbers_in(text: str) -> set[str]:
    return {number.replace(",", "") for number in _NUMBER.findall(text)}


def _repeats_the_question(expected: str, said: str, asked: set[str]) -> bool:
    """The library would work out "12 * 34" for a model that was asked to do just that."""
    if not _RATIONAL.fullmatch(expected):
        return False
    result, is_whole = said.rpartition("=")[2], not re.search(r"[./{]", expected)
    # A fraction or a power of ten is a way to write a number, and no unfinished sum.
    is_unfinished = _OPERATION.search(result) or (is_whole and _DIVISION.search(result))
    return bool(is_unfinished) and "^" not in result and _numbers_in(result) <= asked


def _compare_as_written(expected: str, said: str) -> bool | None:
    """Decides what the library would take for arithmetic, and gives None for the rest."""
    if not said or said == expected:
        return bool(said)
    both = expected.casefold(), said.casefold()
    if _WORDS.fullmatch(both[0]):  # As a product of letters, a word would equal its anagrams.
        ours, theirs = (sorted(re.sub(r"[^\w,]", "", text).split(",")) for text in both)
        return ours == theirs
    for suffix in _SUFFIXES:
        ours, theirs = (sorted(set(re.findall(suffix, text))) for text in both)
        if ours and theirs and ours != theirs:
            return False
    if any(map(_CLOCK_OR_DATE.search, both)):
        ours, theirs = (re.findall(r"(-?)0*(\d+)", text.rpartition("=")[2]) for text in both)
        return ours == theirs and (all(":" in text for text in both) or None)
    return None


def _leading_zeros(values: list[Any]) -> int:
    """The zeros after the point in the smallest number, which rounding must get past."""
    import sympy

    parts = (part for value in values for part in sympy.preorder_traversal(value))
    sizes = (abs(p.evalf(3)) for p in parts if isinstance(p, sympy.Expr) and p.is_number)
    return max((int(-sympy.log(s, 10)) for s in sizes if s.is_Float and 0 < s < 1), default=0)
