"""Keys and values of the prefixes computed so far, each token held once."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.packing import split_by_budget, tree_inputs
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.prefix_tree import Ids, PrefixTree, common_prefix_length, sort_key
from rllib_llm.modeling.shapes import attention_shapes
from rllib_llm.modeling.transfer import on_device
from rllib_llm.modeling.tree_attention import TreeAttention
from rllib_llm.trajectory import PictureSpan

PREFILL_TOKENS = 4096
CPU_CACHE_BYTES = 2 * 2**30
GPU_CACHE_SHARE = 0.2


class PrefixCache:
    """A pool of slots, one per token. It grows as needed, and past `limit` only when it must."""

    def __init__(self, policy: Policy, limit: int):
        self._policy = policy
        self._limit = limit
        self._entries: list[tuple[bytes, Ids, Ids]] = []
        """The sort key, the tokens and the slots of each sequence that is held."""
        self._free = np.empty(0, np.int64)
        self.layers: list[list[Tensor]] = []
        """Keys and values, each [heads, slots, head size]."""
        self.capacity = 0

    @property
    def num_used(self) -> int:
        return self.capacity - len(self._free)

    def reserve(self, count: int) -> None:
        if count > len(self._free):
            grown = max(self.num_used + count, min(2 * self.capacity, self._limit))
            self._free, self.capacity = np.r_[self._free, self.capacity : grown], grown

    def allocate(self, count: int) -> Ids:
        self.reserve(count)
        slots, self._free = np.split(self._free, [count])
        return slots.copy()

    def release(self, slots: Ids) -> None:
        """Takes back slots that were never remembered."""
        self._free = np.concatenate([self._free, slots])

    def forget_all_but(self, slots: Sequence[Ids]) -> None:
        is_kept = np.zeros(self.capacity, bool)
        is_kept[np.concatenate(slots)] = True
        self._entries = [entry for entry in self._entries if is_kept[entry[2]].all()]
        self._free = np.flatnonzero(~is_kept)

    def forget_prefixes(self) -> None:
        """No later context finds what is held. Its slots stay taken until `forget_all_but`."""
        self._entries = []

    def slots_of(self, token_ids: Ids) -> Ids:
        """The slots of the longest prefix of `token_ids` that is held."""
        place = bisect.bisect(self._entries, sort_key(token_ids), key=lambda entry: entry[0])
        matches = [
            slots[: common_prefix_length(tokens, token_ids)]
            for _, tokens, slots in self._entries[max(place - 1, 0) : place + 1]
        ]
        return max(matches, key=len, default=np.empty(0, np.int64))

    def prefill(self, sequences: Sequence[Ids], spans: Sequence[PictureSpan] = ()) -> None:
        """Computes whatever is not held yet. `spans` has every picture in the sequences."""
        # In multi-turn work most of a tree is cached, and only the rest should count.
        pending = sum(len(ids) - len(self.slots_of(ids)) for ids in sequences)
        budget = PREFILL_TOKENS if pending > PREFILL_TOKENS else sum(map(len, sequences))
        for indices in split_by_budget(sequences, budget, as_tree=True):
            self._prefill_tree([sequences[index] for index in indices], spans)

    def extend(self, token_ids: Ids, layers: Sequence[Sequence[Tensor]]) -> None:
        """Takes over keys and values that decoding computed for the last tokens of `token_ids`."""
        held = self.slots_of(token_ids)
        missing = len(token_ids) - len(held)
        if 0 < missing <= layers[0][0].shape[1]:
            new = self.allocate(missing)
            slots = on_device(new, self._policy.device)
            for layer, tensors in enumerate(layers):
                self.store(layer, slots, *(tensor[:, -missing:] for tensor in tensors))
            self.remember(token_ids, np.concatenate([held, new]))

    def remember(self, token_ids: Ids, slots: Ids) -> None:
        key = sort_key(token_ids)
        place = bisect.bisect_left(self._entries, key, key=lambda entry: entry[0])
        is_known = place < len(self._entries) and self._entries[place][0] == key
        self._entries[place : place + is_known] = [(key, token_ids, slots)]

    def store(self, layer: int, slots: Tensor, *keys_and_values: Tensor) -> list[Tensor]:
        """Returns all of the layer's keys and values."""
        if layer == len(self.layers):
            self.layers.append([tensor[:, :0] for tensor in keys_and_values])
        held = self.layers[layer] = [_widened(each, self.capacity) for each in self.layers[layer]]
        for pool, tensor in zip(held, keys_and_values, strict=True):
            pool.index_copy_(1, slots, tensor)
        return held

    def keeps_reply(self, may_continue: bool) -> bool:
        return may_continue

    def start(self, seat: int, context: Ids) -> None:
        """A reply to what was just prefilled takes this seat. Attention alone needs no state."""

    def decoding_inputs(self, read: Tensor, written: Tensor, rows: Tensor | None) -> dict[str, Any]:
        """A step's rows continue the seats `read`. Its `rows`, or all, go on in those `written`."""
        return {}

    def _prefill_inputs(
        self, sequences: Sequence[Ids], tree: PrefixTree, new: Ids
    ) -> dict[str, Any]:
        return {}

    def _tree_of(self, sequences: Sequence[Ids]) -> PrefixTree:
        return PrefixTree.of(sequences)

    def _prefill_tree(self, sequences: Sequence[Ids], spans: Sequence[PictureSpan]) -> None:
        tree, device = self._tree_of(sequences), self._policy.device
        slots = np.full(len(tree), -1)
        for sequence, path in zip(sequences, tree.paths, strict=True):
            held = self.slots_of(sequence)
            slots[path[: len(held)]] = held
        new = np.flatnonzero(slots < 0)
        if not len(new):
            return
        slots[new] = self.allocate(len(new))
        gather, new_slots = on_device(slots, device), on_device(slots[new], device)
        vision = self._policy.vision
        attention = vision.attention(TreeAttention(tree, device, query_nodes=new), tree, new, spans)
        layer = -1

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            nonlocal layer
            layer += 1
            held = self.store(layer, new_slots, key, value)
            keys, values = (pool.index_select(1, gather) for pool in held)
            return attention(query, keys, values, options)

        inputs = tree_inputs(tree.token_ids[new], tree.positions[new], attend, device)
        inputs |= vision.tree_inputs(tree, new, spans)
        self._policy.features(inputs | self._prefill_inputs(sequences, tree, new))
        for sequence, path in zip(sequences, tree.paths, strict=True):
            self.remember(sequence, slots[path])


def cache_bytes(policy: Policy) -> int:
    if policy.device.type != "cuda":
        return CPU_CACHE_BYTES
    return int(torch.cuda.get_device_properties(policy.device).total_memory * GPU_CACHE_SHARE)


def tokens_that_fit(policy: Policy) -> int:
    """The default size of a cache."""
    width = sum(each.key_heads * each.head_size for each in attention_shapes(policy.model.config))
    item_size = 2 if policy.device.type == "cuda" and policy.spec.precision == "bf16" else 4
    return cache_bytes(policy) // max(1, 2 * width * item_size)


def with_room(buffer: Tensor, length: int) -> Tensor:
    """`buffer`, or a copy at least twice as large, with room for `length` tokens."""
    capacity = buffer.shape[-2]
    return buffer if length <= capacity else _widened(buffer, max(length, 2 * capacity))


def _widened(buffer: Tensor, length: int) -> Tensor:
    """With `length` tokens in its second-last dimension."""
    *outer, capacity, head_size = buffer.shape
    if length == capacity:
        return buffer
    grown = buffer.new_empty(*outer, length, head_size)
    grown[..., :capacity, :] = buffer
    return grown
