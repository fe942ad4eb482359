"""Attention over a prefix tree in one block-sparse kernel, for the learner on a GPU.

The kernel is compiled on the user's machine. So it is compared with the blockwise attention before
it is trusted, and that one takes over if it fails.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.compiling import compiled
from rllib_llm.modeling.prefix_tree import Ids, PrefixTree
from rllib_llm.modeling.self_check import passes_self_check
from rllib_llm.modeling.transfer import on_device
from rllib_llm.modeling.tree_attention import TreeAttention

TILE = 128
Tiles = npt.NDArray[np.bool_]


def tiles_of(tree: PrefixTree, window: int | None, start: int = 0) -> tuple[Tiles, Tiles]:
    """By query tile and key tile: which need the mask, and which are wholly visible.

    The queries are the nodes from `start` on.
    """
    keys, starts = (np.arange(first, len(tree), TILE) for first in (0, start))
    queries, picks = starts[:, None], (np.minimum, np.maximum)
    least_end, most_end = (pick.reduceat(tree.subtree_ends, keys) for pick in picks)
    seen = (keys < queries + TILE) & (most_end > queries)
    whole = (keys + TILE <= queries + 1) & (least_end >= queries + TILE)
    if window is not None:
        first_key, last_key = (pick.reduceat(tree.positions, keys) for pick in picks)
        first, last = (pick.reduceat(tree.positions, starts)[:, None] for pick in picks)
        seen &= first - last_key < window
        whole &= last - first_key < window
    return seen & ~whole, whole


class FlexTreeAttention:
    """The attention of one micro-batch. A compiled layer takes its kernel into its own graph."""

    is_worth_compiling = True

    def __init__(
        self, tree: PrefixTree, device: torch.device, window: int | None = None, start: int = 0
    ):
        """It takes keys and values for all nodes, and queries for those from `start` on."""
        self._tree, self._device, self._start = tree, device, start
        # A compiled layer cannot make a mask, so those that it will ask for are made here.
        self._masks = {each: self._block_mask(each) for each in dict.fromkeys((None, window))}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return _attend(query, key, value, self._masks[options.window], options)
        shapes = tuple((len(tensor), tensor.shape[-1]) for tensor in (query, key, value))
        asked = dataclasses.replace(options, layer=None)  # The cache must not keep a layer alive.
        is_sound = kernel_is_sound(self._device, value.dtype, shapes, asked, self._start > 0)
        return (self.attend if is_sound else self.blockwise)(query, key, value, options)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if options.window not in self._masks:
            self._masks[options.window] = self._block_mask(options.window)
        # One layout, whatever the model's, so that the kernel that runs is the one checked.
        tensors = (t.transpose(0, 1).contiguous().transpose(0, 1) for t in (query, key, value))
        output: Tensor = _kernel()(*tensors, self._masks[options.window], options)
        return output

    @functools.cached_property
    def blockwise(self) -> TreeAttention:
        return TreeAttention(self._tree, self._device, np.arange(self._start, len(self._tree)))

    def _block_mask(self, window: int | None) -> BlockMask:
        tree, device, start = self._tree, self._device, self._start

        def padded(values: Ids) -> Tensor:
            return on_device(np.pad(values, (0, -len(values) % TILE)).astype(np.int32), device)

        ends, positions = padded(tree.subtree_ends - start), padded(tree.positions)
        # The mask must not read `start`, or each value of it would get a kernel of its own.
        is_partial = start > 0
        nodes, own_positions = padded(np.arange(start, len(tree))), padded(tree.positions[start:])

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= (nodes[query] if is_partial else query)) & (query < ends[key])
            if window is None:
                return is_ancestor
            return is_ancestor & (own_positions[query] - positions[key] < window)

        counts_and_indices = [
            on_device(part.astype(np.int32)[None, None], device)
            for tiles in tiles_of(tree, window, start)
            for part in (tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable"))
        ]
        counts, indices, whole_counts, whole_indices = counts_and_indices
        lengths = len(tree) - start, len(tree)
        return BlockMask.from_kv_blocks(
            counts, indices, whole_counts, whole_indices, TILE, visible, lengths
        )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, options: AttentionOptions
) -> Tensor:
    score_mod = None if options.softcap is None else lambda s, b, h, q, k: options.cap(s)
    with torch.autocast(query.device.type, enabled=False):
        output: Any = flex_attention(
            query[None], key[None], value[None], score_mod, mask, options.scale, enable_gqa=True
        )
    return output.squeeze(0)


@functools.cache
def _kernel() -> Callable[..., Any]:
    """As a whole graph or not at all: uncompiled, it would build all tokens x tokens scores."""
    return compiled(_attend, fullgraph=True)


@functools.cache
def kernel_is_sound(
    device: torch.device,
    dtype: torch.dtype,
    shapes: tuple[tuple[int, int], ...],
    options: AttentionOptions,
    continues_trunk: bool = False,
) -> bool:
    """`shapes` has the heads and the head size of the queries, the keys and the values."""

    def compare() -> Iterator[tuple[Tensor, Tensor]]:
        tree = PrefixTree.of([np.r_[:900, [branch] * 70] for branch in range(3)])
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(n, len(tree), size, generator=generator) for n, size in shapes]
        start = 300 if continues_trunk else 0
        tensors[0] = tensors[0][:, start:]
        flex = FlexTreeAttention(tree, device, start=start)
        found, expected = (
            _with_gradients(attention, [t.to(device, dtype) for t in tensors], options)
            for attention in (flex.attend, flex.blockwise)
        )
        return zip(found, expected, strict=True)

    return passes_self_check("FlexAttention", compare)


def _with_gradients(
    attention: Callable[..., Tensor], tensors: list[Tensor], options: AttentionOptions
) -> list[Tensor]:
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        output = attention(*inputs, options).float()
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]
