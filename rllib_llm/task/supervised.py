"""SFT's task: the conversations to imitate, checked without the weights."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.config.settings import DEFAULTS
from rllib_llm.config.supervised import SELECTION_KEYS
from rllib_llm.data.best_episodes import RECORDED, Selection
from rllib_llm.errors import ConfigError, DataError
from rllib_llm.modeling.prefix_tree import common_prefix_length
from rllib_llm.rollout.demonstrations import Demonstrator, UnusableRowError
from rllib_llm.rollout.prompt_lengths import (
    MAX_CHECKED_AHEAD,
    MAX_CHECKED_WITH_PICTURES,
    TOKENS_PER_MESSAGE,
)
from rllib_llm.rollout.rollouts import GroupRequest
from rllib_llm.rollout.rules import Limits
from rllib_llm.task.base import BaseTask
from rllib_llm.trajectory import Episode, Group, Row

# Of the rows that may be checked ahead. The others are checked as they are drawn.
SAMPLED_SHARE = 0.05
_TOO_LONG = "more tokens than max_episode_tokens"


class SupervisedTask(BaseTask):
    """Turns rows into episodes, as if the model had played them, and drops those that it cannot."""

    def __init__(self, config: ResolvedConfig):
        selection = Selection(config.min_episode_score, config.best_episodes_per_group)
        super().__init__(config, supervised=selection)
        self._refuse_what_is_ignored()
        self._open_model()
        self._prepare_pictures()
        limit = self._episode_limit()
        self.limits = Limits(limit, limit, limit, max_turns=1)
        self._demonstrator = Demonstrator(self.chat, self.source.tokenizer, self._note)
        self._topics: set[str] = set()
        self._drawn: dict[int, Episode] = {}
        for split in self.prompts:
            self._check(split)

    @property
    def held_out_sources(self) -> list[str]:
        if "evaluation" not in self.prompts:
            raise ConfigError("There is nothing to evaluate on. Set eval_dataset.")
        return self.prompts["evaluation"].source_names

    def training_row(self, position: int) -> Row | None:
        assert self.order is not None
        row = self.prompts["train"][self.order.index_at(position)]
        if episode := self._episode_or_note("train", row):
            self._drawn[row.index] = episode
        return row if episode else None

    def demonstrations(self, drawn: Iterable[GroupRequest]) -> list[Group]:
        """Drawing a row has tokenised it, and that work is used here."""
        groups = [Group(it.group_id, it.row, [self._drawn[it.row.index]]) for it in drawn]
        self._drawn.clear()
        return groups

    def usable(self, split: str, indices: Iterable[int]) -> Iterator[Group]:
        for row in map(self.prompts[split].__getitem__, indices):
            if episode := self._episode_or_note(split, row):
                yield Group(row.index, row, [episode])

    def held_out(self) -> Iterator[Group]:
        rows = self.usable("evaluation", range(len(self.prompts["evaluation"])))
        return itertools.islice(rows, self._config.eval_num_prompts)

    def longest(self, candidates: int) -> tuple[int, int] | None:
        bounds = self._upper_bounds("train")
        largest = self.usable("train", np.argsort(-bounds, kind="stable")[:candidates])
        sequences = [s.token_ids for group in largest for s in group.episodes[0].sequences]
        if len(sequences) < min(candidates, len(bounds)):  # Others may come close to the limit.
            return None
        shared = min(common_prefix_length(sequences[0], other) for other in sequences)
        return shared, max(map(len, sequences))

    def _episode(self, row: Row) -> Episode:
        try:
            episode = self._demonstrator.episode(row)
        except DataError as error:
            raise DataError(f"{row.location}: {error}") from error
        length, limit = longest_sequence(episode), self.limits.max_episode_tokens
        if length > limit:
            size = f"{length:,} tokens, and the limit is {limit:,}"
            if self._config.on_long_prompt == "error":
                raise DataError(f"{row.location} has {size}. Raise max_episode_tokens.")
            raise UnusableRowError(_TOO_LONG, size)
        return episode

    def _episode_or_note(self, split: str, row: Row) -> Episode | None:
        try:
            return self._episode(row)
        except UnusableRowError as cause:
            text = f"Rows with {cause.kind} are dropped: {row.location} has {cause.detail}."
            self._note(text, topic=split + cause.kind)
            return None

    def _note(self, text: str, topic: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.notes.append(text)

    def _upper_bounds(self, split: str) -> np.ndarray:
        """A token is at least one byte, but only the processor knows a picture's tokens."""
        sizes, num_messages = self.prompts[split].prompt_sizes()
        bounds = (sizes + TOKENS_PER_MESSAGE * num_messages).astype(np.int64)
        pixels = self.prompts[split].picture_pixels()
        bounds[list(pixels)] += self.limits.max_episode_tokens + np.array([*pixels.values()], int)
        return bounds

    def _check(self, split: str) -> None:
        """Tries each sequence of roles, the rows that may be too long, and a sample of the rest."""
        rows, bounds = self.prompts[split], self._upper_bounds(split)
        most = MAX_CHECKED_WITH_PICTURES if rows.picture_pixels() else MAX_CHECKED_AHEAD
        sampled = int(most * SAMPLED_SHARE)
        # Only an error is worth a long search, since it would otherwise end the run half way.
        must_fit = self._config.on_long_prompt == "error"
        largest = np.argsort(-bounds, kind="stable")[: most if must_fit else sampled]
        # The system prompt and the tools come on top of a row's messages.
        header = max(self._prefix_lengths(split), default=0)
        indices = {
            *largest[bounds[largest] + header > self.limits.max_episode_tokens].tolist(),
            *np.linspace(0, len(rows) - 1, sampled, dtype=int).tolist(),
            *(row.index for row in rows.one_of_each_form()),
        }
        dropped: dict[str, list[str]] = {}
        for row in map(rows.__getitem__, sorted(indices)):
            try:
                self._episode(row)
            except UnusableRowError as cause:
                dropped.setdefault(cause.kind, []).append(f"{row.location} has {cause.detail}")
        if sum(map(len, dropped.values())) == len(indices):
            examples = "; ".join(found[0] for found in dropped.values())
            remedy = "Raise max_episode_tokens." if _TOO_LONG in dropped else "Mend the rows."
            raise DataError(f"No row can be learnt from: {examples}. {remedy}")
        for kind, found in dropped.items():
            count = f"{'At least ' * (len(indices) < len(rows))}{len(found):,} of {len(rows):,}"
            self._note(f"{count} rows have {kind}, and are dropped: {found[0]}.", split + kind)

    def _prefix_lengths(self, split: str) -> Iterator[int]:
        for part in self.prompts[split].parts:
            with contextlib.suppress(UnusableRowError):
                yield self._episode(self.prompts[split][part.start]).prompt_length

    def _refuse_what_is_ignored(self) -> None:
        parts = [part for rows in self.prompts.values() for part in rows.parts]
        for part in parts:
            own = part.player | {"reward": part.reward, "reward_weights": part.reward_weights}
            if keys := [key for key, value in own.items() if value is not None]:
                raise ConfigError(
                    f"Part {part.name!r} of the mix sets {keys[0]}, which SFT would ignore. "
                    "Remove it."
                )
        if not any(RECORDED in part.column_names for part in parts):
            for key in SELECTION_KEYS:
                if getattr(self._config, key) != DEFAULTS[key]:
                    raise ConfigError(
                        f"{key} chooses among a run's episodes, but dataset names no run's "
                        "folder. Remove it."
                    )


def longest_sequence(episode: Episode) -> int:
    return max(len(sequence.token_ids) for sequence in episode.sequences)
