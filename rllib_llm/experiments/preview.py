"""What `rllib-llm check --sample` shows: a few groups from the untrained model, and their signs."""

import itertools
from collections.abc import Iterator, Sequence

from rllib_llm.algorithms.config import TextAlgorithmConfig
from rllib_llm.experiments.finding import Finding
from rllib_llm.experiments.scoring import play_here, sampling_config
from rllib_llm.reporting.formats import counted, format_value
from rllib_llm.reporting.hints import HintWatcher
from rllib_llm.reporting.text import abridged
from rllib_llm.rollout.evidence import evidence_metrics
from rllib_llm.rollout.records import reference_text
from rllib_llm.task.prompt_source import PromptSource
from rllib_llm.task.task import Task
from rllib_llm.training.metrics import episodes_of, rollout_metrics, spread
from rllib_llm.trajectory import Episode, Group

_TEXT_CHARS = 160
_ENDINGS = {"length": "cut off", "max_turns": "out of turns", "timeout": "timed out"}


def preview(config: TextAlgorithmConfig, task: Task, num_groups: int) -> Iterator[Finding]:
    """Plays the prompts that a run would begin with."""
    prompts = list(itertools.islice(PromptSource(task, config.resolved).draw(), num_groups))
    groups = play_here(sampling_config(config), task, "train", prompts)
    for number, group in enumerate(groups, 1):
        yield Finding(f"Group {number}", "\n".join(_lines_of(group)))
    yield from _verdict(groups, config)


def _lines_of(group: Group) -> Iterator[str]:
    first = group.episodes[0]
    asked = first.messages[: first.num_prompt_messages]
    question = str(asked[-1]["content"]) if asked else ""
    yield f"{abridged(question, _TEXT_CHARS)}  ({abridged(group.row.location, _TEXT_CHARS)})"
    if (reference := reference_text(group.row.answer)) is not None:
        yield f"reference  {abridged(reference, _TEXT_CHARS)}"
    for episode in sorted(group.episodes, key=lambda e: (e.score is None, -(e.score or 0))):
        yield f"{format_value(episode.score):>9}  {_reply_of(episode)}"


def _reply_of(episode: Episode) -> str:
    remarks = [counted(len(episode.replies), "turn")] * (len(episode.replies) > 1)
    remarks += [_ENDINGS[episode.finish_reason]] if episode.finish_reason in _ENDINGS else []
    remarks += ["failed"] * bool(episode.error)
    reply = abridged("".join(episode.replies[-1:]), _TEXT_CHARS)
    return f"{reply}  ({', '.join(remarks)})" if remarks else reply


def _verdict(groups: Sequence[Group], config: TextAlgorithmConfig) -> Iterator[Finding]:
    episodes = episodes_of(groups)
    values = {
        **rollout_metrics(groups, groups, weight_version=0),
        **spread("critic/score", [e.score for e in episodes if e.score is not None]),
        **evidence_metrics(groups),
    }
    shares = {
        "of groups tie": values["rollout/tied_group_ratio"],
        "of replies are cut off": values["response_length/clip_ratio"],
        "hold the reference": values["rollout/answer_found_ratio"],
    }
    said = [f"{share:.0%} {what}" for what, share in shares.items() if share >= 0]
    score = format_value(values["rollout/unfiltered_score/mean"])
    yield Finding(
        "Sampled", f"{counted(len(groups), 'group')}: mean score {score}; {', '.join(said)}"
    )
    if errors := [episode.error for episode in episodes if episode.error]:
        is_fatal = len(errors) > config.resolved.max_failure_ratio * len(episodes)
        text = f"{len(errors)} of {len(episodes)} episodes failed. The first:\n{errors[0]}"
        yield Finding("problem" if is_fatal else "warning", text)
        return
    for hint in HintWatcher(num_results=1).update(values, vars(config.resolved)):
        yield Finding("warning", str(hint))
