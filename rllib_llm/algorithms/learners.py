"""The algorithm's side of the LearnerGroup: updates, state, and the weights for the runners."""

import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
import safetensors.torch
import torch
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rllib_llm.algorithms import ray_private
from rllib_llm.algorithms.learner import StateKind, TextLearner
from rllib_llm.algorithms.object_store import put_tensors
from rllib_llm.algorithms.sample_request import Weights
from rllib_llm.checkpoint.export import exported_files, publish_files
from rllib_llm.checkpoint.state import Counters
from rllib_llm.config.resolved import ResolvedConfig
from rllib_llm.errors import UserError
from rllib_llm.storage import Folder
from rllib_llm.training.balancing import balance
from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.metrics import Metrics, balance_metrics, update_metrics
from rllib_llm.training.plan import plan_update
from rllib_llm.training.samples import Sample
from rllib_llm.training.update import UpdateReport, UpdateRequest

T = TypeVar("T")
KINDS: tuple[StateKind, ...] = ("weights", "optimizer")
GRACE_S = 15
"""How long the other learners have to return once one has failed."""


class LearnerLostError(RuntimeError):
    """RLlib never restarts a learner, so the trial has to start again from a checkpoint."""


@dataclass(frozen=True)
class UpdateResult:
    """What all the learners together did in one iteration."""

    metrics: Metrics
    optimizer_steps: int
    sequences_trained: int
    seconds_at_peak: float
    """How long its FLOPs would have taken at the devices' peak speed."""
    logged: list[dict[str, Any]]
    """What a subclass gave to each learner's metrics logger."""
    slowdowns: list[str]

    @property
    def notes(self) -> Iterator[str]:
        yield from self.slowdowns
        if self.metrics["actor/skipped_updates"]:
            yield "A gradient was not finite, so its step was skipped. Try a lower lr."
        if not self.optimizer_steps:
            yield (
                "An iteration had nothing to train on: every group tied under dynamic_sampling, "
                "every reply was masked as truncated, or no reward applied to any reply."
            )


class Learners:
    """Drives the learners as one, whether that is an object in this process or many actors."""

    def __init__(
        self,
        group: Any,
        config: ResolvedConfig,
        total_steps: int | None,
        on_progress: Callable[[int, int], None],
    ):
        self._group = group
        self._config = config
        self._total_steps = total_steps
        self._layout = config.layout
        self.local: TextLearner | None = self.each(lambda it: it)[0] if group.is_local else None
        self.info = self.each(lambda it: it.info())[0]
        if self.local:
            self.local.updater.on_progress = on_progress

    def each(self, function: Callable[[TextLearner], T]) -> list[T]:
        """Results in the order of the learners' ranks."""
        if self._group.is_local:
            return [result.get() for result in self._group.foreach_learner(function)]
        actors = ray_private.learner_actors(self._group)
        calls = [actor.apply.remote(lambda it: (it.layout.rank, function(it))) for actor in actors]
        ranked = _results_or_first_error(dict(zip(calls, actors, strict=True)))
        return [value for _, value in sorted(ranked, key=lambda pair: pair[0])]

    def annotate(self, batch: TrainBatch) -> None:
        """Adds the log-probs and values that the advantages need to the batch's samples."""
        config = self._config
        compares = config.teacher_model_id or (config.kl_coeff and config.kl_in_reward)
        passes = {
            "old_logprobs": config.has_critic or (compares and not config.sampler_is_exact),
            "reference_logprobs": config.kl_coeff,
            "teacher_logprobs": config.teacher_model_id,
        }
        if names := [name for name, is_needed in passes.items() if is_needed]:
            self.score(batch.samples, names)

    def score(self, samples: Sequence[Sample], names: Sequence[str]) -> None:
        """Gives the samples each kind of log-probs in `names`. The policy's are `old_logprobs`."""
        budget = self._config.max_tokens_per_micro_batch
        if self.local:
            self.local.annotate(samples, names, budget)
        else:
            shares = balance(samples, self._layout.data_size)
            stored = [ray.put(share) for share in shares]
            results = self.each(
                lambda it: it.annotate(ray.get(it.layout.own_share(stored)), names, budget)
            )
            for share, annotations in zip(self._layout.deal(shares), results, strict=True):
                for sample, per_token in zip(share, annotations, strict=True):
                    sample.per_token = per_token

    def update(self, batch: TrainBatch, so_far: Counters) -> UpdateResult:
        """Takes all of an iteration's optimiser steps. `so_far` fixes their learning rates."""
        config, objective = self._config, self._config.objective
        batches = batch.optimizer_steps(
            config.num_batches_per_update,
            config.loss_aggregation,
            config.max_response_tokens,
            config.mask_truncated,
        )
        skip_idle = not self.info.has_own_loss  # A user's loss need not vanish with the advantage.
        plan = plan_update(batch.samples, batches, objective, self._layout.data_size, skip_idle)
        steps = [
            config.step_settings(so_far.optimizer_steps + number, so_far.turns, self._total_steps)
            for number in range(len(batches) * config.num_epochs)
        ]
        budget = config.max_tokens_per_micro_batch
        requests = [
            UpdateRequest(share, steps, objective, budget, config.sampler_is_exact)
            for share in plan.batches
        ]
        requests[0].parity_samples = plan.parity_samples
        timesteps = {NUM_ENV_STEPS_SAMPLED_LIFETIME: so_far.turns + batch.env_steps}
        stored = requests if self.local else [ray.put(request) for request in requests]
        reports = self.each(functools.partial(_update, stored, timesteps))

        measured = update_metrics(reports) | balance_metrics(plan)
        if not steps:
            unused = config.step_settings(so_far.optimizer_steps, so_far.turns, self._total_steps)
            measured["actor/lr"] = unused.lr * unused.lr_scale
        if not config.kl_coeff:
            del measured["actor/reference_kl"]
        elif config.kl_in_reward:
            measured["actor/reference_kl"] = torch.mean(batch.kl).item()
        if not config.has_critic:
            del measured["critic/vf_loss"]
        flops = sum(report.sums["flops"] for report in reports)
        return UpdateResult(
            measured,
            optimizer_steps=len(steps),
            sequences_trained=config.num_epochs * sum(map(len, batches)),
            seconds_at_peak=flops / (self.info.peak_flops * len(reports)),
            logged=[report.logged for report in reports],
            slowdowns=[text for report in reports for text in report.slowdowns],
        )

    def start_over(self, config: Any) -> None:
        self.each(lambda it: it.start_over(config))

    def restore_initial_state(self) -> None:
        self.each(lambda it: it.restore_initial_state())

    def read_state(self, kind: StateKind) -> Iterator[bytes]:
        """Safetensors files of bounded size, one at a time."""
        for names in self.each(lambda it: it.chunk_names(kind))[0]:
            yield self.each(functools.partial(_as_file, kind, names))[0]

    def load(self, state: Mapping[StateKind, Iterable[bytes]], env_steps: int) -> None:
        self.each(lambda it: it.optimizer.clear())
        for kind in KINDS:
            for content in state[kind]:
                self._write(kind, content)
        self.each(lambda it: ray_private.follow_lr_schedules(it, env_steps))

    def _write(self, kind: StateKind, content: bytes) -> None:
        if self.local:
            self.local.write_chunk(kind, content)
        else:
            reference = ray.put(content)
            self.each(lambda it: it.write_chunk(kind, ray.get(reference)))

    def share_weights(self, dtype: torch.dtype | None) -> list[ray.ObjectRef]:
        """Chunks in Ray's object store, which reach the runners without passing through here."""
        return self.each(lambda it: _put_weights(it, dtype))[0]

    def export(self, folder: Folder, merge_lora: bool, counters: Mapping[str, Any]) -> None:
        spec, dtype = self._config.model_spec, self._config.export_dtype
        chunks = map(safetensors.torch.load, self.read_state("weights"))
        with exported_files(spec, chunks, merge_lora, dtype) as files:
            publish_files(files, folder, counters)


class WeightPublisher:
    """Makes the learners' weights the ones that the next request to a runner names."""

    def __init__(self, learners: Learners, config: ResolvedConfig, is_shared: bool):
        """`is_shared` says that the one runner uses the one learner's own model."""
        self._learners = learners
        self._is_stored = not is_shared and config.weight_transfer == "object_store"
        is_halved = config.precision == "bf16" and not config.model_spec.uses_lora
        self._dtype = torch.bfloat16 if is_halved else None
        self.current = Weights()

    def publish(self, version: int) -> None:
        chunks = tuple(self._learners.share_weights(self._dtype)) if self._is_stored else ()
        self.current = Weights(version, uuid.uuid4().int, chunks)


def _results_or_first_error(calls: Mapping[ray.ObjectRef, Any]) -> list[Any]:
    """Ends the learners that wait for a failed one, as NCCL would let them for half an hour."""
    results, pending = [], list(calls)
    while pending:
        [done], pending = ray.wait(pending)
        try:
            results.append(ray.get(done))
        except ray.exceptions.RayError as error:
            ended, stuck = ray.wait([done, *pending], num_returns=1 + len(pending), timeout=GRACE_S)
            for call in stuck:
                ray.kill(calls[call])
            # A survivor's error about its lost peer may come before the news of the death.
            errors = [call.future().exception() for call in ended]
            for killed in (e for e in errors if isinstance(e, ray.exceptions.OutOfMemoryError)):
                raise killed from None
            if any(isinstance(each, ray.exceptions.RayActorError) for each in errors):
                raise LearnerLostError("A learner has died. Resume from a checkpoint.") from error
            cause = getattr(error, "cause", None)
            raise cause if isinstance(cause, UserError) else error from None
    return results


def _update(requests: list[Any], timesteps: dict[str, Any], learner: TextLearner) -> UpdateReport:
    own = learner.layout.own_share(requests)
    data = TrainingData(batch=ray.get(own) if isinstance(own, ray.ObjectRef) else own)
    return learner.update(training_data=data, timesteps=timesteps)


def _as_file(kind: StateKind, names: list[str], learner: TextLearner) -> bytes:
    return safetensors.torch.save(learner.read_chunk(kind, names))


def _put_weights(learner: TextLearner, dtype: torch.dtype | None) -> list[ray.ObjectRef]:
    chunks = learner.chunk_names("weights")
    return [put_tensors(learner.read_chunk("weights", names, dtype)) for names in chunks]
