"""One decoding step's attention, over keys and values that lie anywhere in the cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rllib_llm.engines.prefix_cache import PrefixCache
from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.self_check import passes_self_check


class PagedAttention:
    """`table[seat, position]` is the slot of that token's keys. Each row has one new token."""

    is_worth_compiling = True

    def __init__(self, cache: PrefixCache, table: Tensor, seats: Tensor, positions: Tensor):
        self._cache = cache
        self._places = table, seats, positions
        self._new_slots = table[seats, positions].long()
        self._layer = -1

    @torch.compiler.disable  # It counts layers, which would need a compilation for each.
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self._layer += 1
        keys, values = self._cache.store(self._layer, self._new_slots, key, value)
        shapes = tuple((len(tensor), tensor.shape[-1]) for tensor in (query, key, value))
        asked = dataclasses.replace(options, layer=None)  # The cache must not keep a layer alive.
        attend = _implementation(query.device, query.dtype, shapes, asked)
        return attend(query, keys, values, *self._places, options)


def gathering_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    seats: Tensor,
    positions: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """In plain torch. `query` is [heads, rows, size], and the cache is [key heads, slots, size]."""
    distances = positions[:, None] - torch.arange(table.shape[1], device=table.device)
    hidden = (distances < 0) | (distances >= (options.window or table.shape[1]))
    # A slot that was never written may hold NaN, so hidden places read the row's newest slot.
    slots = torch.where(hidden, table[seats, positions][:, None], table[seats])
    grouped = query.unflatten(0, (len(keys), -1)).transpose(1, 2)
    with torch.autocast(query.device.type, enabled=False):
        scores = options.cap(grouped.float() @ keys[:, slots].float().mT * options.scale)
    weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1).to(values.dtype)
    return (weights @ values[:, slots]).transpose(1, 2).flatten(0, 1)


@functools.cache
def _implementation(
    device: torch.device,
    dtype: torch.dtype,
    shapes: tuple[tuple[int, int], ...],
    options: AttentionOptions,
) -> Callable[..., Tensor]:
    """`shapes` has the heads and the head size of the queries, the keys and the values."""

    def compare() -> Iterator[tuple[Tensor, Tensor]]:
        from rllib_llm.engines.triton_attention import attend  # Only GPU builds bring Triton.

        generator = torch.Generator().manual_seed(0)
        tensors = [
            torch.randn(heads, length, size, generator=generator).to(device, dtype)
            for (heads, size), length in zip(shapes, (3, 900, 900), strict=True)
        ]
        table = torch.randperm(900, generator=generator).view(3, 300).int()
        places = [t.to(device) for t in (table, *torch.tensor([[2, 0, 1], [299, 70, 5]]))]
        inputs: list[Any] = [*tensors, *places, options]
        yield attend(*inputs), gathering_attention(*inputs)

    if device.type != "cuda" or not passes_self_check("The decoding kernel", compare):
        return gathering_attention
    from rllib_llm.engines.triton_attention import attend

    return attend
