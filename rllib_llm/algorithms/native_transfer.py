"""`weight_transfer: native`: before runners sample, the learners send them their weights."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from rllib_llm.algorithms import ray_private
from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.algorithms.learner import TextLearner
from rllib_llm.algorithms.learners import Learners
from rllib_llm.algorithms.sample_request import SampleRequest
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import UserError


class NativeTransfer:
    """Without `max_staleness`, the weights that a request names are those the learners hold."""

    def __init__(self, learners: Learners, runner_group: Any, config: ResolvedConfig):
        self._learners, self._group, self._config = learners, runner_group, config
        self._connected: list[tuple[int, int]] = []

    def deliver(self, request: SampleRequest, ids: Sequence[int], timeout_s: float) -> None:
        """Leaves out a runner that dies or hangs, which sampling will then notice and replace."""
        if not self._config.colocate:  # One NCCL group then serves batches of any size.
            ids = self._group.healthy_worker_ids()
        actors = ray_private.runner_actors(self._group)
        ask = functools.partial(_process_that_lacks, request)
        calls = {id_: ray_private.call(actors[id_], ask) for id_ in ids}
        ready, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout_s)
        answers = {id_: _answer(call) for id_, call in calls.items() if call in ready}
        lacking = sorted((id_, process) for id_, process in answers.items() if process)
        if not lacking:
            return
        receivers = _Receivers(
            [actors[id_] for id_, _ in lacking], self._config.tensor_parallel_size
        )
        if lacking != self._connected:
            self._learners.each(functools.partial(_connect, receivers))
            self._connected = lacking
        self._learners.each(_send)
        serial = request.weights.serial
        receivers.each(lambda runner, _: setattr(runner, "weights_serial", serial))


@dataclass
class _Receivers:
    """vLLM's `VLLMWeightSyncClient`, through which the first learner drives the runners."""

    actors: list[Any]
    workers_each: int

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        workers_each = self.workers_each

        def connect(runner: TextEnvRunner, number: int) -> None:
            info = dict(init_info)
            if "rank_offset" in info:  # vLLM numbers NCCL's ranks as if there were one engine.
                info["rank_offset"] += number * workers_each
            runner.vllm.connect_to_sender(info)

        self.each(connect)

    def start_weight_update(self) -> None:
        self.each(lambda runner, _: runner.vllm.start_weight_update())

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.each(lambda runner, _: runner.vllm.update_weights(update_info))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.each(lambda runner, _: runner.vllm.finish_weight_update())

    def each(self, function: Callable[[TextEnvRunner, int], None]) -> None:
        ray.get([ray_private.call(it, function, number) for number, it in enumerate(self.actors)])


def _process_that_lacks(request: SampleRequest, runner: TextEnvRunner) -> int | None:
    """The process's id tells a runner that was restarted, and so has lost its connection."""
    runner.start_engine(request.task)
    return os.getpid() if runner.lacks(request.weights) else None


def _answer(call: ray.ObjectRef) -> int | None:
    try:
        process: int | None = ray.get(call)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, UserError) else error from None
    except ray.exceptions.RayError:
        return None  # It has died, and is restored when it is asked to sample.
    return process


def _connect(receivers: _Receivers, learner: TextLearner) -> None:
    from rllib_llm.engines import vllm_sender  # vLLM is optional.

    if learner.weight_sender:
        learner.weight_sender.shutdown()
    ours = learner.policy, learner.layout.rank, receivers
    if learner.resolved.colocate:
        learner.weight_sender = vllm_sender.ipc_sender(*ours)
    else:
        workers = len(receivers.actors) * receivers.workers_each
        learner.weight_sender = vllm_sender.nccl_sender(
            *ours, ray.util.get_node_ip_address(), workers
        )


def _send(learner: TextLearner) -> None:
    learner.weight_sender.send_weights()
    learner.make_room_for_runner()
