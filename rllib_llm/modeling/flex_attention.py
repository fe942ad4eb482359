"""Attention over a prefix tree in one block-sparse kernel, for the learner on a GPU.

The kernel is compiled on the user's machine. So it is compared with the blockwise attention before
it is trusted, and that one takes over if it fails.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rllib_llm.errors import first_line
from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.prefix_tree import PrefixTree
from rllib_llm.modeling.transfer import on_device
from rllib_llm.modeling.tree_attention import TreeAttention

logger = logging.getLogger(__name__)
TILE = 128
RELATIVE_TOLERANCE = 0.05  # bf16 rounds by 0.01, and a wrong mask is off by about 1
Tiles = npt.NDArray[np.bool_]


def tiles_of(tree: PrefixTree, window: int | None) -> tuple[Tiles, Tiles]:
    """By query tile and key tile: which need the mask, and which are wholly visible."""
    starts = np.arange(0, len(tree), TILE)
    queries = starts[:, None]
    seen = (starts <= queries) & (np.maximum.reduceat(tree.subtree_ends, starts) > queries)
    whole = (starts < queries) & (np.minimum.reduceat(tree.subtree_ends, starts) >= queries + TILE)
    if window is not None:
        first, last = (pick.reduceat(tree.positions, starts) for pick in (np.minimum, np.maximum))
        seen &= first[:, None] - last < window
        whole &= last[:, None] - first < window
    return seen & ~whole, whole


class FlexTreeAttention:
    def __init__(self, tree: PrefixTree, device: torch.device):
        self._tree, self._device = tree, device
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        shapes = tuple((len(tensor), tensor.shape[-1]) for tensor in (query, key, value))
        is_sound = kernel_is_sound(self._device, value.dtype, shapes, options)
        return (self.attend if is_sound else self._blockwise)(query, key, value, options)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if options.window not in self._masks:
            self._masks[options.window] = self._block_mask(options.window)
        # One layout, whatever the model's, so that the kernel that runs is the one checked.
        tensors = (tensor.contiguous()[None] for tensor in (query, key, value))
        with torch.autocast(self._device.type, enabled=False):
            output: Tensor = _kernel(options)(*tensors, self._masks[options.window])
        return output[0]

    @functools.cached_property
    def _blockwise(self) -> TreeAttention:
        return TreeAttention(self._tree, self._device)

    def _block_mask(self, window: int | None) -> BlockMask:
        tree, device = self._tree, self._device
        ends, positions = (
            on_device(np.pad(values, (0, -len(tree) % TILE)).astype(np.int32), device)
            for values in (tree.subtree_ends, tree.positions)
        )

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= query) & (query < ends[key])
            if window is None:
                return is_ancestor
            return is_ancestor & (positions[query] - positions[key] < window)

        counts_and_indices = [
            on_device(part.astype(np.int32)[None, None], device)
            for tiles in tiles_of(tree, window)
            for part in (tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable"))
        ]
        counts, indices, whole_counts, whole_indices = counts_and_indices
        return BlockMask.from_kv_blocks(
            counts, indices, whole_counts, whole_indices, TILE, visible, (len(tree), len(tree))
        )


@functools.cache
def _kernel(options: AttentionOptions) -> Callable[..., Any]:
    compiled = torch.compile(flex_attention)
    score_mod = None if options.softcap is None else lambda s, b, h, q, k: options.cap(s)
    return lambda query, key, value, mask: compiled(
        query, key, value, score_mod, mask, scale=options.scale, enable_gqa=True
    )


@functools.cache
def kernel_is_sound(
    device: torch.device,
    dtype: torch.dtype,
    shapes: tuple[tuple[int, int], ...],
    options: AttentionOptions,
) -> bool:
    """`shapes` has the heads and the head size of the queries, the keys and the values."""
    try:
        for header in (300, 500):  # the second size makes torch compile for any size
            tree = PrefixTree.of([np.r_[:header, [branch] * 70] for branch in range(3)])
            generator = torch.Generator().manual_seed(0)
            tensors = [torch.randn(n, len(tree), size, generator=generator) for n, size in shapes]
            attentions = FlexTreeAttention(tree, device).attend, TreeAttention(tree, device)
            found, expected = (
                _with_gradients(attention, [t.to(device, dtype) for t in tensors], options)
                for attention in attentions
            )
            for ours, theirs in zip(found, expected, strict=True):
                if not (ours - theirs).norm() <= RELATIVE_TOLERANCE * theirs.norm():
                    raise ArithmeticError("its results differ from the blockwise attention's")
    except Exception as error:  # the compiler, Triton and the driver each have their own kinds
        logger.warning(f"FlexAttention is not used, so updates are slower: {first_line(error)}")
        return False
    return True


def _with_gradients(
    attention: Callable[..., Tensor], tensors: list[Tensor], options: AttentionOptions
) -> list[Tensor]:
    # This may run inside a checkpointed layer, whose own hooks must not see these tensors.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda tensor: tensor)
    with torch.enable_grad(), own_hooks:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        output = attention(*inputs, options).float()
        return [output, *(g.float() for g in torch.autograd.grad(output.square().sum(), inputs))]
