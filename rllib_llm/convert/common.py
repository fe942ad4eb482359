"""The parts of a translation that are the same for TRL and verl."""

import math
from collections.abc import Sequence

from rllib_llm.config.settings import DEFAULTS
from rllib_llm.convert.draft import Draft, Topic

_NARROWING_KEYS = ("top_p", "top_k", "min_p", "repetition_penalty")


def positive(value: float | None) -> float | None:
    """Where we write null, they write 0 or -1."""
    return value if value and value > 0 else None


def split_rollout(draft: Draft, episodes: int, per_step: int, *keys: str) -> int:
    """Sets the episodes of an optimiser step, and returns the steps of one pass over them."""
    if episodes % per_step:
        least = math.ceil(episodes / per_step)
        smaller = (steps for steps in range(least, 2 * least) if episodes % steps == 0)
        steps = next(smaller, 1)
        draft.differs(
            f"Steps of {per_step} episodes do not divide the {episodes} of an iteration, so they "
            f"take {episodes // steps}.",
            *keys,
        )
        per_step = episodes // steps
    draft.set("global_train_batch_size", per_step, *keys)
    return episodes // per_step


def set_engine(draft: Draft, wants_vllm: bool, key: str) -> bool:
    """Returns whether it is vLLM. The sampling settings and quantization must be set already."""
    if wants_vllm and "quantization" in draft.values:
        wants_vllm = False
        draft.note(Topic.HARMLESS, "The slower torch engine samples, from the quantised weights.")
    changed = [k for k in _NARROWING_KEYS if draft.values.get(k, DEFAULTS[k]) != DEFAULTS[k]]
    if wants_vllm and changed and draft.values.get("temperature", 1) != 1:
        wants_vllm = False
        draft.note(
            Topic.HARMLESS,
            f"The slower torch engine samples, since vLLM's log-probs are not the policy's under "
            f"{changed[0]} and a temperature other than 1.",
        )
    draft.set("engine", "vllm" if wants_vllm else "torch", key)
    return wants_vllm


def set_importance_mask(draft: Draft, low: float, high: float, *keys: str) -> None:
    if 0 <= low < 1 < high:
        draft.set("importance_mask", [low, high], *keys)
    else:
        draft.differs("Left out. The range of importance_mask must lie around 1.", *keys)


def set_learners(draft: Draft, learners: int, keys: Sequence[str]) -> None:
    """A single learner needs no actor of its own."""
    draft.set("num_learners", learners if learners > 1 else 0, *keys)


def set_tensor_parallel_size(draft: Draft, key: str, gpus_per_node: int) -> None:
    size = math.gcd(draft.count(key), gpus_per_node)
    if size != draft[key]:
        text = f"Each vLLM takes {size} of a node's {gpus_per_node} GPUs, not {draft[key]}."
        draft.note(Topic.HARMLESS, text, key)
    draft.set("tensor_parallel_size", size, key)


def note_kept_checkpoints(draft: Draft) -> None:
    if "checkpoint.frequency" in draft.values and "checkpoint.keep_latest" not in draft.values:
        draft.note(
            Topic.HARMLESS,
            f"{draft.framework.name} keeps every checkpoint. Here the newest and the best stay, "
            "unless you set checkpoint.keep_latest.",
        )


def require(draft: Draft, *keys: str) -> None:
    """Says which of our settings are still empty, by the keys that would have filled them."""
    for key in keys:
        if (ours := draft.framework.keys[key].ours) not in draft.values:
            draft.note(Topic.UNKNOWN, f"There is no {key}, so {ours} is missing below.")
