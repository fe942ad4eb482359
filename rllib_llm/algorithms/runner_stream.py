"""A runner's side of streaming: a thread that keeps the engine at work between calls."""

import queue
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

import ray

from rllib_llm.algorithms.sample_request import SampleRequest, Weights
from rllib_llm.errors import UserError
from rllib_llm.rollout.collector import CollectedGroups
from rllib_llm.rollout.rollouts import Rollout
from rllib_llm.trajectory import Group

T = TypeVar("T")


class Runner(Protocol):
    """What a stream needs of the `TextEnvRunner` that owns it."""

    def lacks(self, weights: Weights) -> bool: ...

    def take_weights(self, weights: Weights) -> None: ...

    def begin_rollout(self, request: SampleRequest) -> Rollout: ...

    def fire_callbacks(self, groups: list[Group]) -> None: ...

    def with_logs(self, groups: list[Group]) -> CollectedGroups: ...


@dataclass(frozen=True)
class Handover:
    """What a runner has finished since it was last asked."""

    finished: list[CollectedGroups]
    """One for each group."""
    in_play: set[int]
    """The ids of the rest. A runner that Ray has restarted unnoticed leaves some out."""
    error: Exception | None


def result_or_error(function: Callable[[], T]) -> T | Exception:
    """RLlib ends an actor that raises, and tells the caller only that it is unavailable."""
    try:
        return function()
    except UserError as error:
        return error
    except Exception:
        return RuntimeError(f"A runner failed:\n{traceback.format_exc()}")


class RunnerStream:
    """The actor's thread passes requests in and groups out, so the engine waits for no call."""

    def __init__(self, runner: Runner):
        self._runner = runner
        self._thread = ThreadPoolExecutor(1, "engine")
        self._last_play: Future[None] | None = None
        self._requests: deque[SampleRequest] = deque()
        self._results: queue.SimpleQueue[CollectedGroups | Exception] = queue.SimpleQueue()
        self._in_play: set[int] = set()
        self._is_ending = False

    def exchange(self, request: SampleRequest | None, wait_s: float) -> Handover:
        """Adds the request's groups and takes on its weights. Returns as soon as a group ends."""
        if request:
            if (chunks := list(request.weights.chunks)) and self._runner.lacks(request.weights):
                ray.wait(chunks, num_returns=len(chunks))  # Decoding goes on while they travel.
            self._in_play |= {group.group_id for group in request.groups}
            self._requests.append(request)
            # One that has yet to start will find this request. More would pile up for a whole run.
            if not (last := self._last_play) or last.running() or last.done():
                self._last_play = self._thread.submit(self._play_or_report)
        results: list[CollectedGroups | Exception] = []
        with suppress(queue.Empty):
            while True:
                results.append(self._results.get(timeout=0 if results else wait_s))
        finished = [result for result in results if isinstance(result, CollectedGroups)]
        self._in_play -= {group.group_id for share in finished for group in share.sampled}
        errors = (result for result in results if isinstance(result, Exception))
        return Handover(finished, set(self._in_play), next(errors, None))

    def run(self, function: Callable[[], T]) -> T:
        """After the groups in play. torch and vLLM keep state by thread, so an engine has one."""
        return self._thread.submit(function).result()

    def end(self, timeout_s: float | None = None) -> None:
        """Gives up every group that has not been handed over."""
        self._is_ending = True
        if wait([self._thread.submit(self._requests.clear)], timeout_s).done:
            self._results, self._in_play, self._is_ending = queue.SimpleQueue(), set(), False

    def _play_or_report(self) -> None:
        if self._requests and not self._is_ending and (error := result_or_error(self._play)):
            self._is_ending = True
            self._results.put(error)

    def _play(self) -> None:
        runner, sampling = self._runner, self._requests[0].sampling
        rollout = runner.begin_rollout(self._requests[0])
        with closing(rollout.stream(sampling)) as steps:
            for finished in steps:
                for group in finished:
                    runner.fire_callbacks([group])
                    self._results.put(runner.with_logs([group]))
                if self._is_ending:
                    return
                while self._requests:
                    request = self._requests.popleft()
                    runner.take_weights(request.weights)
                    rollout.add(request.groups, request.trainer_state)
                    del request  # It would keep its weights in the object store.
