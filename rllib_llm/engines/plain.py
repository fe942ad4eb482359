"""The torch engine for models on which the prefix tree is not exact."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from rllib_llm.engines.interface import Request, Sampling
from rllib_llm.engines.sampling import (
    STEPS_PER_READ,
    SeenTokens,
    append_chosen,
    choose_tokens,
    draw_noise,
)
from rllib_llm.engines.sampling_mode import SamplingMode
from rllib_llm.modeling.policy import Policy
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.transfer import on_device


class PlainEngine:
    """Decodes with the model's own attention and cache.

    It batches contexts of one length only, because padding changes what recurrent layers compute.
    """

    def __init__(
        self, policy: Policy, max_sequences: int = 256, max_cached_tokens: int | None = None
    ):
        self.weight_version = 0
        self._policy = policy
        self._max_sequences = max_sequences
        self._max_cached_tokens = max_cached_tokens or 2**16
        self._sampling = Sampling()
        self._mode = SamplingMode(policy, self._ready_to_sample)
        self._waiting: list[Request] = []

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[None]:
        self._sampling = sampling
        try:
            with self._mode.held():
                yield
        finally:
            self._waiting = []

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
        if not self._waiting:
            return []
        first = self._waiting[0]
        size = max(1, self._max_cached_tokens // (len(first.context) + first.max_tokens))
        batch = [request for request in self._waiting if len(request.context) == len(first.context)]
        batch = batch[: min(size, self._max_sequences)]
        self._generate(batch)
        self._waiting = [request for request in self._waiting if not request.finished]
        return batch

    def _generate(self, batch: list[Request]) -> None:
        model, device = self._policy.model, self._policy.device
        contexts = np.stack([request.context for request in batch])
        ids, next_logits = _stepper(self._policy, batch, contexts)
        words = len(model.get_output_embeddings().weight)
        generators = [np.random.default_rng(request.seed) for request in batch]
        rows = torch.arange(len(batch), device=device)
        seen = SeenTokens(self._sampling, len(batch), words, device)
        for row, context in enumerate(contexts):
            seen.start(row, context)
        while left := max(0 if r.finished else r.max_tokens - len(r.token_ids) for r in batch):
            steps = 1 if device.type == "cpu" else min(left, STEPS_PER_READ)
            chosen = []
            for noise in on_device(
                np.stack([draw_noise(g, words, steps) for g in generators], 1), device
            ):
                tokens, logprobs = choose_tokens(
                    next_logits(ids), rows, noise, self._sampling, seen.of(rows)
                )
                seen.add(rows, tokens)
                ids = torch.cat([ids, tokens[:, None]], 1)
                chosen.append((tokens, logprobs))
                if ids.shape[1] - 1 == self._policy.rope_switch:  # Every key is now out of date.
                    longer = np.c_[contexts, ids[:, contexts.shape[1] :].cpu()]
                    ids, next_logits = _stepper(self._policy, batch, longer)
            append_chosen(batch, chosen, self.weight_version)


def _stepper(
    policy: Policy, batch: list[Request], keyed_ids: Ids
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The contexts, and a function from them, then from each extension by a token, to logits."""
    model, spans = policy.model, [span for request in batch for span in request.picture_spans]
    pictures = policy.vision.inputs(keyed_ids, spans)
    contexts = pictures["input_ids"] if pictures else on_device(keyed_ids, policy.device)
    shifts = on_device(np.array([[request.position_shift] for request in batch]), policy.device)
    # `generate` knows how to make every architecture's cache, but its loop waits at each token.
    prepared = model.generate(
        contexts,
        attention_mask=torch.ones_like(contexts),
        max_new_tokens=max(request.max_tokens for request in batch),
        custom_generate=lambda *_, **arguments: arguments,
    )
    kept = (*ALL_CACHE_NAMES, "logits_to_keep", "use_cache")
    state = {name: prepared[name] for name in kept if name in prepared}

    def next_logits(ids: Tensor) -> Tensor:
        if "position_ids" in prepared:
            state["position_ids"] = torch.ones_like(ids).cumsum(1) - 1 + shifts
        is_first = ids is contexts
        inputs = model.prepare_inputs_for_generation(ids, is_first_iteration=is_first, **state)
        if is_first and pictures:  # The model finds the positions of pictures itself.
            inputs = inputs | pictures | {"position_ids": None}
        with policy.vision.reading_strays(inputs) as given:
            outputs = model(**given)
        state.update({name: outputs[name] for name in ALL_CACHE_NAMES if name in outputs})
        state["next_sequence_length"] = 1 if state["use_cache"] else None
        logits: Tensor = outputs.logits
        return logits[:, -1].float()

    return contexts, next_logits
