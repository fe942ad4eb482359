"""Makes and writes rollout files on a thread, so that training does not wait for them."""

import functools
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent import futures

import pyarrow as pa

from rllib_llm.rollout.records import SCHEMA, EpisodeKey, encode_rollouts, file_name
from rllib_llm.storage import Folder
from rllib_llm.trajectory import Group

logger = logging.getLogger(__name__)
# Programs read a file as soon as `train` returns, so a write gets this long to end before that.
PATIENCE_S = 0.5
# Storage that cannot keep up holds training back, since the files would otherwise fill the memory.
MAX_UNWRITTEN = 4


class RolloutWriter:
    """Writes files in order. Python joins its thread at exit, also after an error or Ctrl-C."""

    def __init__(self, schema: pa.Schema = SCHEMA):
        self._encode = functools.partial(encode_rollouts, schema)
        self._thread = futures.ThreadPoolExecutor(1, "rollout-writer")
        self._prepared: tuple[object, futures.Future[pa.Buffer]] | None = None
        self._writes: deque[futures.Future[None]] = deque()

    def prepare(
        self, iteration: int, groups: Sequence[Group], advantages: Mapping[EpisodeKey, float]
    ) -> futures.Future[pa.Buffer]:
        """Encodes a file ahead of `write`. Nothing is stored of an iteration that breaks off."""
        # A subclass may change what is recorded after it was prepared.
        scores = [[episode.score for episode in group.episodes] for group in groups]
        subject = iteration, [group.group_id for group in groups], scores, dict(advantages)
        if self._prepared is None or self._prepared[0] != subject:
            content = self._thread.submit(self._encode, iteration, groups, advantages)
            self._prepared = subject, content
        return self._prepared[1]

    def write(
        self,
        folder: Folder,
        iteration: int,
        groups: Sequence[Group],
        advantages: Mapping[EpisodeKey, float],
    ) -> None:
        """Raises the error of this write, or of an earlier one that has failed since."""
        content, self._prepared = self.prepare(iteration, groups, advantages), None
        self._writes.append(self._thread.submit(_store, folder, file_name(iteration), content))
        futures.wait(self._writes, PATIENCE_S)
        while self._writes and (self._writes[0].done() or len(self._writes) > MAX_UNWRITTEN):
            self._finish_oldest()

    def flush(self) -> None:
        futures.wait(self._writes)
        self._prepared = None
        while self._writes:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        self._writes[0].exception()  # If Ctrl-C ends this wait, the write is still on the list.
        self._writes.popleft().result()


def _store(folder: Folder, name: str, content: futures.Future[pa.Buffer]) -> None:
    try:
        folder.write(name, content.result())
    except Exception as error:
        # It is logged too, because a program may end without another call that would raise it.
        error.add_note(note := f"The rollout file {folder / name} could not be written.")
        logger.error("%s %r", note, error)
        raise
