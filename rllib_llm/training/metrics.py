"""The metrics of an iteration, under verl's names where it has them. NaN means not available."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from rllib_llm.training.batch import TrainBatch
from rllib_llm.training.plan import Plan
from rllib_llm.training.samples import gather
from rllib_llm.training.update import UpdateReport
from rllib_llm.trajectory import Episode, Group

Metrics = dict[str, float]
MAX_NAME_CHARS = 200
GIB = 2**30


def ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan


def mean(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return ratio(math.fsum(known), len(known))


def spread(name: str, values: npt.ArrayLike) -> Metrics:
    array = np.asarray(values if np.size(values) else math.nan)
    found = {"max": array.max(), "mean": array.mean(dtype=np.float64), "min": array.min()}
    return {f"{name}/{kind}": float(value) for kind, value in found.items()}


def key_part(name: str) -> str:
    """A user's name for a reward or a source, in the only signs that MLflow accepts in a key."""
    parts = re.sub(r"[^\w./ -]", "_", name[:MAX_NAME_CHARS]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def total_tokens(groups: Iterable[Group]) -> int:
    return sum(episode.prompt_length + episode.response_length for episode in episodes_of(groups))


def total_turns(groups: Iterable[Group]) -> int:
    return sum(len(episode.turn_lengths) for episode in episodes_of(groups))


def reward_metrics(episodes: Sequence[Episode], names: Iterable[str]) -> Metrics:
    """One mean per reward function in `names`, and per further number that one reported."""
    parts = [episode.grade.parts for episode in episodes if episode.grade]
    every_name = dict.fromkeys([*names, *(name for part in parts for name in part)])
    return {
        f"reward/{key_part(name)}/mean": mean(part.get(name) for part in parts)
        for name in every_name
    }


def rollout_metrics(
    kept: Sequence[Group], sampled: Sequence[Group], weight_version: int
) -> Metrics:
    """`kept` is what is trained on; `sampled` also has what dynamic sampling left out."""
    everything = episodes_of(sampled)
    played = [episode for episode in episodes_of(kept or sampled) if episode.sequences]
    grades = [episode.grade for episode in everything if episode.grade]
    failures = sum(grade.error is not None for grade in grades)
    staleness = [weight_version - episode.weight_version for episode in everything]
    return {
        **spread("prompt_length", [episode.prompt_length for episode in played]),
        "prompt_length/clip_ratio": 0.0,  # a prompt is dropped or refused, never cut
        **spread("response_length", [episode.response_length for episode in played]),
        "response_length/clip_ratio": mean(e.finish_reason == "length" for e in played),
        "rollout/unfiltered_score/mean": mean(episode.score for episode in everything),
        "rollout/tied_group_ratio": mean(group.is_tied for group in sampled),
        "rollout/dropped_groups": len(sampled) - len(kept),
        "rollout/turns/mean": mean(len(episode.turn_lengths) for episode in played),
        "rollout/staleness/mean": mean(staleness),
        "rollout/staleness/max": max(staleness),
        "rollout/env_failures": sum(episode.env_error is not None for episode in everything),
        "rollout/reward_failures": failures,
        "rollout/reward_timeouts": sum(grade.timed_out for grade in grades),
        "rollout/reward_failure_ratio": failures / max(len(grades), 1),
    }


def advantage_metrics(batch: TrainBatch) -> Metrics:
    def per_token(name: str) -> npt.ArrayLike:
        return gather(batch.samples, name).numpy() if batch.samples else []

    measured = {
        **spread("critic/score", [entry.episode.score or 0.0 for entry in batch.episodes]),
        **spread("critic/rewards", batch.rewards.numpy()),
        **spread("critic/advantages", per_token("advantages")),
        **spread("critic/returns", per_token("returns")),
    }
    if batch.samples and "teacher_logprobs" in batch.samples[0].per_token:
        gaps = np.subtract(per_token("sampler_logprobs"), per_token("teacher_logprobs"))
        measured["actor/teacher_kl"] = float(gaps.mean())
    return measured


def balance_metrics(plan: Plan) -> Metrics:
    return {
        **spread("global_seqlen", plan.contiguous_loads),
        "global_seqlen/minmax_diff": max(plan.contiguous_loads) - min(plan.contiguous_loads),
        "global_seqlen/balanced_min": min(plan.balanced_loads),
        "global_seqlen/balanced_max": max(plan.balanced_loads),
    }


def update_metrics(reports: Sequence[UpdateReport]) -> Metrics:
    """From all the learners' reports. With no token computed, nothing moved or was clipped."""

    def total(name: str) -> float:
        return sum(report.sums[name] for report in reports)

    norms = reports[0].grad_norms
    taken = [norm for norm in norms if math.isfinite(norm)]
    tokens, steps = total("tokens"), max(len(taken), 1)
    squares = total("importance_squared")
    effective = min(total("importance") ** 2 / squares, tokens) if squares else 0.0
    # If no token had a gradient, the group that checked the sampler tells the entropy.
    source = "" if tokens else "scored_"
    return {
        "actor/loss": total("loss") / steps,
        "actor/pg_loss": total("pg_loss") / steps,
        "actor/grad_norm": mean(taken) if norms else 0.0,
        "actor/lr": mean(reports[0].learning_rates),
        "actor/entropy": ratio(total(f"{source}entropy"), total(f"{source}tokens")),
        "actor/ppo_kl": total("ppo_kl") / max(tokens, 1),
        "actor/pg_clipfrac": total("pg_clipfrac") / max(tokens, 1),
        "actor/pg_clipfrac_lower": total("pg_clipfrac_lower") / max(tokens, 1),
        "actor/reference_kl": total("reference_kl") / max(tokens, 1),
        "actor/optimizer_steps": len(norms),
        "actor/skipped_updates": len(norms) - len(taken),
        "critic/vf_loss": total("vf_loss") / steps,
        "rollout/logprob_gap": ratio(total("logprob_gap"), total("compared_tokens")),
        "rollout/importance_masked_ratio": total("masked") / max(tokens, 1),
        "rollout/effective_sample_size": effective / tokens if tokens else 1.0,
        "perf/max_memory_allocated_gb": max(r.sums["allocated_bytes"] for r in reports) / GIB,
        "perf/max_memory_reserved_gb": max(r.sums["reserved_bytes"] for r in reports) / GIB,
        "perf/tree_saved_ratio": (total("unpacked_tokens") - total("packed_tokens"))
        / max(total("unpacked_tokens"), 1),
    }
