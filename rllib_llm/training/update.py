"""One learner's share of an update."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rllib_llm.modeling.packing import PackedBatch, input_ids_of, split_by_budget
from rllib_llm.modeling.policy import Policy, TokenOutputs
from rllib_llm.training.budget import DeviceShare, TokenBudget
from rllib_llm.training.flops import FlopCounter
from rllib_llm.training.objective import Objective
from rllib_llm.training.optimizer import Gradients, Optimizer, StepSettings
from rllib_llm.training.packer import Packer
from rllib_llm.training.parallel import ParallelLayout
from rllib_llm.training.passes import BACKWARD, Pass, directions_of, schedule_passes
from rllib_llm.training.samples import Sample, gather, micro_batch, scatter


@dataclass
class UpdateRequest:
    """What the algorithm sends to one learner for one iteration."""

    batches: list[list[Sample]]
    """This learner's samples for each batch of an epoch: only those that have a gradient."""
    steps: list[StepSettings]
    """One per optimiser step. The steps go round the batches."""
    objective: Objective
    max_tokens_per_micro_batch: int | None
    """None leaves it to the learner."""
    trust_sampler: bool = False
    """Whether the sampler's log-probs are the learner's own to rounding."""
    parity_samples: list[Sample] = field(default_factory=list)
    """To compare with the sampler, where the first step has nothing to compute."""


@dataclass
class UpdateReport:
    """What one learner measured in an update: sums over its tokens, and a value for each step."""

    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    grad_norms: list[float] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)
    logged: dict[str, Any] = field(default_factory=dict)
    """What a subclass of the learner gave to its metrics logger."""
    slowdowns: list[str] = field(default_factory=list)

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.sums[name] += amount


@dataclass(frozen=True)
class UpdateHooks:
    """Where a learner puts DDP's wrapper, and its subclass's own methods, into the update."""

    forward: Callable[[PackedBatch, float], TokenOutputs]
    no_sync: Callable[[], AbstractContextManager[object]] = nullcontext
    """Keeps DDP from averaging gradients before a step's last micro-batch."""
    mean_loss: Callable[[TokenOutputs, dict[str, Any]], Tensor] | None = None
    """Replaces the objective. It returns a mean over the tokens of a `micro_batch`."""
    postprocess_gradients: Callable[[Gradients], Gradients] | None = None
    """Replaces the clipping of each step's whole gradient."""


class Updater:
    """Runs one learner's forward and backward passes, micro-batch by micro-batch, and its steps."""

    def __init__(
        self,
        policy: Policy,
        optimizer: Optimizer,
        layout: ParallelLayout | None = None,
        hooks: UpdateHooks | None = None,
        share: DeviceShare | None = None,
    ):
        self._policy = policy
        self._optimizer = optimizer
        self._layout = layout or ParallelLayout()
        self._hooks = hooks or UpdateHooks(forward=policy)
        self._flops = FlopCounter(policy)
        self._budget = TokenBudget(policy, self._layout, share or DeviceShare())
        self._has_broken_off = False
        self.on_progress: Callable[[int, int], None] = lambda done, total: None

    def update(self, request: UpdateRequest) -> UpdateReport:
        report = UpdateReport()
        if self._has_broken_off:
            self._policy.zero_grad()
        self._has_broken_off = True
        self._optimizer.reserve_moments()
        self._find_old_logprobs(request, report)
        for step, settings in enumerate(request.steps):
            # DDP and FSDP would not notice a gradient that is added in place.
            is_alone = self._layout.world_size == 1
            with self._policy.accumulating_in_place() if is_alone else nullcontext():
                sums = self.accumulate_gradients(request, step, report)
            grad_norm = self._optimizer.step(settings, self._hooks.postprocess_gradients)
            report.learning_rates.append(self._optimizer.learning_rate(settings))
            report.grad_norms.append(grad_norm)
            if math.isfinite(grad_norm):
                report.add(**sums)
        if request.batches:
            _compare_with_sampler(request.batches[0], report)
        if self._layout.sequence_rank:  # The first learner of these samples has the same sums.
            report.sums.clear()
        self._has_broken_off = False
        return report

    def accumulate_gradients(
        self, request: UpdateRequest, step: int, report: UpdateReport
    ) -> dict[str, float]:
        objective, samples = request.objective, request.batches[step % len(request.batches)]
        budget = request.max_tokens_per_micro_batch
        schedule = self._schedule(self._policy, samples, budget, backward=True)
        sums: dict[str, Tensor] = {}
        first_logprobs = []

        def loss_of(batch: PackedBatch, part: list[Sample]) -> Tensor:
            outputs = self._hooks.forward(batch, objective.temperature)
            if batch.graft or part:  # A filler does not count as work.
                flops = self._flops.count(batch, backward=True)
                report.add(flops=flops, packed_tokens=batch.num_tokens)
            if not part:
                return _zero_loss(outputs)
            loss, part_sums = self._loss(objective, outputs, part)
            for name, value in part_sums.items():
                sums[name] = sums.get(name, 0) + value
            if "old_logprobs" not in part[0].per_token:
                first_logprobs.append((part, outputs.logprobs.detach()))
            report.add(unpacked_tokens=sum(len(input_ids_of(s.sequence)) for s in part))
            return self._layout.summed(loss)

        # Only this holds a loss, whose graph would keep a finished trunk's leaves alive.
        losses: dict[Pass, Tensor] = {}
        count = len(schedule)
        with closing(Packer(self._policy, samples)) as packer:
            for number, each in enumerate(schedule):
                with self._hooks.no_sync() if number + 2 < count else nullcontext():
                    if each in losses:
                        packer.finish(each, losses.pop(each))
                        continue
                    self.on_progress((step * count + number) // 2, len(request.steps) * count // 2)
                    losses[each] = loss_of(*packer.pack(each))
        # Read only now, so that the device is never waited for between micro-batches.
        for part, logprobs in first_logprobs:
            scatter(part, "old_logprobs", logprobs)
        num_tokens = sum(sample.sequence.num_sampled for sample in samples)
        return {name: value.item() for name, value in sums.items()} | {"tokens": num_tokens}

    @torch.no_grad()
    def score(
        self,
        model: Policy,
        samples: Sequence[Sample],
        name: str,
        temperature: float,
        budget: int | None,
    ) -> UpdateReport:
        """Stores `model`'s log-probs under `name`, and the policy's values."""
        report = UpdateReport()
        scored, packer = [], Packer(model, samples)
        schedule = self._schedule(model, samples, budget, backward=False)
        for each, direction in zip(schedule, directions_of(schedule), strict=True):
            if direction == BACKWARD:
                packer.finish(each)
                continue
            batch, part = packer.pack(each)
            outputs = model(batch, temperature)
            if each.members:
                report.add(flops=self._flops.count(batch, backward=False))
            if part:
                scored.append((part, outputs))
                report.add(scored_tokens=len(batch.targets))
        # Read only now, so that the device is never waited for between micro-batches.
        for part, outputs in scored:
            scatter(part, name, outputs.logprobs)
            if name == "old_logprobs" and outputs.values is not None:
                scatter(part, "values", outputs.values)
            report.add(scored_entropy=outputs.entropy.sum().item())
        return report

    def _loss(
        self, objective: Objective, outputs: TokenOutputs, samples: Sequence[Sample]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The micro-batch's share of its step's loss, and sums for the metrics."""
        batch = micro_batch(samples, outputs.logprobs)
        loss, sums = objective.loss(outputs, batch)
        if self._hooks.mean_loss:
            # Means that are weighted by their share of the tokens add up to the step's mean.
            share = len(outputs.logprobs) / samples[0].step_tokens
            batch["loss_weights"] = batch["loss_weights"] / share
            loss = share * self._hooks.mean_loss(outputs, batch) + _zero_loss(outputs)
            sums["loss"] = loss.detach()
        return loss, sums

    def _find_old_logprobs(self, request: UpdateRequest, report: UpdateReport) -> None:
        """The first batch needs none: the weights have not moved when it is computed."""
        later = [sample for batch in request.batches[1:] for sample in batch]
        if request.trust_sampler:
            for sample in later:
                sample.per_token.setdefault("old_logprobs", sample.sequence.logprobs)
        for sample in request.parity_samples:
            sample.per_token.pop("old_logprobs", None)
        unknown = [
            s
            for s in dict.fromkeys(later + request.parity_samples)
            if "old_logprobs" not in s.per_token
        ]
        temperature, budget = request.objective.temperature, request.max_tokens_per_micro_batch
        report.add(**self.score(self._policy, unknown, "old_logprobs", temperature, budget).sums)
        _compare_with_sampler(request.parity_samples, report)

    def _schedule(
        self, model: Policy, samples: Sequence[Sample], budget: int | None, backward: bool
    ) -> list[Pass]:
        inputs = [input_ids_of(sample.sequence) for sample in samples]
        if not budget:
            own = self._budget.default(model, max(map(len, inputs), default=1), backward)
            budget = self._layout.agreed(own, model.device)
        if model.keeps_trunks:
            schedule = schedule_passes(inputs, budget, self._budget.trunk_costs)
        else:
            parts = split_by_budget(inputs, budget, model.uses_tree)
            schedule = [each for part in parts for each in [Pass(part)] * 2]
        return self._layout.with_fillers(schedule, backward, model.device)


def _zero_loss(outputs: TokenOutputs) -> Tensor:
    """Gives every weight a gradient of zero, since DDP waits for each of them."""
    return torch.stack([0 * values.sum() for values in outputs if values is not None]).sum()


def _compare_with_sampler(samples: Sequence[Sample], report: UpdateReport) -> None:
    if samples:
        gaps = (gather(samples, "old_logprobs") - gather(samples, "sampler_logprobs")).abs()
        report.add(logprob_gap=gaps.sum().item(), compared_tokens=len(gaps))
