"""The torch engine on a CPU, where arithmetic is what costs."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rllib_llm.engines.cohort import Cohort, CohortAttention
from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.engines.prefix_cache import tokens_that_fit
from rllib_llm.engines.recurrent_states import cache_for, seats_that_fit
from rllib_llm.engines.sampling import SeenTokens, sample_tokens
from rllib_llm.engines.sampling_mode import SamplingMode
from rllib_llm.modeling.packing import tree_inputs
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.transfer import on_device

# An admission costs a pass over the weights. So it waits for a share of the seats to be free, and
# for new requests to be a share of the running ones, the latter for a few steps at most.
SHARES = 1 / 32, 1 / 8
# Where attention takes calls for each cohort, the shares are larger once there are this many.
MANY_COHORTS, SHARES_WITH_MANY = 8, (1 / 4, 1)
MAX_WAIT_STEPS = 16


class TreeEngine:
    """Continuous batching that computes every distinct token once, in replies too."""

    def __init__(
        self, policy: Policy, max_sequences: int = 256, max_cached_tokens: int | None = None
    ):
        self.weight_version = 0
        self._policy = policy
        self._max_sequences = seats_that_fit(policy, max_sequences)
        self._max_cached_tokens = max_cached_tokens or tokens_that_fit(policy)
        self._sampling = Sampling()
        self._mode = SamplingMode(policy)
        self._clear()

    def _clear(self) -> None:
        self._cache = cache_for(self._policy, self._max_cached_tokens, self._max_sequences)
        self._seats: dict[Request, int] = {}
        self._waiting: deque[Request] = deque()
        self._cohorts: list[Cohort] = []
        self._generators: dict[Request, np.random.Generator] = {}
        self._steps_waited = 0
        self._attends_jointly = True

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[None]:
        self._sampling = sampling
        words = len(self._policy.model.get_output_embeddings().weight)
        self._seen = SeenTokens(sampling, self._max_sequences, words, self._policy.device)
        try:
            with self._mode.held():
                yield
        finally:
            self._clear()

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        self._cache.forget_prefixes()
        self._cache.forget_all_but([np.empty(0, np.int64)])  # Cohorts hold their own copies.
        for cohort in self._cohorts:
            cohort.is_stale = True
        with self._mode.lifted():
            yield
        self.weight_version = version

    def submit(self, request: Request) -> None:
        request.position_shift = self._policy.vision.position_shift(request.picture_spans)
        self._waiting.append(request)

    def step(self) -> list[Request]:
        self._admit()
        if not self._cohorts:
            return []
        self._decode()
        finished = [r for cohort in self._cohorts for r in cohort.release_finished(self._cache)]
        self._cohorts = [cohort for cohort in self._cohorts if cohort.requests]
        for request in finished:
            del self._generators[request], self._seats[request]
        return finished

    def _admit(self) -> None:
        running = list(self._generators)
        self._steps_waited += bool(self._waiting)
        is_cheap = self._attends_jointly or len(self._cohorts) < MANY_COHORTS
        of_seats, of_running = SHARES if is_cheap else SHARES_WITH_MANY
        waiting, seats = len(self._waiting), self._max_sequences - len(running)
        if seats < min(waiting, of_seats * self._max_sequences):
            return
        if waiting < of_running * len(running) and self._steps_waited < MAX_WAIT_STEPS:
            return
        samples = self._take_what_fits(running)
        if not samples:
            return
        self._steps_waited = 0
        if self._cache.num_used > self._max_cached_tokens:
            self._cache.forget_all_but([np.empty(0, np.int64)])
        spans = [span for same in samples for span in same[0].picture_spans]
        self._cache.prefill([same[0].context[:-1] for same in samples], spans)
        self._cohorts.append(Cohort(samples, self._cache, self._policy.device))
        free_seats = set(range(self._max_sequences)).difference(self._seats.values())
        for request, seat in zip(itertools.chain(*samples), sorted(free_seats), strict=False):
            self._seats[request] = seat
            self._cache.start(seat, request.context[:-1])
            self._seen.start(seat, request.context)
            self._generators[request] = np.random.default_rng(request.seed)

    def _take_what_fits(self, running: list[Request]) -> list[list[Request]]:
        """Waiting requests by context. Each reserves room for its longest possible reply."""
        seats = self._max_sequences - len(running)
        room = self._max_cached_tokens - sum(r.max_tokens for r in running)
        room -= sum(cohort.num_context_tokens for cohort in self._cohorts)
        samples: dict[bytes, list[Request]] = {}
        longest = 0
        while self._waiting and seats:
            request = self._waiting[0]
            context = request.context.tobytes()
            room -= request.max_tokens
            longest = max(longest, len(request.context))  # A cohort pads its contexts to this.
            if room < longest * (len(samples) + (context not in samples)) and (samples or running):
                break
            samples.setdefault(context, []).append(self._waiting.popleft())
            seats -= 1
        # Samples that start together share their context's keys, which is worth a few free seats.
        rest = self._waiting[0].context.tobytes() if self._waiting else b""
        if rest in samples and len(samples[rest]) < SHARES[1] * len(running):
            self._waiting.extendleft(reversed(samples.pop(rest)))
        return list(samples.values())

    def _decode(self) -> None:
        token_ids, positions, rows = zip(*(c.begin_step() for c in self._cohorts), strict=True)
        bounds = np.cumsum([0, *map(len, token_ids)]).tolist()
        attend = CohortAttention(self._cohorts)
        device = self._policy.device
        requests = [request for cohort in self._cohorts for request in cohort.requests]
        row_of_request = np.concatenate([r + a for r, a in zip(rows, bounds, strict=False)])
        shifts = np.zeros(bounds[-1], np.int64)
        shifts[row_of_request] = [request.position_shift for request in requests]
        rotary_positions = np.concatenate(positions) + shifts
        inputs = tree_inputs(np.concatenate(token_ids), rotary_positions, attend, device)
        seats = np.array([self._seats[request] for request in requests])
        leaders = np.unique(row_of_request, return_index=True)[1]
        read, written, own_rows = (
            on_device(each, device) for each in (seats[leaders], seats, row_of_request)
        )
        # Once all replies differ, each row goes on in the seat that it came from.
        moves = (read, None) if len(leaders) == len(seats) else (written, own_rows)
        inputs |= self._cache.decoding_inputs(read, *moves)
        self._seen.add(written, inputs["input_ids"][0, own_rows])
        tokens, logprobs = sample_tokens(
            self._policy.logits(self._policy.features(inputs)),
            own_rows,
            [self._generators[request] for request in requests],
            self._sampling,
            self._seen.of(read),
        )
        self._attends_jointly = attend.is_joint
        for request, token, logprob in zip(requests, tokens, logprobs, strict=True):
            request.append(token, logprob, self.weight_version)
