"""The algorithm's side of the EnvRunnerGroup: deals out groups, and does lost ones again."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import ray

from rllib_llm.algorithms import ray_private
from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.algorithms.learners import Learners
from rllib_llm.algorithms.native_transfer import NativeTransfer
from rllib_llm.algorithms.sample_request import Requester, SampleRequest
from rllib_llm.errors import UserError
from rllib_llm.rollout.collector import CollectedGroups, Player
from rllib_llm.task.spec import TaskSpec
from rllib_llm.trajectory import Group

MAX_ATTEMPTS = 5
FIRST_TIMEOUT_S = 7200
MIN_TIMEOUT_S = 600
TIMEOUT_FACTOR = 10


class Runners:
    """Plays prompts on the runners, and replaces a runner that dies, hangs or crashes."""

    def __init__(
        self,
        group: Any,
        config: Any,
        task: TaskSpec,
        progress: Callable[[str], Callable[[int, int], None]],
        learners: Learners,
    ):
        self._group = group
        self._config = config
        self._progress = progress
        self._slowest_s = self._slowest_s_per_episode = 0.0
        self._restored_ids: list[int] = []
        self._closed = False
        is_native = config.resolved.weight_transfer == "native"
        self._transfer = NativeTransfer(learners, group, config.resolved) if is_native else None
        self.num_replaced = 0
        self.local: TextEnvRunner | None = None
        if not config.num_env_runners:
            self.local = runner = group.local_env_runner
            runner.open_task(task)

    def player(self, request: Requester) -> Player:
        return lambda split, prompts: self.sample(request(split, prompts))

    def call(self, id_: int, function: Callable[..., Any], *arguments: Any) -> ray.ObjectRef:
        return ray_private.call(ray_private.runner_actors(self._group)[id_], function, *arguments)

    def replace(self, id_: int, is_alive: bool) -> None:
        """Ray restarts a dead runner itself. One that hangs or has crashed is ended first."""
        self.num_replaced += 1
        if is_alive:
            ray_private.restart_runner(self._group, id_)
        else:
            ray_private.mark_unhealthy(self._group, id_)

    def notes(self) -> list[str]:
        """What slows the runners' models. The learners may be on another kind of device."""
        found = self._group.foreach_env_runner(
            lambda it: it.module and it.module.policy.kernels and it.module.policy.kernels.note
        )
        return [note for note in found if note]

    def take_restored_ids(self) -> list[int]:
        restored, self._restored_ids = self._restored_ids, []
        return restored

    def close(self) -> None:
        """Keeps a call on another thread from waiting for runners that are being stopped."""
        self._closed = True

    def start_over(self) -> None:
        config = self._config
        self._group.foreach_env_runner(
            lambda runner: runner.start_over(config), timeout_seconds=MIN_TIMEOUT_S
        )

    def sample(self, request: SampleRequest) -> CollectedGroups:
        if self.local:
            phase = "generating" if request.split == "train" else "evaluating"
            self.local.on_progress = self._progress(phase)
            return self.local.sample_with_logs(request)
        done: dict[int, Group] = {}
        whole, has_crashed = CollectedGroups(), False
        for attempt in range(MAX_ATTEMPTS):
            missing = [group for group in request.groups if group.group_id not in done]
            shares, crash = self._attempt(dataclasses.replace(request, groups=missing), attempt)
            for share in shares:
                done |= {group.group_id: group for group in share.sampled}
                whole.logged += share.logged
                whole.notes += share.notes
                whole.waits = {k: max(whole.waits.get(k, 0), s) for k, s in share.waits.items()}
            if crash and has_crashed:  # A fresh engine did not help.
                raise crash
            has_crashed |= crash is not None
            if len(done) == len(request.groups):
                return dataclasses.replace(
                    whole, sampled=[done[g.group_id] for g in request.groups]
                )
        raise kept_dying()

    def _attempt(
        self, request: SampleRequest, attempt: int
    ) -> tuple[list[CollectedGroups], Exception | None]:
        groups = request.groups
        ids = self.healthy_ids()[: len(groups)]
        shares = [groups[number :: len(ids)] for number in range(len(ids))]
        episodes = sum(group.size for group in shares[0])
        timeout_s = self._config.sample_timeout_s or self._timeout_s(episodes) * 2**attempt
        start = time.monotonic()
        if self._transfer:
            self._transfer.deliver(request, ids, timeout_s)
        replies = self._group.foreach_env_runner(
            [functools.partial(_sample, dataclasses.replace(request, groups=s)) for s in shares],
            local_env_runner=False,
            remote_worker_ids=ids,
            timeout_seconds=timeout_s,
        )
        errors = [result for _, result in replies if isinstance(result, Exception)]
        for error in errors:
            if isinstance(error, UserError):
                raise error
        results = {id_: result for id_, result in replies if not isinstance(result, Exception)}
        for lost in set(ids) - set(results):
            self.replace(lost, is_alive=lost in self._group.healthy_worker_ids())
        if len(results) == len(ids):
            seconds = time.monotonic() - start
            self._slowest_s = max(seconds, self._slowest_s)
            self._slowest_s_per_episode = max(seconds / episodes, self._slowest_s_per_episode)
        return list(results.values()), next(iter(errors), None)

    def healthy_ids(self) -> list[int]:
        """Takes back runners that Ray has restarted, and waits only if there is no other."""
        deadline = time.monotonic() + self._config.env_runner_restore_timeout_s
        self._restored_ids += self._group.probe_unhealthy_env_runners(timeout_seconds=0.2)
        while not self._group.healthy_worker_ids():
            if self._closed or time.monotonic() > deadline:
                raise RuntimeError("No runner came back within env_runner_restore_timeout_s.")
            time.sleep(0.2)
            self._restored_ids += self._group.probe_unhealthy_env_runners()
        return list(self._group.healthy_worker_ids())

    def _timeout_s(self, episodes: int) -> float:
        """A small batch can take as long as a large one: both wait for their longest reply."""
        return time_limit_s(max(self._slowest_s, self._slowest_s_per_episode * episodes))


def time_limit_s(expected_s: float) -> float:
    """`expected_s` is 0 while nothing is known."""
    return max(MIN_TIMEOUT_S, TIMEOUT_FACTOR * expected_s) if expected_s else FIRST_TIMEOUT_S


def kept_dying() -> RuntimeError:
    return RuntimeError(
        f"Runners died or hung {MAX_ATTEMPTS} times on the same prompts. They may lack memory "
        "while sampling: try a lower max_concurrent_episodes, or fewer num_env_runners on each "
        "node. Or sample_timeout_s may be too short. Ray's worker logs have the cause."
    )


def _sample(
    request: SampleRequest, runner: TextEnvRunner
) -> tuple[int, CollectedGroups | Exception]:
    return runner.sample_or_error(request)
