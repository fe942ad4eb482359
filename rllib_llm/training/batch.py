"""From scored groups to optimiser steps: rewards per token, advantages and loss weights."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_llm.errors import ConfigError
from rllib_llm.training.advantages import (
    AdvantageInputs,
    Estimator,
    discounted_returns,
    distillation,
    dr_grpo,
    gae,
    grpo,
    lambda_returns,
    reinforce_plus_plus,
    rloo,
    whiten_in_place,
)
from rllib_llm.training.losses import kl_penalty
from rllib_llm.training.samples import Sample, gather, scatter
from rllib_llm.trajectory import Episode, Group

PART_TOKENS = 2**17


@dataclass
class TrainEpisode:
    """A scored episode, with one training sample for each of its token sequences."""

    group_id: int
    episode: Episode
    samples: list[Sample]


class TrainBatch:
    """The episodes that have a score. The others are in neither the baseline nor the loss."""

    def __init__(self, groups: Sequence[Group], is_trainable: bool = True, env_steps: int = 0):
        self.is_trainable = is_trainable
        """False if dynamic sampling kept no group, so that these only feed the metrics."""
        self.env_steps = env_steps
        """The turns that were played to fill it, those of dropped groups included."""
        self.episodes = [
            TrainEpisode(g.group_id, episode, [Sample(s, g.group_id) for s in episode.sequences])
            for g in groups
            for episode in g.episodes
            if episode.score is not None
        ]
        self.samples = [sample for entry in self.episodes for sample in entry.samples]
        self.rewards = torch.empty(0)
        """Per episode, after any KL penalty."""
        self.kl = torch.empty(0)
        """Per token, where it is part of the reward."""

    @classmethod
    def to_imitate(cls, groups: Sequence[Group]) -> "TrainBatch":
        """For episodes that were given. Every token of theirs has an advantage of 1."""
        turns = sum(len(episode.turn_lengths) for group in groups for episode in group.episodes)
        batch = cls(groups, env_steps=turns)
        for sample in batch.samples:
            sample.per_token["advantages"] = np.ones(sample.sequence.num_sampled, np.float32)
        return batch

    def compute_advantages(
        self,
        estimator: Estimator,
        *,
        gamma: float = 1.0,
        lambda_: float = 1.0,
        kl_coeff: float = 0.0,
        kl_estimator: str = "k1",
    ) -> None:
        if not self.samples:
            return
        lengths = torch.tensor([entry.episode.response_length for entry in self.episodes])
        groups = torch.tensor([e.group_id for e in self.episodes]).unique(return_inverse=True)[1]
        bounds = [0, *lengths.cumsum(0).tolist()]
        has_values = "values" in self.samples[0].per_token
        self.rewards = torch.empty(len(lengths), dtype=torch.float64)
        self.kl = torch.empty(bounds[-1] if kl_coeff else 0)
        returns = torch.empty(bounds[-1])

        def inputs_of(first: int, stop: int) -> AdvantageInputs:
            entries = self.episodes[first:stop]
            samples = [sample for entry in entries for sample in entry.samples]

            def known(name: str) -> Tensor | None:
                return gather(samples, name, np.float64) if name in samples[0].per_token else None

            if (logprobs := known("old_logprobs")) is None:
                logprobs = gather(samples, "sampler_logprobs", np.float64)
            token_rewards = _token_rewards([entry.episode for entry in entries])
            if kl_coeff:
                kl = kl_penalty(logprobs, gather(samples, "reference_logprobs"), kl_estimator)
                self.kl[bounds[first] : bounds[stop]] = kl
                token_rewards.sub_(kl, alpha=kl_coeff)
            per_episode = token_rewards, lengths[first:stop], groups[first:stop]
            per_token = logprobs, known("values"), known("teacher_logprobs")
            return AdvantageInputs(*per_episode, *per_token, gamma, lambda_)

        # A few episodes at a time stay in the processor's cache, and take no memory to speak of.
        is_by_part = estimator in (reinforce_plus_plus, gae, distillation)
        advantages = torch.empty(bounds[-1] if is_by_part else 0, dtype=torch.float64)
        cuts = np.searchsorted(bounds, range(0, bounds[-1], PART_TOKENS)).tolist()
        for first, stop in itertools.pairwise(sorted({*cuts, len(lengths)})):
            part, tokens = inputs_of(first, stop), slice(bounds[first], bounds[stop])
            self.rewards[first:stop] = part.rewards
            if has_values:
                returns[tokens] = targets = lambda_returns(part)
            if estimator is gae:
                assert part.values is not None
                advantages[tokens] = targets - part.values
            elif is_by_part:
                unwhitened = distillation if estimator is distillation else discounted_returns
                advantages[tokens] = unwhitened(part)

        if estimator in (grpo, dr_grpo, rloo):  # They read only totals, here as one token each.
            totals = self.rewards
            advantages = estimator(
                AdvantageInputs(totals, torch.ones_like(lengths), groups, totals)
            )
        elif not is_by_part:
            advantages = torch.as_tensor(estimator(inputs_of(0, len(lengths))))
        elif estimator is not distillation:
            whiten_in_place(advantages)
        advantages = _per_token(estimator, advantages, lengths)
        scatter(self.samples, "advantages", advantages)
        scatter(self.samples, "returns", returns if has_values else returns.copy_(advantages))

    def mean_advantages(self) -> dict[tuple[int, int], float]:
        """By group id and sample index, for the episodes that are trained on."""
        return {
            (e.group_id, e.episode.sample_index): float(
                sum(s.per_token["advantages"].sum(dtype=np.float64) for s in e.samples)
                / e.episode.response_length
            )
            for e in self.episodes
            if self.is_trainable
        }

    def optimizer_steps(
        self, count: int, aggregation: str, constant_length: int, mask_truncated: bool = False
    ) -> list[list[Sample]]:
        """Splits the episodes in order, which keeps groups together, and sets the loss weights."""
        kept = [
            entry
            for entry in self.episodes
            if self.is_trainable
            and not (mask_truncated and entry.episode.finish_reason == "length")
        ]
        steps = []
        for indices in np.array_split(np.arange(len(kept)), count):
            entries = [kept[index] for index in indices]
            num_tokens = sum(entry.episode.response_length for entry in entries)
            for entry in entries:
                denominator = {
                    "token_mean": num_tokens,
                    "sequence_mean": len(entries) * entry.episode.response_length,
                    "constant": len(entries) * constant_length,
                }[aggregation]
                for sample in entry.samples:
                    sample.loss_weight, sample.step_tokens = 1 / denominator, num_tokens
            if entries:
                steps.append([sample for entry in entries for sample in entry.samples])
        return steps


def overlong_penalty(episode: Episode, max_response_tokens: int, buffer_tokens: int) -> float:
    """Falls from 0 to -1 as the longest turn runs through the last `buffer_tokens` of its limit."""
    if not buffer_tokens or not episode.turn_lengths:
        return 0.0
    excess = max(episode.turn_lengths) - (max_response_tokens - buffer_tokens)
    return -max(excess, 0) / buffer_tokens


def _token_rewards(episodes: Sequence[Episode]) -> Tensor:
    turn_ends = np.cumsum([length for episode in episodes for length in episode.turn_lengths])
    last_turns = np.cumsum([len(episode.turn_lengths) for episode in episodes]) - 1
    rewards = np.zeros(turn_ends[-1])
    rewards[turn_ends - 1] = [reward for episode in episodes for reward in episode.turn_rewards]
    rest = [(episode.score or 0.0) - sum(episode.turn_rewards) for episode in episodes]
    rewards[turn_ends[last_turns] - 1] += rest
    return torch.from_numpy(rewards)


def _per_token(estimator: Estimator, advantages: Tensor, lengths: Tensor) -> Tensor:
    shapes = lengths.shape, (int(lengths.sum()),)
    values = advantages.detach().float().cpu().numpy()
    if advantages.shape not in shapes or not np.isfinite(values).all():
        raise ConfigError(
            f"advantage {getattr(estimator, '__name__', '')} must return finite numbers: one per "
            f"episode ({len(lengths)}) or one per token ({shapes[1][0]})."
        )
    return torch.from_numpy(values if values.shape == shapes[1] else values.repeat(lengths.numpy()))
