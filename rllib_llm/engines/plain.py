"""The torch engine for models on which the prefix tree is not exact."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import transformers

from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.engines.plain_batch import PlainBatch, can_regroup
from rllib_llm.engines.sampling import (
    STEPS_PER_READ,
    SeenTokens,
    append_chosen,
    choose_tokens,
    draw_noise,
)
from rllib_llm.engines.sampling_mode import SamplingMode
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.transfer import on_device

# An admission costs a pass over the weights, so it waits for this share of the seats.
REFILL_SHARE = 1 / 32


class PlainEngine:
    """Decodes with the model's own attention and cache.

    Requests join and leave one batch between any two steps. A model whose cache does not allow that
    decodes contexts of one length at a time, until the last of them has ended.
    """

    def __init__(
        self, policy: Policy, max_sequences: int = 256, max_cached_tokens: int | None = None
    ):
        self.weight_version = 0
        self._policy = policy
        self._max_sequences = max_sequences
        self._max_cached_tokens = max_cached_tokens or 2**16
        self._words = len(policy.model.get_output_embeddings().weight)
        self._sampling = Sampling()
        self._mode = SamplingMode(policy, self._ready_to_sample)
        with self._mode.held():
            self._can_regroup = can_regroup(policy)
        self._clear()

    def _clear(self) -> None:
        self._waiting: deque[Request] = deque()
        self._batches: list[PlainBatch] = []
        self._seats: dict[Request, int] = {}
        self._generators: dict[Request, np.random.Generator] = {}

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[None]:
        self._sampling = sampling
        self._seen = SeenTokens(sampling, self._max_sequences, self._words, self._policy.device)
        try:
            with self._mode.held():
                yield
        finally:
            self._clear()

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        with self._mode.lifted():
            yield
        self.weight_version = version

    @contextmanager
    def _ready_to_sample(self) -> Iterator[None]:
        model = self._policy.model
        # `generate` fills whatever it is not told from the checkpoint's own sampling settings.
        shipped, model.generation_config = model.generation_config, transformers.GenerationConfig()
        try:
            with self._policy.sampling():
                yield
        finally:
            model.generation_config = shipped

    def submit(self, request: Request) -> None:
        request.position_shift = self._policy.vision.position_shift(request.picture_spans)
        self._waiting.append(request)

    def step(self) -> list[Request]:
        running = [r for batch in self._batches for r in batch.requests if not r.finished]
        admitted = self._admit()
        for batch in self._batches:
            self._decode(batch)
        self._regroup()
        return [request for request in running + admitted if request.finished]

    def _admit(self) -> list[Request]:
        requests = self._take_what_fits()
        free_seats = set(range(self._max_sequences)).difference(self._seats.values())
        for request, seat in zip(requests, sorted(free_seats), strict=False):
            self._seats[request] = seat
            self._seen.start(seat, request.context)
            self._generators[request] = np.random.default_rng(request.seed)
        self._start(requests)
        return requests

    def _take_what_fits(self) -> list[Request]:
        """In the order of arrival. Every row is padded to the longest that one may become."""
        seats = self._max_sequences - len(self._seats)
        least = min(len(self._waiting), REFILL_SHARE * self._max_sequences)
        if not self._waiting or seats < least or (self._seats and not self._can_regroup):
            return []
        longest = max((len(r.context) + r.max_tokens for r in self._seats), default=0)
        taken: list[Request] = []
        for request in self._waiting:
            if not self._can_regroup and len(request.context) != len(self._waiting[0].context):
                continue
            longest = max(longest, len(request.context) + request.max_tokens)
            rows = len(self._seats) + len(taken) + 1
            if len(taken) == seats or (rows > 1 and rows * longest > self._max_cached_tokens):
                break
            taken.append(request)
        for request in taken:
            self._waiting.remove(request)
        return taken

    def _start(self, requests: list[Request]) -> None:
        by_length = defaultdict(list)
        for request in requests:
            by_length[len(request.context) + len(request.token_ids)].append(request)
        self._batches += [PlainBatch(self._policy, same) for same in by_length.values()]

    def _decode(self, batch: PlainBatch) -> None:
        device, requests = self._policy.device, batch.requests
        steps = 1 if device.type == "cpu" else STEPS_PER_READ
        # No row may run past its limit, where its positions may end, or past a change of encoding.
        limits = [r.max_tokens - len(r.token_ids) for r in requests if not r.finished]
        to_switch = (self._policy.rope_switch or 0) + 1 - batch.lengths
        steps = min(steps, *limits, *to_switch[to_switch > 0].tolist())
        noises = [draw_noise(self._generators[r], self._words, steps) for r in requests]
        seats = on_device(np.array([self._seats[request] for request in requests]), device)
        rows, chosen = torch.arange(len(requests), device=device), []
        for noise in on_device(np.stack(noises, 1), device):
            tokens, logprobs = choose_tokens(
                batch.next_logits(), rows, noise, self._sampling, self._seen.of(seats)
            )
            self._seen.add(seats, tokens)
            batch.append(tokens)
            chosen.append((tokens, logprobs))
        append_chosen(requests, chosen, self.weight_version)

    def _regroup(self) -> None:
        """Frees the seats of replies that have ended, and makes one batch of the others."""
        batches, self._batches, outdated = self._batches, [], []
        for batch in batches:
            live = np.array([not request.finished for request in batch.requests])
            # LongRoPE now encodes every position of such a row anew, so it is read again.
            at_switch = live & (batch.lengths - 1 == self._policy.rope_switch)
            outdated += [batch.requests[row] for row in np.flatnonzero(at_switch)]
            if not (kept := np.flatnonzero(live & ~at_switch).tolist()):
                continue
            if self._can_regroup and len(kept) < len(live):
                batch.keep(kept)
            self._batches.append(batch)
        if len(self._batches) > 1:
            self._batches[0].absorb(self._batches[1:])
            del self._batches[1:]
        self._start(outdated)
        self._seats = {r: self._seats[r] for batch in self._batches for r in batch.requests}
        self._generators = {request: self._generators[request] for request in self._seats}
