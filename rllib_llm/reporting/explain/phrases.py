"""The phrases that an update made more and less likely."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rllib_llm.reporting.explain.episodes import Played

MAX_WORDS = 3
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]{1,40}|[^\w\s]")


class Phrase(NamedTuple):
    """A phrase, with the replies that hold it."""

    text: str
    push: float
    """The sum of their advantages. Within a group, a phrase that every reply holds gets 0."""
    holders: frozenset[int]


def pushed_phrases(episodes: Sequence[Played], count: int) -> tuple[list[Phrase], list[Phrase]]:
    """Those that were pushed up most, and those that were pushed down most."""
    holders: defaultdict[str, list[int]] = defaultdict(list)
    for number, episode in enumerate(episodes):
        for text in set(_phrases_in(episode.reply)):
            holders[text].append(number)
    phrases = [
        Phrase(text, round(sum(episodes[n].advantage for n in numbers), 3), frozenset(numbers))
        for text, numbers in holders.items()
        if len(numbers) > 1
    ]
    return _strongest(phrases, 1, count), _strongest(phrases, -1, count)


def _phrases_in(reply: str) -> Iterator[str]:
    spans = [word.span() for word in _WORD.finditer(reply)]
    for length in range(MAX_WORDS):
        for (start, _), (_, end) in zip(spans, spans[length:], strict=False):
            yield reply[start:end]


def _strongest(phrases: Sequence[Phrase], sign: int, count: int) -> list[Phrase]:
    """Of phrases that occur together, the one that says most stands for all."""

    def rank(phrase: Phrase) -> tuple[float, int, str]:
        # Otherwise the commonest words would lead, by chance alone.
        return -sign * phrase.push / len(phrase.holders) ** 0.5, -len(phrase.text), phrase.text

    chosen: list[Phrase] = []
    for phrase in sorted((p for p in phrases if sign * p.push > 0.01), key=rank):
        if len(chosen) == count:
            break
        if not any(_say_the_same(phrase, other) for other in chosen):
            chosen.append(phrase)
    return chosen


def _say_the_same(one: Phrase, other: Phrase) -> bool:
    shared = len(one.holders & other.holders) / len(one.holders | other.holders)
    return shared > 0.8 or one.text in other.text or other.text in one.text
