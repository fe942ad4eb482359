"""The algorithm's side of the runners' streams: deals out groups, and notices lost ones."""

import dataclasses
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import ray

from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.algorithms.runner_stream import Handover
from rllib_llm.algorithms.runners import MAX_ATTEMPTS, Runners, kept_dying, time_limit_s
from rllib_llm.algorithms.sample_request import SampleRequest
from rllib_llm.errors import UserError
from rllib_llm.rollout.collector import CollectedGroups
from rllib_llm.rollout.rollouts import GroupRequest

POLL_S = 0.02
"""The mean time between two calls to any of the runners while no group ends."""


@dataclass
class _Stream:
    """One runner's groups, each with the time at which it was dealt."""

    groups: dict[int, tuple[GroupRequest, float]] = field(default_factory=dict)
    unsent: list[GroupRequest] = field(default_factory=list)
    weights_serial: int | None = None
    call: ray.ObjectRef | None = None
    last_result_at: float = field(default_factory=time.monotonic)


class Streams:
    """Keeps one call open to each runner that has groups. One thread at a time may use it."""

    def __init__(self, runners: Runners, timeout_s: float | None):
        self.template: SampleRequest
        """A request without groups, which names the newest weights."""
        self._runners = runners
        self._timeout_s = timeout_s
        self._streams: defaultdict[int, _Stream] = defaultdict(_Stream)
        self._losses: Counter[int] = Counter()
        self._crashed: set[int] = set()
        self._slowest_s, self._first_result_at = 0.0, float("inf")

    @property
    def is_busy(self) -> bool:
        return bool(self._streams)

    def deal(self, prompts: list[GroupRequest]) -> None:
        ids = self._runners.healthy_ids() if prompts else []
        for prompt in prompts:
            loads = {id_: len(stream.groups) for id_, stream in self._streams.items()}
            stream = self._streams[min(ids, key=lambda id_: loads.get(id_, 0))]
            stream.groups[prompt.group_id] = prompt, time.monotonic()
            stream.unsent.append(prompt)

    def poll(self) -> tuple[list[CollectedGroups], list[GroupRequest]]:
        """Waits a moment, and returns the groups that have finished and those that are lost."""
        calls = [stream.call or self._call(id_, stream) for id_, stream in self._streams.items()]
        ray.wait(calls, timeout=POLL_S)
        ready = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
        finished, lost = [], []
        for id_, stream in list(self._streams.items()):
            try:
                handover = ray.get(stream.call) if stream.call in ready else None
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError:  # Ray has an error for each way in which an actor dies.
                self._runners.replace(id_, is_alive=False)
                lost += self._lose(id_)
                continue
            if handover:
                finished += self._receive(stream, handover)
            if self._has_failed(stream, handover):
                self._runners.replace(id_, is_alive=True)
                lost += self._lose(id_)
            elif not stream.groups:
                del self._streams[id_]
        return finished, lost

    def end(self) -> None:
        """Gives up all groups, and waits until the runners are idle."""
        timeout_s = self._timeout_s or time_limit_s(self._slowest_s)
        calls = {id_: self._runners.call(id_, _end) for id_ in self._streams}
        for id_, call in calls.items():
            try:
                ray.get(call, timeout=timeout_s)
            except ray.exceptions.RayError as error:
                self._runners.replace(id_, isinstance(error, ray.exceptions.GetTimeoutError))
        self._streams.clear()
        self._losses.clear()
        self._crashed.clear()

    def _call(self, id_: int, stream: _Stream) -> ray.ObjectRef:
        request, serial = None, self.template.weights.serial
        if stream.unsent or stream.weights_serial != serial:
            request = dataclasses.replace(self.template, groups=stream.unsent)
            stream.unsent, stream.weights_serial = [], serial
        stream.call = self._runners.call(id_, _exchange, request, POLL_S * len(self._streams))
        return stream.call

    def _receive(self, stream: _Stream, handover: Handover) -> list[CollectedGroups]:
        if isinstance(handover.error, UserError):
            raise handover.error
        stream.call, now = None, time.monotonic()
        for group in (group for share in handover.finished for group in share.sampled):
            self._slowest_s = max(now - stream.groups.pop(group.group_id)[1], self._slowest_s)
            self._first_result_at = min(now, self._first_result_at)
            stream.last_result_at = now
        if handover.error:
            if self._crashed & stream.groups.keys():  # A fresh engine did not help.
                raise handover.error
            self._crashed |= stream.groups.keys()
        return handover.finished

    def _has_failed(self, stream: _Stream, handover: Handover | None) -> bool:
        """Whether its runner has crashed, has forgotten groups, or hangs."""
        if handover:
            sent = stream.groups.keys() - {prompt.group_id for prompt in stream.unsent}
            if handover.error or sent - handover.in_play:
                return True
        if not stream.groups:
            return False
        oldest, (_, dealt_at) = next(iter(stream.groups.items()))
        # The first groups to finish are the shortest, and say little of how long one may take.
        slowest_s = self._slowest_s if dealt_at > self._first_result_at else 0.0
        timeout_s = self._timeout_s or time_limit_s(slowest_s) * 2 ** self._losses[oldest]
        return time.monotonic() - stream.last_result_at > timeout_s

    def _lose(self, id_: int) -> list[GroupRequest]:
        groups = self._streams.pop(id_).groups
        self._losses.update(groups.keys())
        if any(self._losses[group_id] >= MAX_ATTEMPTS for group_id in groups):
            raise kept_dying()
        return [prompt for prompt, _ in groups.values()]


def _exchange(runner: TextEnvRunner, request: SampleRequest | None, wait_s: float) -> Handover:
    return runner.stream.exchange(request, wait_s)


def _end(runner: TextEnvRunner) -> None:
    runner.stream.end()
