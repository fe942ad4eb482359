"""What the replies themselves say about a reward: whether it pays for answers, or for length."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rllib_llm.data.schema import reference_answer
from rllib_llm.trajectory import Episode, Group, Row, scores_tie

# A sample is enough for a share, and keeps the cost the same for any batch.
MAX_GROUPS = 64
MAX_EPISODES = 64
MAX_COLUMNS = 32
MAX_COLUMN_CHARS = 2000
# A long reply holds a short answer by chance, so only its ending counts.
ENDING_CHARS = 160
MIN_PAIRS = 10
ALWAYS = 0.97
MIN_SHARE_IN_REPLIES = 0.15
_ANSWER_LIKE = re.compile(r"(?i)answer|solution|target|label|gold|truth|result|output|expected")


@dataclass(frozen=True)
class Attempt:
    """An episode as the evidence needs it, from a live run or from a rollout file."""

    reply: str
    score: float
    """Without the length penalty, which is meant to follow length."""
    is_cut_off: bool
    num_turns: int


@dataclass(frozen=True)
class AttemptGroup:
    """The attempts at one prompt."""

    attempts: Sequence[Attempt]
    references: Sequence[str]
    prompt: str = ""
    other_columns: Mapping[str, Any] = field(default_factory=dict)


def references_of(answer: Any) -> list[str]:
    """The texts that a right reply may hold. A test suite or another structure has none."""
    values = answer if isinstance(answer, list | tuple) else [answer]
    plain = (reference_answer(v) for v in values if isinstance(v, str | int | float))
    texts = (str(value).strip() for value in plain if value is not None)
    return [re.sub(r"(?<=\d)\.0$", "", text) for text in texts if text]


def ends_with_one_of(reply: str, references: Iterable[str]) -> bool:
    """Whether a reference stands near the end of the reply, and not inside a word or a number."""
    for reference in references:
        # The choice "A" is not the word "a".
        fold = str.casefold if len(reference) > 1 else str
        ending, wanted = fold(reply[-ENDING_CHARS - len(reference) :]), fold(reference)
        start = r"(?<![a-zA-Z\d])" + r"(?<!-)(?<!\d[.,])" * wanted[0].isdigit()
        if wanted in ending and re.search(
            rf"{start}{re.escape(wanted)}(?![a-zA-Z\d]|[.,]\d)", ending
        ):
            return True
    return False


def evidence_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    played = [_attempts_of(group) for group in groups[:MAX_GROUPS]]
    found, unpaid = answer_shares(played)
    return {
        "rollout/answer_found_ratio": found,
        "rollout/answer_unpaid_ratio": unpaid,
        "rollout/length_preference": length_preference(played),
        "rollout/likelier_answer_key": likelier_answer_key(played, found),
    }


def answer_shares(groups: Sequence[AttemptGroup]) -> tuple[float, float]:
    """The shares of replies that hold their reference, and that do so but gain nothing by it."""
    scores: dict[bool, list[float]] = {True: [], False: []}
    for group in groups:
        for attempt in group.attempts if group.references else ():
            scores[ends_with_one_of(attempt.reply, group.references)].append(attempt.score)
    if not (total := len(scores[True]) + len(scores[False])):
        return math.nan, math.nan
    floor = max(0.0, min(scores[False], default=0.0))
    return len(scores[True]) / total, sum(score <= floor for score in scores[True]) / total


def length_preference(groups: Sequence[AttemptGroup]) -> float:
    """From -1, where the shorter of two replies always scores more, to 1, where the longer does.

    Right replies often have a length of their own. So the figure is also taken among the replies
    that lack the reference, or else the top score, and the smaller of the two counts.
    """

    def is_wrong(group: AttemptGroup, attempt: Attempt) -> bool:
        if not group.references:
            return attempt.score < max(other.score for other in group.attempts)
        reply = attempt.reply.casefold()
        return not any(reference.casefold() in reply for reference in group.references)

    # Two cut-off replies have as many tokens, and differ in length only by their characters.
    among_wrong = _preference(groups, is_wrong, at_the_limit=True)
    counts_characters = abs(among_wrong) >= ALWAYS
    if not counts_characters:
        among_wrong = _preference(groups, is_wrong, at_the_limit=False)
    if math.isnan(among_wrong):
        return math.nan
    overall = _preference(groups, lambda *_: True, at_the_limit=counts_characters)
    return min(overall, among_wrong, key=abs) if overall * among_wrong > 0 else 0.0


def likelier_answer_key(groups: Sequence[AttemptGroup], found: float) -> str:
    """The column that replies hold far more often than their reference, if there is one."""
    if found >= MIN_SHARE_IN_REPLIES:
        return ""
    hits: Counter[str] = Counter()
    for group in groups:
        for name, value in group.other_columns.items():
            texts = references_of(value)
            replies = [attempt.reply for attempt in group.attempts]
            # Replies repeat their prompt, so a part of it counts only if it is most of the reply.
            if any(text in group.prompt for text in texts) and not _ANSWER_LIKE.search(name):
                replies = [reply for reply in replies if len(reply) < 2 * len(texts[0])]
            hits[name] += sum(ends_with_one_of(reply, texts) for reply in replies)
    total = sum(len(group.attempts) for group in groups)
    least = total * max(MIN_SHARE_IN_REPLIES, 0.0 if math.isnan(found) else 4 * found)
    names = [name for name, count in hits.most_common() if count >= least > 0]
    return next(filter(_ANSWER_LIKE.search, names), names[0]) if names else ""


def _preference(
    groups: Sequence[AttemptGroup],
    counts: Callable[[AttemptGroup, Attempt], bool],
    at_the_limit: bool,
) -> float:
    """Goodman and Kruskal's gamma, over the pairs of a group that took as many turns.

    `at_the_limit` lets in the pairs of which both were cut off.
    """
    every_pair, same_ending = [np.empty(0)], [np.empty(0)]
    for group in groups:
        chosen = [attempt for attempt in group.attempts if counts(group, attempt)]
        table = [(len(a.reply), a.score, a.is_cut_off, a.num_turns) for a in chosen]
        length, score, is_cut_off, turns = np.array(table, float).reshape(-1, 4).T
        low, high = np.triu_indices(len(chosen), 1)
        signs = np.sign(length[high] - length[low]) * np.sign(score[high] - score[low])
        pair = np.sort([score[low], score[high]], axis=0)
        is_decided = (signs != 0) & ~scores_tie(*pair) & (turns[low] == turns[high])
        is_decided &= at_the_limit | (is_cut_off[low] + is_cut_off[high] < 2)
        every_pair.append(signs[is_decided])
        same_ending.append(signs[is_decided & (is_cut_off[low] == is_cut_off[high])])
    signs = np.concatenate(every_pair)
    # A reply that was cut off loses for a good reason.
    signs = signs if signs.sum() > 0 else np.concatenate(same_ending)
    return float(signs.mean()) if len(signs) >= MIN_PAIRS else math.nan


def _attempts_of(group: Group) -> AttemptGroup:
    episodes = group.episodes[:MAX_EPISODES]
    attempts = [attempt for episode in episodes if (attempt := _attempt_of(episode))]
    prompt = episodes[0].prompt_text if episodes else ""
    return AttemptGroup(
        attempts, references_of(group.row.answer), prompt, _other_columns(group.row)
    )


def _attempt_of(episode: Episode) -> Attempt | None:
    if episode.task_score is None or episode.error or not (replies := episode.replies):
        return None
    return Attempt(replies[-1], episode.task_score, episode.finish_reason == "length", len(replies))


def _other_columns(row: Row) -> dict[str, Any]:
    short = (
        (str(name), value)
        for name, value in row.columns.items()
        if isinstance(value, str | int | float) and len(str(value)) <= MAX_COLUMN_CHARS
    )
    known = (row.prompt, row.source)
    others = [(name, value) for name, value in short if value not in known]
    return dict(others[:MAX_COLUMNS])
