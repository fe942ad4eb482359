"""What `rllib-llm check` shows of SFT's rows: their lengths, and which tokens are trained on."""

import itertools
from collections.abc import Iterator

import numpy as np

from rllib_llm.experiments.finding import Finding
from rllib_llm.task.supervised import SupervisedTask, longest_sequence
from rllib_llm.trajectory import Group

ROWS_MEASURED = 1000
CHARS_SHOWN = 600
"""Of one stretch of a row."""
STRETCHES_SHOWN = 16


def describe_rows(task: SupervisedTask) -> Iterator[Finding]:
    num_notes = len(task.notes)
    for first in itertools.islice(task.usable("train", range(len(task.prompts["train"]))), 1):
        yield from _stretches(task, first)
    for split, rows in task.prompts.items():
        indices = np.unique(np.linspace(0, len(rows) - 1, ROWS_MEASURED, dtype=int))
        text = f"{len(rows):,} rows"
        if episodes := [group.episodes[0] for group in task.usable(split, indices)]:
            lengths = list(map(longest_sequence, episodes))
            points = np.percentile(lengths, [50, 90, 99, 100], method="higher")
            text += "; tokens: median {:,}, 90% {:,}, 99% {:,}, longest {:,}".format(*points)
            text += f"; {np.mean([e.response_length for e in episodes]):,.0f} a row are trained on"
            text += f" (of {len(episodes):,} rows)" * (len(episodes) < len(rows))
        yield Finding("Train" if split == "train" else "Held out", text)
    yield Finding("Limits", f"{task.limits.max_episode_tokens:,} tokens for a row")
    yield from (Finding("warning", note) for note in task.notes[num_notes:])


def _stretches(task: SupervisedTask, group: Group) -> Iterator[Finding]:
    """As Python strings, so that white space at their borders can be seen."""
    [episode] = group.episodes
    text = f"{group.row.location}, of which {episode.response_length:,} tokens are trained on"
    if (count := len(episode.sequences)) > 1:
        text += f", in {count} sequences, since earlier turns are written otherwise later"
    yield Finding("Row", text)
    stretches = [
        Finding("  trained" if mask[0] else "  context", _shortened(task.chat.decode(ids.tolist())))
        for sequence in episode.sequences
        for borders in [np.flatnonzero(np.diff(sequence.loss_mask)) + 1]
        for ids, mask in zip(
            np.split(sequence.token_ids, borders),
            np.split(sequence.loss_mask, borders),
            strict=True,
        )
    ]
    yield from stretches[:STRETCHES_SHOWN]
    if more := len(stretches[STRETCHES_SHOWN:]):
        yield Finding("", f"[{more:,} more stretches]")


def _shortened(text: str) -> str:
    half, more = CHARS_SHOWN // 2, len(text) - CHARS_SHOWN
    return f"{text[:half]!r} [{more:,} characters] {text[-half:]!r}" if more > 0 else repr(text)
