"""Requests that started decoding on the same step, and the attention that advances them.

They sit in a grid with one line per context. A line holds its context's keys once, so the samples
of a prompt attend to it in one matrix product, and each seat holds the keys of its own reply.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_llm.cpu_kernels import CpuKernels
from rllib_llm.engines.interface import Request
from rllib_llm.engines.prefix_cache import PrefixCache, with_room
from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.transfer import on_device

# Repacking copies the cache, so it waits until the grid would shrink to this share.
REPACK_BELOW = 0.6
INITIAL_REPLY_CAPACITY = 32


class Cohort:
    """A context's last token is not prefilled: it is the first one that is decoded."""

    def __init__(
        self, samples: Sequence[Sequence[Request]], cache: PrefixCache, device: torch.device
    ):
        """`samples` holds, for each distinct context, the requests that continue it."""
        self._device = device
        width = math.ceil(sum(map(len, samples)) / len(samples))
        lines = [
            same[start : start + width] for same in samples for start in range(0, len(same), width)
        ]
        self._shape = (len(lines), width)
        self.requests = [request for line in lines for request in line]
        self._seats = np.array(
            [i * width + j for i, line in enumerate(lines) for j in range(len(line))]
        )
        # Requests have equal histories for as long as they have sampled the same tokens.
        self._histories = self._seats // width
        self._reply_length = 0
        self.is_stale = False
        """Whether older weights computed some of its keys, which then must not be cached."""

        slots = [cache.slots_of(line[0].context[:-1]) for line in lines]
        lengths = np.array([len(line) for line in slots])
        self._longest_context = int(lengths.max())
        capacity = self._longest_context + -self._longest_context % CpuKernels.CONTEXT_MULTIPLE
        gather = np.zeros((len(lines), capacity), np.int64)
        gather[np.arange(capacity) < lengths[:, None]] = np.concatenate(slots)
        self._context_lengths = self._on_device(lengths)
        index = self._on_device(gather)
        self._contexts = [
            [
                held.transpose(0, 1).contiguous()
                for held in (keys[:, index].float(), values[:, index])
            ]
            for keys, values in (cache.layers if gather.size else [])
        ]  # Each tensor is [lines, heads, context, head size].
        self._replies: list[list[Tensor]] = []  # Each is [lines, heads, seats, reply, head size].

    @property
    def num_context_tokens(self) -> int:
        return self._shape[0] * self._longest_context

    def begin_step(self) -> tuple[Ids, Ids, Ids]:
        """Token ids and positions of the distinct inputs, and each request's row among them."""
        last = np.array([(r.token_ids or r.context)[-1] for r in self.requests])
        _, leaders, rows = np.unique(
            self._histories << 32 | last, return_index=True, return_inverse=True
        )
        self._histories = rows
        row_of_seat = np.zeros(math.prod(self._shape), np.int64)
        row_of_seat[self._seats] = rows
        self._row_of_seat = self._on_device(row_of_seat)
        self._seat_of_row = self._on_device(self._seats[leaders])
        self._masks: dict[int | None, Tensor] = {}
        self._reply_length += 1
        positions = [len(self.requests[i].context) + self._reply_length - 2 for i in leaders]
        return last[leaders], np.array(positions), rows

    def _for_kernel(self, layer: int, key: Tensor, value: Tensor) -> Any:
        seating = self._seat_of_row, self._row_of_seat, self._context_lengths
        replies = self._replies_with_room(layer, key, value)
        return self._contexts[layer], replies, seating, self._reply_length

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        (lines, width), heads, length = self._shape, len(key), self._reply_length
        reply_keys, reply_values = self._append(layer, key, value)
        start = 0 if options.window is None else max(0, length - options.window)
        query = self._to_grid(query * options.scale, heads).contiguous()
        scores = options.cap(query @ reply_keys[..., start:length, :].mT)
        if self._contexts:
            context_keys, context_values = self._contexts[layer]
            shared = options.cap(query.flatten(2, 3) @ context_keys.mT) + self._mask(options.window)
            scores = torch.cat([scores, shared.unflatten(2, (width, -1))], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
        output = weights[..., : length - start] @ reply_values[..., start:length, :]
        if self._contexts:
            output += (weights[..., length - start :].flatten(2, 3) @ context_values).view_as(
                output
            )
        by_seat = output.transpose(1, 2).reshape(lines * width, -1, output.shape[-1])
        return by_seat.index_select(0, self._seat_of_row).transpose(0, 1)

    def release_finished(self, cache: PrefixCache) -> list[Request]:
        finished = [request for request in self.requests if request.finished]
        if not finished:
            return []
        done = np.array([request.finished for request in self.requests])
        for request, seat in zip(finished, self._seats[done], strict=True):
            if cache.keeps_reply(request.may_continue) and not self.is_stale:
                line, column = divmod(seat, self._shape[1])
                cache.extend(
                    np.concatenate([request.context, np.array(request.token_ids[:-1], np.int64)]),
                    [
                        [t[line, :, column, : self._reply_length].to(layer[1].dtype) for t in layer]
                        for layer in self._replies
                    ],
                )
        self.requests = [request for request in self.requests if not request.finished]
        self._seats, self._histories = self._seats[~done], self._histories[~done]
        if self.requests:
            self._repack()
        return finished

    def _repack(self) -> None:
        old_lines, old_columns = np.divmod(self._seats, self._shape[1])
        kept, firsts, lines, counts = np.unique(
            old_lines, return_index=True, return_inverse=True, return_counts=True
        )
        shape = (len(kept), int(counts.max()))
        if math.prod(shape) > REPACK_BELOW * math.prod(self._shape):
            return
        columns = np.arange(len(lines)) - firsts[lines]
        source_columns = np.zeros(shape, np.int64)
        source_columns[lines, columns] = old_columns
        line_index, column_index = self._on_device(kept), self._on_device(source_columns)
        for layer in self._contexts:
            layer[:] = [held[line_index] for held in layer]
        for layer in self._replies:
            layer[:] = [
                held[line_index[:, None], :, column_index].transpose(1, 2).contiguous()
                for held in layer
            ]
        self._context_lengths = self._context_lengths[line_index]
        self._shape, self._seats = shape, lines * shape[1] + columns

    def _append(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        held, length = self._replies_with_room(layer, key, value), self._reply_length
        for buffer, tensor in zip(held, (key, value), strict=True):
            buffer[..., length - 1 : length, :] = self._to_grid(tensor, len(tensor))
        return held

    def _replies_with_room(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer == len(self._replies):
            shape = self._shape[0], len(key), self._shape[1], INITIAL_REPLY_CAPACITY
            self._replies.append([t.new_empty(*shape, t.shape[2]) for t in (key, value)])
        held = self._replies[layer]
        if self._reply_length > held[0].shape[3]:
            held[:] = [with_room(buffer, self._reply_length) for buffer in held]
        return held

    def _to_grid(self, tensor: Tensor, key_heads: int) -> Tensor:
        """From [heads, rows, size] to [lines, key heads, seats, heads per key head, size]."""
        seated = tensor.transpose(0, 1).index_select(0, self._row_of_seat)
        return seated.view(*self._shape, key_heads, -1, tensor.shape[-1]).transpose(1, 2)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            # How far each context token lies before the reply's first one; padding is negative.
            places = torch.arange(1, self._contexts[0][0].shape[2] + 1, device=self._device)
            distances = self._context_lengths[:, None] - places
            hidden = distances < 0
            if window is not None:
                hidden |= distances + self._reply_length >= window
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[window]

    def _on_device(self, ids: Ids) -> Tensor:
        return on_device(ids, self._device)


class CohortAttention:
    """One step's attention for some cohorts, whose rows follow each other."""

    def __init__(self, cohorts: Sequence[Cohort]):
        self._cohorts, self._layer = cohorts, -1
        self.is_joint = True
        """Whether each layer took one call for them all. In torch, each cohort takes twenty."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self._layer += 1
        # Scores can be in the hundreds, where bf16 is off by 1. Fused kernels also use fp32.
        inputs, cohorts, layer = (query.float(), key.float(), value), self._cohorts, self._layer
        if options.kernels and all(cohort._contexts for cohort in cohorts):
            seated = (cohort._for_kernel(layer, *inputs[1:]) for cohort in cohorts)
            if (output := options.kernels.decode(inputs, seated, options)) is not None:
                return output
        self.is_joint = False
        rows = [len(cohort._seat_of_row) for cohort in cohorts]
        parts = zip(cohorts, *(tensor.split(rows, 1) for tensor in inputs), strict=True)
        with torch.autocast(query.device.type, enabled=False):
            outputs = [cohort._attend(layer, q, k, v, options) for cohort, q, k, v in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
