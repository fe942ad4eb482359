"""Writes the explanation: groups, rewards, phrases, length, and the prompts of the whole run."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.text import Text

from rllib_llm.errors import DataError
from rllib_llm.reporting.explain.choice import first_warning, open_run, telling_iteration
from rllib_llm.reporting.explain.episodes import (
    ENV,
    LENGTH_PENALTY,
    Played,
    PlayedGroup,
    read_groups,
)
from rllib_llm.reporting.explain.phrases import pushed_phrases
from rllib_llm.reporting.explain.prompts import prompt_records
from rllib_llm.reporting.facts import mean
from rllib_llm.reporting.formats import counted, format_value
from rllib_llm.reporting.screen import paragraph
from rllib_llm.reporting.text import abridged, plain
from rllib_llm.rollout.evidence import answer_shares, ends_with_one_of

_GROUPS_SHOWN = 3
_PHRASES_SHOWN = 5
_PROMPTS_SHOWN = 3
# Counting the phrases of a whole batch of long replies would take minutes and gigabytes.
_CHARACTERS_FOR_PHRASES = 2_000_000
_CLEAR_CORRELATION = 0.3


def explain(path: str, iteration: int | None, width: int) -> list[Text]:
    run, files = open_run(path)
    reason = ""
    if iteration is None:
        wanted, reason = telling_iteration(run) or (max(files), "It is the last.")
        iteration = min(files, key=lambda number: abs(number - wanted))
        if iteration != wanted:
            reason = f"It is the nearest to {wanted} that has a rollout file."
    if iteration not in files:
        span = f"{min(files)} to {max(files)}"
        raise DataError(f"{path} has no rollouts of iteration {iteration}, but of {span}.")
    groups = sorted(read_groups(files[iteration]), key=lambda group: -group.push)
    lines = [Text.assemble((f"Iteration {iteration} of {max(files)}.", "bold"), f" {reason}")]
    if warning := first_warning(run):
        lines += paragraph("hint:", str(warning[1]), width, "yellow")
    passing = run.config.get("eval_pass_threshold") if run else None
    sections = {
        "Groups": _groups(groups, width),
        "Rewards": _rewards(groups),
        "Phrases": _phrases(groups),
        "Length": _length(groups),
        "Prompts, over the whole run": _prompts(files, passing, width),
    }
    for title, section in sections.items():
        if body := [Text(f"  {plain(line)}") for line in section]:
            lines += [Text(), Text(title, "bold"), *body]
    return lines


def _groups(groups: Sequence[PlayedGroup], width: int) -> Iterator[str]:
    pushing = sum(group.push > 0 for group in groups)
    score = format_value(mean([e.score for e in _episodes(groups) if e.score is not None]))
    yield f"{pushing} of {counted(len(groups), 'group')} moved the model. Mean score {score}."
    found, unpaid = answer_shares([group.as_evidence() for group in groups])
    if not math.isnan(found):
        yield f"{found:.0%} of replies hold the reference; {unpaid:.0%} hold it to no gain."
    for group in groups[:_GROUPS_SHOWN]:
        yield from ("", abridged(group.question, width - 4), f"  row        {group.location}")
        if group.reference is not None:
            yield f"  reference  {abridged(group.reference, width - 16)}"
        ranked = sorted(group.episodes, key=functools.partial(_rank, group), reverse=True)
        for episode in [ranked[0], *ranked[1:][-1:]] if group.push else ranked[:1]:
            label = "up" if episode.advantage > 0 else "down"
            push = f"{label} {episode.advantage:+.2f}" if episode.advantage else "no push"
            facts = f"(score {format_value(episode.score)}{', cut off' * episode.is_cut_off})"
            yield f"  {push:10} {abridged(episode.reply, width - 18 - len(facts))}  {facts}"


def _rank(group: PlayedGroup, episode: Played) -> tuple[float, bool]:
    """In a tied group, a reply that holds the reference says most about the grader."""
    return episode.advantage, ends_with_one_of(episode.reply, group.references)


def _rewards(groups: Sequence[PlayedGroup]) -> Iterator[str]:
    names = dict.fromkeys(name for episode in _episodes(groups) for name in episode.parts)
    for name in names:
        values = [episode.parts[name] for episode in _episodes(groups) if name in episode.parts]
        if name in (ENV, LENGTH_PENALTY) and not any(values):
            continue
        agreement = _correlation(groups, functools.partial(_part, name))
        if math.isnan(agreement):
            effect = "no push, since it told no replies of a group apart"
        else:
            effect = f"{_direction(agreement)} (correlation with advantage {agreement:+.2f})"
        yield f"{name}: mean {format_value(mean(values))}, {effect}"


def _phrases(groups: Sequence[PlayedGroup]) -> Iterator[str]:
    episodes, room = list[Played](), _CHARACTERS_FOR_PHRASES
    for group in (pushing := [group for group in groups if group.push]):
        if room > 0:
            episodes += group.episodes
            room -= sum(len(episode.reply) for episode in group.episodes)
    if len(episodes) < len(_episodes(pushing)):
        yield f"In the {len(episodes):,} replies of the groups that pushed most:"
    for label, phrases in zip(
        ("up", "down"), pushed_phrases(episodes, _PHRASES_SHOWN), strict=True
    ):
        for text, push, holders in phrases:
            quoted, each = f'"{plain(text)}"', push / len(holders)
            yield f"{label:4}  {quoted:32} in {len(holders)} replies, mean advantage {each:+.2f}"


def _length(groups: Sequence[PlayedGroup]) -> Iterator[str]:
    episodes = _episodes(groups)
    # Replies at the limit are as long as each other, whatever their tokens spell.
    longest = max((len(episode.reply) for episode in episodes), default=0)
    agreement = _correlation(groups, lambda e: longest if e.is_cut_off else len(e.reply))
    if abs(agreement) >= _CLEAR_CORRELATION:
        side = "Longer" if agreement > 0 else "Shorter"
        yield f"{side} replies were pushed up (correlation with advantage {agreement:+.2f})."
    elif not math.isnan(agreement):
        yield f"Advantage does not clearly follow length (correlation {agreement:+.2f})."
    share = f"{sum(episode.is_cut_off for episode in episodes)} of {len(episodes)} replies"
    agreement = _correlation(groups, lambda episode: episode.is_cut_off)
    if math.isnan(agreement):
        yield f"{share} were cut off."
    else:
        yield f"{share} were cut off, and that was {_direction(agreement)} ({agreement:+.2f})."


def _prompts(files: Mapping[int, Path], passing: object, width: int) -> Iterator[str]:
    if not (records := prompt_records(files)):
        return
    mark = passing if isinstance(passing, int | float) else 1.0
    if max(record.highest for record in records) >= mark:
        yield f"A reply succeeds if it scores {mark:g} or more (eval_pass_threshold)."
    else:
        lowest = min(0.0, *(record.lowest for record in records))
        yield f"No reply scores {mark:g}, so any score above {lowest:g} counts as a success."
        mark = math.nextafter(lowest, math.inf)
    if len(files) > 1 and len(records[0].iterations) == 1:
        yield "No prompt was drawn twice, so an early one met a weaker model than a late one."
    kinds = {
        "never": [record for record in records if record.highest < mark],
        "always": [record for record in records if record.lowest >= mark],
    }
    for label, chosen in kinds.items():
        yield f"{len(chosen):,} of {counted(len(records), 'prompt')} {label} succeed."
        for record in chosen[:_PROMPTS_SHOWN]:
            draws = counted(len(record.iterations), "draw")
            facts = f"({abridged(record.location, 40)}, {draws})"
            yield f"  {abridged(record.question(files), max(20, width - 7 - len(facts)))}  {facts}"


def _correlation(groups: Sequence[PlayedGroup], value: Callable[[Played], float | None]) -> float:
    """With advantage, within groups, since only the differences in a group move the model."""
    values, advantages = list[float](), list[float]()
    for group in groups:
        known = [(v, e.advantage) for e in group.episodes if (v := value(e)) is not None]
        if known and group.push:
            own, pushes = zip(*known, strict=True)
            values += _centred(own)
            advantages += _centred(pushes)
    is_defined = any(values) and any(advantages)
    return statistics.correlation(values, advantages) if is_defined else math.nan


def _centred(values: Sequence[float]) -> list[float]:
    centre = mean(values)
    return [round(value - centre, 9) for value in values]


def _part(name: str, episode: Played) -> float | None:
    return episode.parts.get(name)


def _direction(agreement: float) -> str:
    if abs(agreement) < _CLEAR_CORRELATION:
        return "hardly pushed"
    return "pushed up" if agreement > 0 else "pushed down"


def _episodes(groups: Sequence[PlayedGroup]) -> list[Played]:
    return [episode for group in groups for episode in group.episodes]
