"""The episodes of a rollout file, as far as an explanation needs them."""

from dataclasses import dataclass
from pathlib import Path

from rllib_llm.reporting.logs.rollout_files import Row, from_json, grouped, question_of, read_rows
from rllib_llm.rollout.evidence import Attempt, AttemptGroup, references_of

LENGTH_PENALTY, ENV = "(length penalty)", "(env)"
_COLUMNS = (
    *("group_id", "episode_id", "row_location", "prompt", "messages", "reference", "completion"),
    *("score", "length_penalty", "advantage", "finish_reason", "reward_parts", "turn_rewards"),
    "error",
)


@dataclass(frozen=True)
class Played:
    """One episode."""

    reply: str
    """The replies of all its turns."""
    score: float | None
    advantage: float
    """0 if it was not trained on."""
    is_cut_off: bool
    has_failed: bool
    num_turns: int
    parts: dict[str, float]
    """Each reward before its weight, with what the env paid and the length penalty."""


@dataclass(frozen=True)
class PlayedGroup:
    """The episodes of one prompt."""

    location: str
    question: str
    reference: str | None
    episodes: list[Played]

    @property
    def push(self) -> float:
        return sum(abs(episode.advantage) for episode in self.episodes)

    @property
    def references(self) -> list[str]:
        return references_of(from_json(self.reference, list) or self.reference)

    def as_evidence(self) -> AttemptGroup:
        attempts = [
            Attempt(e.reply, e.score - e.parts.get(LENGTH_PENALTY, 0.0), e.is_cut_off, e.num_turns)
            for e in self.episodes
            if e.score is not None and not e.has_failed
        ]
        return AttemptGroup(attempts, self.references)


def read_groups(file: Path) -> list[PlayedGroup]:
    return [
        PlayedGroup(
            str(rows[0]["row_location"] or f"group {group_id}"),
            question_of(rows[0]),
            rows[0]["reference"],
            [_played(row) for row in rows],
        )
        for group_id, rows in grouped(read_rows(file, _COLUMNS)).items()
    ]


def _played(row: Row) -> Played:
    turn_rewards = row["turn_rewards"] or []
    given = from_json(row["reward_parts"], dict)
    parts = {name: value for name, value in given.items() if isinstance(value, int | float)}
    parts |= {ENV: sum(turn_rewards), LENGTH_PENALTY: row["length_penalty"] or 0.0}
    return Played(
        row["completion"] or "",
        row["score"],
        row["advantage"] or 0.0,
        row["finish_reason"] == "length",
        bool(row["error"]),
        len(turn_rewards),
        parts,
    )
