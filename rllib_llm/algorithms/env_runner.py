"""The RLlib EnvRunner: plays the groups that it is sent, with the weights that they name."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list
from ray.rllib.utils.debug import update_global_seed_if_necessary
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from torch import Tensor

from rllib_llm.algorithms.colocation import own_vllm_share
from rllib_llm.algorithms.hooks import RUNNER_CALLBACKS, overrides
from rllib_llm.algorithms.object_store import get_tensors
from rllib_llm.algorithms.placement import use_assigned_cpus
from rllib_llm.algorithms.rl_module import TextRLModule, text_spaces
from rllib_llm.algorithms.runner_stream import RunnerStream, result_or_error
from rllib_llm.algorithms.sample_request import SampleRequest, Weights
from rllib_llm.algorithms.shipping import unpack_code
from rllib_llm.config.resolved import ResolvedConfig, narrowing_keys
from rllib_llm.engines.choice import torch_engine
from rllib_llm.engines.interface import Engine
from rllib_llm.rollout.collector import CollectedGroups
from rllib_llm.rollout.rollouts import Rollout
from rllib_llm.slowdowns import SLOWDOWNS
from rllib_llm.task.spec import TaskSpec
from rllib_llm.training.host_memory import leave_new_tensors_unfilled
from rllib_llm.trajectory import Episode, Group, is_reply

STOP_TIMEOUT_S = 10


class TextEpisode(SingleAgentEpisode):
    """A graded episode as RLlib's callbacks expect it, with text for observations and actions.

    Its return is its score, or NaN if it has none. It also has its dataset's `row`, and the
    attributes of our own `Episode`, such as `messages`, `replies` and `finish_reason`.
    """

    def __init__(self, group: Group, episode: Episode):
        observations = [episode.prompt_text]
        for message in episode.messages[episode.num_prompt_messages :]:
            if is_reply(message):
                observations.append("")
            else:
                observations[-1] += "\n" * bool(observations[-1]) + str(message["content"])
        paid = itertools.chain(episode.turn_rewards, itertools.repeat(0.0))
        rewards = list(itertools.islice(paid, len(episode.replies)))
        if rewards:
            rewards[-1] = math.nan if episode.score is None else episode.score - sum(rewards[:-1])
        super().__init__(
            f"{group.group_id}-{episode.sample_index}",
            observations=observations,
            actions=episode.replies,
            rewards=rewards,
            terminated=episode.finish_reason == "stop",
            truncated=episode.finish_reason != "stop",
            len_lookback_buffer=0,
        )
        self.row, self.group_id, self._record = group.row, group.group_id, episode

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Copying and unpickling ask before `_record` is set.
            raise AttributeError(name)
        return getattr(self._record, name)


class TextEnvRunner(EnvRunner):
    """Plays and grades episodes. It keeps no state that matters, so it can be replaced at will."""

    def __init__(self, *, config: Any, **kwargs: Any):
        super().__init__(config=config, **kwargs)
        use_assigned_cpus(config.num_cpus_per_env_runner)
        leave_new_tensors_unfilled()
        unpack_code(config.user_code)
        self.resolved: ResolvedConfig = config.resolved
        self.module: Any = None
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._engine: Engine | None = None
        self.vllm: Any = None
        self.weights_serial = 0
        self._task_id: str | None = None
        self._open_task = contextlib.ExitStack()
        self._training_metrics: MetricsLogger = self.metrics
        # Building a callback may have side effects, so one that is not for runners is left out.
        self._callbacks = [
            make()
            for make in force_list(config.callbacks_class)
            if not isinstance(make, type) or overrides(make, RLlibCallback) & {*RUNNER_CALLBACKS}
        ]
        if self.worker_index and self.resolved.engine != "vllm":
            self.make_module(on_gpu=bool(self.resolved.num_gpus_per_env_runner))

    @functools.cached_property
    def stream(self) -> RunnerStream:
        return RunnerStream(self)

    def make_module(self, shared: TextRLModule | None = None, on_gpu: bool = False) -> None:
        """`shared` is the learner's, where both are in one process."""
        self.module = shared
        if shared is None:
            spec = dataclasses.replace(self.resolved.model_spec, has_value_head=False)
            device = "cuda" if on_gpu else "cpu"
            model_config = {"spec": spec, "bound_for": device}
            module_class = self.config.rl_module_spec.module_class
            self.module = module_class(model_config=model_config, inference_only=True).to(device)
        self._engine = torch_engine(self.module.policy, **(self.resolved.engine_kwargs or {}))

    def start_over(self, config: Any) -> None:
        """For a new trial. Seeded as RLlib seeds a new runner, for envs that draw at random."""
        if self.resolved.streaming:
            self.stream.end()
        self.config, self.resolved = config.copy(copy_frozen=False), config.resolved
        unpack_code(config.user_code)
        update_global_seed_if_necessary("torch", config.seed + (self.worker_index or 0))

    def open_task(self, task: TaskSpec) -> None:
        if task.id != self._task_id:
            self._open_task.close()
            self._rules_for = self._open_task.enter_context(task.open())
            self._task_id = task.id

    def start_engine(self, task: TaskSpec) -> Engine:
        if self._engine is None:
            self._engine = self.vllm = self._start_vllm(task)
        return self._engine

    def lacks(self, weights: Weights) -> bool:
        has_dropped_them = bool(self.vllm and not self.vllm.has_weights)
        return has_dropped_them or weights.serial != self.weights_serial

    def load_weights(self, chunks: Iterable[Mapping[str, Tensor]]) -> None:
        if self.vllm:
            self.vllm.load_weights(chunks)
            return
        for weights in chunks:
            self.module.set_state({n: w for n, w in weights.items() if n.startswith("model.")})

    def take_weights(self, weights: Weights) -> None:
        assert self._engine is not None
        if self.lacks(weights):
            if self.resolved.weight_transfer == "native":
                raise RuntimeError("This runner has not been sent the weights.")
            with self._engine.new_weights(weights.version):
                self.load_weights(map(get_tensors, weights.chunks))
            self.weights_serial = weights.serial
        self._engine.weight_version = weights.version

    def begin_rollout(self, request: SampleRequest) -> Rollout:
        self.open_task(request.task)
        engine = self.start_engine(request.task)
        self.take_weights(request.weights)
        # As on RLlib's evaluation runners, what callbacks log there stays apart from training.
        self.config.in_evaluation = held_out = request.split != "train"
        self.metrics = MetricsLogger() if held_out else self._training_metrics
        rules_for = functools.partial(self._rules_for, request.split)
        self._rollout = Rollout(engine, rules_for, request.trainer_state)
        return self._rollout

    def sample(self, request: SampleRequest) -> list[Group]:
        groups = self.begin_rollout(request).run(request.groups, request.sampling, self.on_progress)
        self.fire_callbacks(groups)
        return groups

    def with_logs(self, groups: list[Group]) -> CollectedGroups:
        notes, waits = [*SLOWDOWNS, *self._rollout.notes], self._rollout.take_waits()
        return CollectedGroups(groups, logged=[self.get_metrics()], notes=notes, waits=waits)

    def sample_with_logs(self, request: SampleRequest) -> CollectedGroups:
        return self.with_logs(self.sample(request))

    def sample_or_error(self, request: SampleRequest) -> tuple[int, CollectedGroups | Exception]:
        play = functools.partial(result_or_error, lambda: self.sample_with_logs(request))
        return self.worker_index, self.stream.run(play) if self.resolved.streaming else play()

    def assert_healthy(self) -> None:
        assert self._engine or self.resolved.engine == "vllm" or not self.worker_index

    def get_spaces(self) -> dict[str, Any]:
        return text_spaces()

    def get_metrics(self) -> dict[str, Any]:
        """Only what users have logged. Our own metrics are computed from the episodes."""
        return dict(self.metrics.reduce())

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}  # All state is in the requests.

    def set_state(self, state: dict[str, Any]) -> None:
        """RLlib's group may call it, but all state is in the requests."""

    def stop(self) -> None:
        if self.resolved.streaming:
            self.stream.end(STOP_TIMEOUT_S)
        self._open_task.close()
        self._task_id = None
        if self.vllm:
            self.vllm.close()

    def fire_callbacks(self, groups: list[Group]) -> None:
        functions = {name: getattr(self.config, f"callbacks_{name}") for name in RUNNER_CALLBACKS}
        if not self._callbacks and not any(functions.values()):
            return

        def fire(name: str, **arguments: Any) -> None:
            arguments |= {"env_runner": self, "metrics_logger": self.metrics}
            make_callback(name, self._callbacks, functions[name], kwargs=arguments)

        episodes = [TextEpisode(group, episode) for group in groups for episode in group.episodes]
        for index, episode in enumerate(episodes):
            unused: dict[str, Any] = {"env": None, "prev_episode_chunks": []}
            fire(
                "on_episode_end", episode=episode, env_index=index, rl_module=self.module, **unused
            )
        fire("on_sample_end", samples=episodes)

    def _start_vllm(self, task: TaskSpec) -> Any:
        """It starts at the first request, which brings the limits on length."""
        from rllib_llm.engines.vllm_engine import VllmEngine  # vLLM is optional.

        config, limits, length = self.resolved, task.limits, task.limits.max_episode_tokens
        if limits.max_turns == 1:
            length = min(length, limits.max_prompt_tokens + limits.max_response_tokens)
        return VllmEngine(
            config.model_spec,
            max_length=length,
            has_stop_strings=bool(config.stop_strings) or task.has_agent,
            narrows_sampling=bool(narrowing_keys(config)),
            with_pictures=task.may_have_pictures,
            tensor_parallel_size=config.tensor_parallel_size,
            colocate=config.colocate,
            gpu_share=own_vllm_share(),
            native_transfer=config.weight_transfer == "native",
            options=config.engine_kwargs,
        )
