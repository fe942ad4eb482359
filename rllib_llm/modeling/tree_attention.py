"""Attention over a prefix tree, in blocks, so that its cost is linear in the number of branches.

A block is a run of nodes in depth-first order. Whatever it can see before itself is an ancestor of
its first node, so its keys are one path and the block itself, however large the tree.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.cpu.linear import applies
from rllib_llm.modeling.cpu.torch_private import (
    HAS_FLASH_ATTENTION,
    flash_attention,
    flash_attention_gradients,
)
from rllib_llm.modeling.prefix_tree import Ids, PrefixTree
from rllib_llm.modeling.transfer import on_device

# Larger blocks compute more masked pairs; smaller ones launch more kernels.
CPU_BLOCK_SIZE = 64
GPU_BLOCK_SIZE = 1024
DEEP_TREE = 512
MAX_KEPT_BIASES = 2**22


@dataclass(frozen=True)
class Block:
    rows: slice
    """Its rows in the query tensor."""
    query_nodes: Tensor
    key_nodes: Tensor


class TreeAttention:
    """Takes keys and values for all nodes, and queries for `query_nodes` (by default all)."""

    def __init__(self, tree: PrefixTree, device: torch.device, query_nodes: Ids | None = None):
        queries = np.arange(len(tree)) if query_nodes is None else query_nodes
        size = CPU_BLOCK_SIZE if device.type == "cpu" else GPU_BLOCK_SIZE
        if device.type == "cpu" and tree.positions.max(initial=0) >= DEEP_TREE:
            size *= 2  # each block gathers its ancestors' keys again
        self._positions = on_device(tree.positions, device)
        self._subtree_ends = on_device(tree.subtree_ends, device)
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        self.blocks: list[Block] = []
        start = 0
        while start < len(queries):
            first = queries[start]
            stop = int(np.searchsorted(queries, first + size))
            ancestors = np.flatnonzero(tree.subtree_ends[:first] > first)
            keys = np.concatenate([ancestors, np.arange(first, queries[stop - 1] + 1)])
            nodes = (on_device(ids, device) for ids in (queries[start:stop], keys))
            self.blocks.append(Block(slice(start, stop), *nodes))
            start = stop

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        is_flash = (
            HAS_FLASH_ATTENTION and options.softcap is None and query.shape[2] == value.shape[2]
        )
        function: Any = _CpuAttention if is_flash and applies(query) else _BlockwiseAttention
        output: Tensor = function.apply(query, key, value, self, options)
        return output

    def visible(self, block: Block, window: int | None) -> Tensor:
        queries, keys = block.query_nodes[:, None], block.key_nodes
        visible = (keys <= queries) & (queries < self._subtree_ends[keys])
        if window is not None:
            visible &= self._positions[queries] - self._positions[keys] < window
        return visible

    def bias(self, block: Block, window: int | None) -> Tensor:
        """The mask to add to the scores. All layers share it, unless the tree is too large."""
        bias = self._biases.get((block.rows.start, window))
        if bias is None:
            bias = torch.where(self.visible(block, window), 0.0, -torch.inf)
            if bias.numel() * len(self.blocks) <= MAX_KEPT_BIASES:
                self._biases[block.rows.start, window] = bias
        return bias

    def attend(
        self, block: Block, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        visible = self.visible(block, options.window)
        # The fused kernels that take a mask want as many key heads as query heads.
        repeats = len(query) // len(key)
        key, value = key.repeat_interleave(repeats, 0), value.repeat_interleave(repeats, 0)
        if options.softcap is None:
            return scaled_dot_product_attention(
                query[None], key[None], value[None], attn_mask=visible, scale=options.scale
            )[0]
        with torch.autocast(query.device.type, enabled=False):
            scores = options.cap(query.float() @ key.float().mT * options.scale)
        return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value


class _BlockwiseAttention(torch.autograd.Function):
    """Recomputes each block in the backward pass, so that no mask or gathered key is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention: TreeAttention,
        options: AttentionOptions,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.attention, ctx.options = attention, options
        outputs = [
            attention.attend(block, *_inputs_of(block, query, key, value), options)
            for block in attention.blocks
        ]
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad, value_grad = (torch.zeros(t.shape, device=t.device) for t in (key, value))
        for block in ctx.attention.blocks:
            inputs = [t.detach().requires_grad_() for t in _inputs_of(block, query, key, value)]
            with torch.enable_grad():
                output = ctx.attention.attend(block, *inputs, ctx.options)
            grads = torch.autograd.grad(output, inputs, output_grads[0][:, block.rows])
            query_grad[:, block.rows] = grads[0]
            key_grad.index_add_(1, block.key_nodes, grads[1].float())
            value_grad.index_add_(1, block.key_nodes, grads[2].float())
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None, None


class _CpuAttention(torch.autograd.Function):
    """Keeps the log-sum-exp of each row, which spares the backward pass a forward one."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention: TreeAttention,
        options: AttentionOptions,
    ) -> Tensor:
        parts = [
            flash_attention(
                *(tensor[None] for tensor in _inputs_of(block, query, key, value)),
                mask=attention.bias(block, options.window),
                scale=options.scale,
            )
            for block in attention.blocks
        ]
        # Token by token, as the next layer wants it, so that the two keep one copy.
        output = torch.cat([part[0].transpose(0, 1) for part, _ in parts]).transpose(0, 1)
        ctx.save_for_backward(query, key, value, output, *(sums for _, sums in parts))
        ctx.attention, ctx.options = attention, options
        return output

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *all_sums = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad, value_grad = torch.zeros(key.shape), torch.zeros(value.shape)
        for block, sums in zip(ctx.attention.blocks, all_sums, strict=True):
            grads = flash_attention_gradients(
                output_grads[0][None, :, block.rows],
                *(tensor[None] for tensor in _inputs_of(block, query, key, value)),
                output[None, :, block.rows],
                sums,
                mask=ctx.attention.bias(block, ctx.options.window),
                scale=ctx.options.scale,
            )
            query_grad[:, block.rows] = grads[0][0]
            key_grad.index_add_(1, block.key_nodes, grads[1][0])
            value_grad.index_add_(1, block.key_nodes, grads[2][0])
        return query_grad, key_grad, value_grad, None, None


def _inputs_of(
    block: Block, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    nodes = block.key_nodes
    return query[:, block.rows], key.index_select(1, nodes), value.index_select(1, nodes)
