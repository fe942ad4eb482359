"""Collects batches from runners that never wait for one: `streaming: true`."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

from rllib_llm.algorithms.runners import Runners
from rllib_llm.algorithms.sample_request import Requester
from rllib_llm.algorithms.streams import Streams
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.rollout.collector import CollectedGroups
from rllib_llm.rollout.rollouts import GroupRequest
from rllib_llm.rollout.schedule import Schedule
from rllib_llm.training.metrics import episodes_of
from rllib_llm.trajectory import Group


class StreamingCollector:
    """A `RolloutCollector` whose batches are made of whichever groups have finished.

    The caller's thread tends the runners during a call, and another one between two calls. They
    take turns, so nothing here needs a lock.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        runners: Runners,
        newest: Callable[[], Requester],
        check: Callable[[Sequence[Group]], None],
    ):
        self._config, self._runners = config, runners
        self._newest, self._check = newest, check
        self._streams = Streams(runners, config.sample_timeout_s)
        self._thread = ThreadPoolExecutor(1, "collector")
        self._background: Future[None] | None = None
        self._is_recalled = threading.Event()
        self._forget_groups()

    def collect(self, prompts: Iterator[GroupRequest]) -> CollectedGroups:
        with self._tending():
            self._prompts = prompts
            self._schedule.advance()
            self._start_groups()
            while (groups := self._schedule.take()) is None:
                self._poll()
                self._start_groups()
            judged = groups.sampled
            # Failures finish first, so a batch can be full of them although most episodes succeed.
            if self._has_mostly_failed(judged):
                self._drain()
                judged = [*judged, *self._schedule.finished]
        self._check(judged)
        self._add_reports(groups)
        self._background = self._thread.submit(self._tend)
        return groups

    def evaluate(self, prompts: list[GroupRequest]) -> CollectedGroups:
        """An engine samples in one way at a time, so the groups in play finish first."""
        with suppress(Exception), self._tending():  # The next `collect` raises it.
            self._drain()
        self._streams.end()
        return self._runners.sample(self._newest()("evaluation", prompts))

    def discard_ahead(self) -> None:
        """Drops what was sampled ahead, and waits until the runners are idle."""
        self._recall()
        self._streams.end()
        self._forget_groups()

    def close(self) -> None:
        self._is_recalled.set()
        self._thread.shutdown()

    def _forget_groups(self) -> None:
        self._schedule = Schedule(self._config)
        self._lost: deque[GroupRequest] = deque()
        self._reports: dict[int, CollectedGroups] = {}
        self._busy_s = 0.0
        self._error: BaseException | None = None

    @contextmanager
    def _tending(self) -> Iterator[None]:
        """After an error the books are not to be trusted, so it stands until `discard_ahead`."""
        self._recall()
        if self._error:
            raise self._error
        self._streams.template = self._newest()("train", [])
        try:
            yield
        except Exception as error:
            self._error = error
            raise

    def _recall(self) -> None:
        self._is_recalled.set()
        if self._background:
            self._error, self._background = self._background.exception(), None
        self._is_recalled.clear()

    def _tend(self) -> None:
        """While the learner trains, this replaces the groups that tie or are lost."""
        self._start_groups()
        while self._streams.is_busy and not self._is_recalled.is_set():
            self._poll()
            self._start_groups()

    def _drain(self) -> None:
        while self._streams.is_busy:
            self._poll()

    def _start_groups(self) -> None:
        room = self._schedule.room
        prompts = [self._lost.popleft() for _ in range(min(room, len(self._lost)))]
        prompts += itertools.islice(self._prompts, room - len(prompts))
        for prompt in prompts:
            self._schedule.start(prompt.group_id)
        self._streams.deal(prompts)

    def _poll(self) -> None:
        start = time.perf_counter()
        finished, lost = self._streams.poll()
        for report in finished:
            [group] = report.sampled
            self._reports[group.group_id] = replace(report, sampled=[])
            self._schedule.finish(group)
        for prompt in lost:
            self._schedule.withdraw(prompt.group_id)
        self._lost += lost
        self._busy_s += time.perf_counter() - start

    def _has_mostly_failed(self, groups: Sequence[Group]) -> bool:
        failed = [episode.error is not None for episode in episodes_of(groups)]
        return sum(failed) > self._config.max_failure_ratio * len(failed)

    def _add_reports(self, groups: CollectedGroups) -> None:
        waits: Counter[str] = Counter()
        for group in groups.sampled:
            report = self._reports.pop(group.group_id)
            groups.logged += filter(None, report.logged)
            groups.notes += report.notes
            waits.update(report.waits)
        groups.waits = {name: s / self._config.num_env_runners for name, s in waits.items()}
        groups.seconds, self._busy_s = self._busy_s, 0.0
