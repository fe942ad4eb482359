"""What a run leaves for people: rollout files, metrics.jsonl, progress and one-time notes."""

import functools
import json
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rllib_llm.config.settings import Settings
from rllib_llm.reporting.metrics_log import MetricsLog
from rllib_llm.reporting.progress import ProgressWriter
from rllib_llm.reporting.rollout_writer import RolloutWriter
from rllib_llm.rollout.records import SCHEMA, STREAMING_SCHEMA, EpisodeKey, file_name
from rllib_llm.seeds import derive_seed
from rllib_llm.storage import Folder
from rllib_llm.trajectory import Group

EVALUATION_FOLDER = "evaluation"


def rollout_folder(rollout_dir: str | None, trial: Folder | None) -> Folder | None:
    if not rollout_dir:
        return trial / "rollouts" if trial else None
    # Trials, and runs of one experiment file, share the setting.
    folder = Folder.at(rollout_dir)
    return folder / trial.parent.name / trial.name if trial else folder


class RunLog:
    """Writes a trial's own files, and gathers the notes that go out with its next result."""

    def __init__(self, settings: Settings, trial: Folder | None):
        self._keep_ratio = settings.rollout_keep_ratio
        self._rollouts = rollout_folder(settings.rollout_dir, trial)
        self._log = MetricsLog(trial.filesystem, trial.path_of("metrics.jsonl")) if trial else None
        self._progress = ProgressWriter(trial.path if trial and trial.is_local else None)
        self._writer = RolloutWriter(STREAMING_SCHEMA if settings.streaming else SCHEMA)
        self._unread: list[str] = []
        self._topics: set[str] = set()

    def note(self, text: str, topic: str | None = None) -> None:
        """Only the first note on a topic is kept."""
        if (topic or text) not in self._topics:
            self._topics.add(topic or text)
            self._unread.append(text)

    def note_failures(self, groups: Sequence[Group]) -> tuple[list[str], list[str]]:
        """Returns the errors of the env and of the grader, each with its row."""
        played = [(group.row.location, episode) for group in groups for episode in group.episodes]
        env = [f"{where}:\n{e.env_error}" for where, e in played if e.env_error]
        grader = [f"{where}:\n{e.grade.error}" for where, e in played if e.grade and e.grade.error]
        for subject, errors in (("The env or agent", env), ("Grading", grader)):
            if errors:
                self.note(f"error: {subject} failed on {errors[0]}", topic=subject)
        return env, grader

    def take_notes(self) -> str:
        notes, self._unread = self._unread, []
        return json.dumps(notes)

    def progress(self, phase: str) -> Callable[[int, int], None]:
        return functools.partial(self._progress.update, phase)

    def prepare_training(
        self, iteration: int, groups: Sequence[Group], advantages: Mapping[EpisodeKey, float]
    ) -> None:
        """Starts to make the file that `record_training` will write."""
        if self._rollouts and self._keep_ratio:
            self._writer.prepare(iteration, self._kept(groups), advantages)

    def record_training(
        self, iteration: int, groups: Sequence[Group], advantages: Mapping[EpisodeKey, float]
    ) -> None:
        if self._rollouts and self._keep_ratio:
            self._writer.write(self._rollouts, iteration, self._kept(groups), advantages)

    def record_evaluation(self, iteration: int, groups: Sequence[Group]) -> None:
        if self._rollouts:
            self._writer.write(self._rollouts / EVALUATION_FOLDER, iteration, groups, {})
            self.flush()  # No update hides its encoding, and programs read it straight away.

    def record_result(self, result: Mapping[str, Any]) -> None:
        if self._log:
            self._log.append(result)

    def rewind(self, iteration: int, episodes: int) -> None:
        """Removes what an earlier attempt at this trial wrote past this point."""
        self.flush()
        if not self._log or not self._rollouts:
            return
        self._log.rewind(episodes)
        for folder in (self._rollouts, self._rollouts / EVALUATION_FOLDER):
            for name in folder.names():
                if name.startswith("iteration_") and name > file_name(iteration):
                    folder.delete(name)

    def flush(self) -> None:
        """Waits for the rollout files, and raises the error of one that could not be written."""
        self._writer.flush()

    def close(self) -> None:
        self._progress.close()
        self.flush()

    def _kept(self, groups: Sequence[Group]) -> list[Group]:
        draws = (random.Random(derive_seed("keep", g.group_id)).random() for g in groups)
        return [g for g, draw in zip(groups, draws, strict=True) if draw < self._keep_ratio]
