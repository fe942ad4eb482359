"""The torch engine on a GPU, where launching work and waiting for it cost more than doing it.

It decodes several steps at a time without the host, which learns only afterwards which replies have
ended. A context is computed and held once, but equal replies to it are not merged.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_llm.engines.cuda_graphs import CudaGraphs
from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.engines.paged_attention import PagedAttention
from rllib_llm.engines.prefix_cache import tokens_that_fit
from rllib_llm.engines.recurrent_states import cache_for, seats_that_fit
from rllib_llm.engines.sampling import (
    STEPS_PER_READ,
    Noise,
    SeenTokens,
    append_chosen,
    choose_tokens,
    draw_noise,
)
from rllib_llm.engines.sampling_mode import SamplingMode
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.transfer import on_device

# Rows are padded to a power of two, since each size needs a graph. Fewer than this are no faster.
LEAST_ROWS = 16
# A prefill costs several decoding steps however small it is, so it waits for this share of seats.
REFILL_SHARE = 1 / 8
# Rows that only pad a step sit in the first seat, and write to the first slot.
SPARE_SEAT = 0


@dataclass
class _Seated:
    request: Request
    seat: int
    slots: Ids
    """One for each token that it may ever read: the context, then the longest possible reply."""
    generator: np.random.Generator
    noise: Noise
    """For its next steps."""
    is_stale: bool = False
    """Whether older weights computed some of its keys, which then must not be cached."""


class PagedEngine:
    """Continuous batching over one pool of keys and values, replayed from CUDA graphs."""

    def __init__(
        self, policy: Policy, max_sequences: int = 256, max_cached_tokens: int | None = None
    ):
        self.weight_version = 0
        self._policy = policy
        self._max_sequences = seats_that_fit(policy, max_sequences)
        self._max_cached_tokens = max_cached_tokens or tokens_that_fit(policy)
        self._vocabulary_size = len(policy.model.get_output_embeddings().weight)
        self._sampling = Sampling()
        self._mode = SamplingMode(policy)
        self._graphs = CudaGraphs(self._decode_once)
        self._clear()

    def _clear(self) -> None:
        self._graphs.clear()
        self._cache = cache_for(self._policy, self._max_cached_tokens, self._max_sequences)
        self._spare_slot = self._cache.allocate(1)
        self._table = torch.zeros(
            self._max_sequences + 1, 1, dtype=torch.int32, device=self._policy.device
        )
        self._waiting: deque[Request] = deque()
        self._running: list[_Seated] = []
        self._holds_ended = False

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[None]:
        self._sampling = sampling
        self._seen = SeenTokens(
            sampling, len(self._table), self._vocabulary_size, self._policy.device
        )
        try:
            with self._mode.held():
                yield
        finally:
            self._clear()

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        self._graphs.clear()  # They hold the addresses of the weights' bf16 copies.
        self._cache.forget_prefixes()
        self._forget_ended()
        for seated in self._running:
            seated.is_stale = True
        with self._mode.lifted():
            yield
        self.weight_version = version

    def submit(self, request: Request) -> None:
        request.position_shift = self._policy.vision.position_shift(request.picture_spans)
        self._waiting.append(request)

    def step(self) -> list[Request]:
        self._admit()
        if not self._running:
            return []
        self._decode()
        finished = [seated for seated in self._running if seated.request.finished]
        self._running = [seated for seated in self._running if not seated.request.finished]
        for seated in finished:
            self._vacate(seated)
        return [seated.request for seated in finished]

    def _admit(self) -> None:
        requests = self._take_what_fits()
        if not requests:
            return
        capacity, width = self._cache.capacity, self._table.shape[1]
        # A context's last token is not prefilled: it is the first one that is decoded.
        contexts = {request.context.tobytes(): request.context[:-1] for request in requests}
        spans = [span for request in requests for span in request.picture_spans]
        self._cache.prefill(list(contexts.values()), spans)
        longest = max(len(request.context) + request.max_tokens for request in requests)
        if longest > width:
            self._table = torch.nn.functional.pad(self._table, (0, 2 * longest - width))
        self._cache.reserve(sum(request.max_tokens for request in requests))
        if capacity != self._cache.capacity or longest > width:
            self._graphs.clear()
        free_seats = set(range(1, len(self._table))) - {seated.seat for seated in self._running}
        for request, seat in zip(requests, sorted(free_seats), strict=False):
            held = self._cache.slots_of(request.context[:-1])
            slots = np.concatenate([held, self._cache.allocate(request.max_tokens)])
            self._table[seat, : len(slots)] = on_device(slots, self._table.device)
            self._cache.start(seat, request.context[:-1])
            self._seen.start(seat, request.context)
            generator = np.random.default_rng(request.seed)
            self._running.append(_Seated(request, seat, slots, generator, self._noise(generator)))

    def _take_what_fits(self) -> list[Request]:
        """In the order of arrival. Each request reserves room for its longest possible reply."""
        seats = self._max_sequences - len(self._running)
        if seats < min(len(self._waiting), REFILL_SHARE * self._max_sequences):
            return []
        taken: list[Request] = []
        contexts: set[bytes] = set()
        room = self._max_cached_tokens - self._cache.num_used
        while self._waiting and len(taken) < seats:
            request = self._waiting[0]
            room -= request.max_tokens
            if (context := request.context.tobytes()) not in contexts:
                contexts.add(context)
                room -= len(request.context) - len(self._cache.slots_of(request.context))
            if room < 0 and not taken and self._holds_ended:
                self._forget_ended()
                return self._take_what_fits()
            if room < 0 and (taken or self._running):
                break
            taken.append(self._waiting.popleft())
        return taken

    def _vacate(self, seated: _Seated) -> None:
        request, kept = seated.request, seated.request.context[:-1]
        if self._cache.keeps_reply(request.may_continue) and not seated.is_stale:
            kept = np.concatenate([request.context, request.token_ids])[:-1]
            self._cache.remember(kept, seated.slots[: len(kept)])
        self._cache.release(seated.slots[len(kept) :])
        self._holds_ended = True

    def _forget_ended(self) -> None:
        self._cache.forget_all_but([self._spare_slot, *(seated.slots for seated in self._running)])
        self._holds_ended = False

    def _decode(self) -> None:
        requests, device = [seated.request for seated in self._running], self._policy.device
        rows = max(LEAST_ROWS, 2 ** (len(requests) - 1).bit_length())

        def padded(values: list[int]) -> Ids:
            return np.pad(values, (0, rows - len(values)))

        steps = np.arange(STEPS_PER_READ)[:, None]
        is_live = steps < padded([r.max_tokens - len(r.token_ids) for r in requests])
        seats = np.where(is_live, padded([seated.seat for seated in self._running]), SPARE_SEAT)
        positions = is_live * (
            padded([len(r.context) + len(r.token_ids) for r in requests]) - 1 + steps
        )
        rotary = positions + is_live * padded([request.position_shift for request in requests])
        noises = [seated.noise for seated in self._running]
        noise = np.stack(noises + noises[:1] * (rows - len(noises)), axis=1)
        tokens = on_device(padded([(r.token_ids or r.context)[-1] for r in requests]), device)
        results = []
        for inputs in zip(
            *(on_device(a, device) for a in (seats, positions, rotary, noise)), strict=True
        ):
            tokens, logprobs = self._graphs(tokens, *inputs)
            results.append((tokens, logprobs))
        for seated in self._running:  # The host has time for this while the GPU works.
            seated.noise = self._noise(seated.generator)
        append_chosen(requests, results, self.weight_version)

    def _decode_once(
        self, tokens: Tensor, seats: Tensor, positions: Tensor, rotary: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        attention = PagedAttention(self._cache, self._table, seats, positions)
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": rotary[None]}
        inputs |= {"tree_attention": attention} | self._cache.decoding_inputs(seats, seats, None)
        logits = self._policy.logits(self._policy.features(inputs))
        rows = torch.arange(len(tokens), device=tokens.device)
        self._seen.add(seats, tokens)
        return choose_tokens(logits, rows, noise, self._sampling, self._seen.of(seats))

    def _noise(self, generator: np.random.Generator) -> Noise:
        return draw_noise(generator, self._vocabulary_size, STEPS_PER_READ)
