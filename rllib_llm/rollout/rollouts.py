"""The rollout loop: starts episodes as there is room, and has each group graded when it ends."""

import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from rllib_llm.agents.process import AgentProcess
from rllib_llm.engines.interface import Engine, Sampling
from rllib_llm.rewards.submission import Submission
from rllib_llm.rewards.trainer_state import TrainerState
from rllib_llm.rollout.agent_play import AgentPlay
from rllib_llm.rollout.env_play import EnvPlay
from rllib_llm.rollout.judging import score_env_failures
from rllib_llm.rollout.rules import EpisodeRules
from rllib_llm.rollout.stage import NAP_S, LiveGroup, Play, Stage
from rllib_llm.training.batch import overlong_penalty
from rllib_llm.trajectory import Episode, Grade, Group, Row


@dataclass(frozen=True)
class GroupRequest:
    """A prompt to play `size` times. The seed fixes every one of those episodes."""

    group_id: int
    row: Row
    size: int
    seed: int


class Rollout:
    """One session of an engine, in which it plays a batch of groups or a stream of them."""

    def __init__(
        self, engine: Engine, rules_for: Callable[[Row], EpisodeRules], trainer_state: TrainerState
    ):
        self._engine = engine
        self._rules_for = rules_for
        self._trainer_state = trainer_state
        self._waiting: deque[tuple[LiveGroup, Episode]] = deque()
        self._live: dict[int, Play] = {}
        self._gradings: list[_Grading] = []
        self._agents: set[AgentProcess] = set()
        self._num_open = self._num_ended = 0
        self._waits: defaultdict[str, float] = defaultdict(float)

    @property
    def notes(self) -> list[str]:
        return [note for agent in self._agents for note in agent.notes]

    def take_waits(self) -> dict[str, float]:
        """The seconds for which the engine has stood still, by what it waited for."""
        waits, self._waits = self._waits, defaultdict(float)
        return dict(waits)

    def run(
        self,
        requests: Sequence[GroupRequest],
        sampling: Sampling,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> list[Group]:
        groups = self.add(requests, self._trainer_state)
        total, stage = len(self._waiting), Stage(self._engine, sampling)
        with self._session(sampling):
            while self._waiting or self._num_open:
                self._step(stage)
                on_progress(self._num_ended, total)
        started = time.monotonic()
        for grading in self._gradings:
            grading.scored()
        self._waits["reward"] += time.monotonic() - started
        return groups

    def stream(self, sampling: Sampling) -> Generator[list[Group], None, None]:
        """Yields before each step, with the groups that were scored in the last, until all are.

        At each yield, the caller may `add` groups and give the engine new weights.
        """
        stage = Stage(self._engine, sampling, is_repeatable=False)
        with self._session(sampling):
            yield []
            while self._waiting or self._num_open or self._gradings:
                if self._waiting or self._num_open:
                    self._step(stage)
                else:
                    started = time.monotonic()
                    wait([grading.grades for grading in self._gradings], NAP_S, FIRST_COMPLETED)
                    self._waits["reward"] += time.monotonic() - started
                done = [grading for grading in self._gradings if grading.grades.done()]
                self._gradings = [grading for grading in self._gradings if grading not in done]
                yield [grading.scored() for grading in done]

    def add(self, requests: Sequence[GroupRequest], trainer_state: TrainerState) -> list[Group]:
        """From now on, rewards are told `trainer_state`."""
        if trainer_state.iteration != self._trainer_state.iteration:
            for agent in self._agents:
                agent.retire_if_failed()
        self._trainer_state = trainer_state
        owners = [self._new_group(request) for request in requests]
        self._waiting += ((owner, episode) for owner in owners for episode in owner.group.episodes)
        self._agents |= {owner.rules.agent for owner in owners if owner.rules.agent}
        return [owner.group for owner in owners]

    @contextmanager
    def _session(self, sampling: Sampling) -> Iterator[None]:
        try:
            with self._engine.session(sampling):
                yield
        finally:
            for play in self._live.values():
                play.close()
            for agent in self._agents:
                agent.end_leftovers()

    def _step(self, stage: Stage) -> None:
        while self._waiting and self._has_room_for(*self._waiting[0]):
            self._start(stage, *self._waiting.popleft())
        self._waits["env"] += stage.step()

    def _new_group(self, request: GroupRequest) -> LiveGroup:
        episodes = [
            Episode(i, weight_version=self._engine.weight_version) for i in range(request.size)
        ]
        group = Group(request.group_id, request.row, episodes)
        return LiveGroup(group, request.seed, self._rules_for(request.row))

    def _has_room_for(self, owner: LiveGroup, episode: Episode) -> bool:
        """A group that can fit starts as a whole, so that its prompt is computed once."""
        limit, size = owner.rules.max_concurrent_episodes, len(owner.group.episodes)
        needed = size if episode.sample_index == 0 and size <= limit else 1
        return self._num_open + needed <= limit

    def _start(self, stage: Stage, owner: LiveGroup, episode: Episode) -> None:
        on_end = functools.partial(self._end, stage, owner, episode)
        kind = AgentPlay if owner.rules.agent else EnvPlay
        play = self._live[id(episode)] = kind(stage, owner, episode, on_end)
        self._num_open += 1
        play.start()

    def _end(
        self,
        stage: Stage,
        owner: LiveGroup,
        episode: Episode,
        submission: Submission | None,
        closing: Future[Any] | None,
    ) -> None:
        del self._live[id(episode)]
        self._num_ended += 1
        if closing is None:
            self._free_place()
        else:
            stage.wait_for(closing, self._free_place, owner.rules.env_timeout_s)
        owner.submissions[episode.sample_index] = submission
        if len(owner.submissions) == len(owner.group.episodes):
            self._grade(owner)

    def _free_place(self, _: object = None) -> None:
        self._num_open -= 1

    def _grade(self, owner: LiveGroup) -> None:
        rules, state = owner.rules, self._trainer_state
        graded = {
            index: replace(submission, trainer_state=state, column_names=rules.column_names)
            for index, submission in sorted(owner.submissions.items())
            if submission
        }
        if rules.grader and graded:
            grades = rules.grader.submit(list(graded.values()))
        else:
            graded, grades = {}, Future[list[Grade]]()
            grades.set_result([])
        self._gradings.append(_Grading(owner, list(graded), grades))


@dataclass(eq=False)
class _Grading:
    """A group whose episodes have all ended."""

    owner: LiveGroup
    sample_indices: list[int]
    grades: Future[list[Grade]]

    def scored(self) -> Group:
        """Waits for the grades."""
        group, rules = self.owner.group, self.owner.rules
        for index, grade in zip(self.sample_indices, self.grades.result(), strict=True):
            group.episodes[index].grade = grade
        score_env_failures(group, rules.on_error)
        for episode in group.episodes:
            episode.length_penalty = overlong_penalty(
                episode, rules.limits.max_response_tokens, rules.overlong_buffer_tokens
            )
        return group
