"""Sequences in a model's own cache, which the plain engine advances with one forward pass.

Padding changes what recurrent layers compute, so contexts are read without any. Only their caches
are joined, with the keys padded on the left.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils
from transformers.generation.utils import ALL_CACHE_NAMES

from rllib_llm.engines.interface import Request
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.transfer import on_device

# A subclass may hold more than these do.
_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
# Rounding stays below these. Padding that a model attends to, or counts, is far above.
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.05}


class PlainBatch:
    """It starts from requests of one length, counting what they have sampled already."""

    def __init__(self, policy: Policy, requests: Sequence[Request]):
        self._policy = policy
        self.requests = list(requests)
        keyed = np.array([[*request.context.tolist(), *request.token_ids] for request in requests])
        spans = [span for request in requests for span in request.picture_spans]
        self._pictures = policy.vision.inputs(keyed, spans)
        self._ids = self._pictures["input_ids"] if self._pictures else self._on_device(keyed)
        self._padding = np.zeros(len(requests), np.int64)
        self._is_first = True
        # `generate` knows how to make every architecture's cache, but its loop waits at each token.
        prepared = policy.model.generate(
            self._ids,
            attention_mask=torch.ones_like(self._ids),
            max_new_tokens=max(r.max_tokens - len(r.token_ids) for r in requests),
            custom_generate=lambda *_, **arguments: arguments,
        )
        kept = (*ALL_CACHE_NAMES, "logits_to_keep", "use_cache")
        self._state = {name: prepared[name] for name in kept if name in prepared}
        self._takes_positions = "position_ids" in prepared

    @property
    def lengths(self) -> Ids:
        return int(self._ids.shape[1]) - self._padding

    def next_logits(self) -> Tensor:
        """To be followed by `append`."""
        model, given = self._policy.model, dict(self._state)
        places = torch.arange(self._ids.shape[1], device=self._ids.device)
        if self._padding.any():
            given["attention_mask"] = (places >= self._on_device(self._padding[:, None])).long()
        if self._takes_positions:
            shifts = np.array([r.position_shift for r in self.requests]) - self._padding
            given["position_ids"] = places + self._on_device(shifts[:, None])
        inputs = model.prepare_inputs_for_generation(
            self._ids, is_first_iteration=self._is_first, **given
        )
        if self._pictures:  # The model finds the positions of pictures itself.
            inputs = inputs | self._pictures | {"position_ids": None}
        with self._policy.vision.reading_strays(inputs) as inputs:
            outputs = model(**inputs)
        self._state |= {name: outputs[name] for name in ALL_CACHE_NAMES if name in outputs}
        self._state["next_sequence_length"] = 1 if self._state["use_cache"] else None
        self._is_first, self._pictures = False, {}
        logits: Tensor = outputs.logits
        return logits[:, -1].float()

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)

    def keep(self, rows: list[int]) -> None:
        """Only where `can_regroup`."""
        index = self._on_device(np.array(rows))
        self._cache.reorder_cache(index)
        self.requests = [self.requests[row] for row in rows]
        self._ids, self._padding = self._ids[index], self._padding[rows]
        self._align(int(self.lengths.max()))

    def absorb(self, others: Sequence["PlainBatch"]) -> None:
        """Only where `can_regroup`, and after each has had a step."""
        batches = [self, *others]
        width = max(int(batch.lengths.max()) for batch in batches)
        for batch in batches:
            batch._align(width)
        for layers in zip(*(batch._cache.layers for batch in batches), strict=True):
            stores = zip(*map(_stores_of, layers), strict=True)
            for same in stores:
                store, name = same[0]
                store[name] = torch.cat([each[name] for each, _ in same])
        self.requests = [request for batch in batches for request in batch.requests]
        self._ids = torch.cat([batch._ids for batch in batches])
        self._padding = np.concatenate([batch._padding for batch in batches])

    @property
    def _cache(self) -> Any:
        [cache] = [self._state[name] for name in ALL_CACHE_NAMES if name in self._state]
        return cache

    def _align(self, width: int) -> None:
        """Adds or removes padding. The last token of each row is not in the cache yet."""
        if not (added := width - self._ids.shape[1]):
            return
        self._ids = torch.nn.functional.pad(self._ids, (added, 0))
        self._padding = self._padding + added
        for layer in filter(_has_keys, self._cache.layers):
            held = width - 1
            if layer.is_sliding:
                layer.cumulative_length, held = held, min(held, layer.sliding_window - 1)
            padding = (0, 0, held - layer.keys.shape[-2], 0)
            layer.keys = torch.nn.functional.pad(layer.keys, padding)
            layer.values = torch.nn.functional.pad(layer.values, padding)

    def _on_device(self, ids: Ids) -> Tensor:
        return on_device(ids, self._policy.device)


def can_regroup(policy: Policy) -> bool:
    """Whether rows may join and leave a batch of this model without changing their logits."""
    if getattr(policy.model.config.get_text_config(), "attention_chunk_size", None):
        return False  # Its chunks begin further apart than a probe can reach.

    def after_one_step(length: int) -> PlainBatch:
        request = Request(np.arange(length) % 5 + 4, 4, 0, lambda _: False)
        batch = PlainBatch(policy, [request])
        return advanced(batch)[0]

    def advanced(batch: PlainBatch) -> tuple[PlainBatch, Tensor]:
        logits = batch.next_logits()
        batch.append(torch.full((len(logits),), 5, device=logits.device))
        return batch, logits - logits.mean(-1, keepdim=True)

    try:
        alone = after_one_step(2)
        if {type(layer) for layer in alone._cache.layers} - {*_KNOWN_LAYERS}:
            return False
        if type(alone._cache) is not cache_utils.DynamicCache:
            return False
        expected = torch.cat([advanced(alone)[1] for _ in range(2)])
        joined = after_one_step(2)
        joined.absorb([after_one_step(11)])
        padded = advanced(joined)[1][:1]
        joined.keep([0])
        found = torch.cat([padded, advanced(joined)[1]])
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Any surprise means that its state is not held the way we assume.
        return False
    return bool((found - expected).norm() <= _TOLERANCES[policy.spec.precision] * expected.norm())


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, cache_utils.DynamicLayer) and layer.get_seq_length() > 0


def _stores_of(layer: Any) -> list[tuple[dict[Any, Any], Any]]:
    """Where each of a layer's tensors is kept: a dict, and its key there."""
    states = [getattr(layer, name, {}) for name in ("conv_states", "recurrent_states")]
    stores = [(each, key) for each in states for key, state in each.items() if state is not None]
    return stores + [(vars(layer), name) for name in ("keys", "values") if _has_keys(layer)]
