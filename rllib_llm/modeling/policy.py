"""A causal language model, with what sampling and training need of it."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from rllib_llm.cpu_kernels import CpuKernels
from rllib_llm.modeling.experts import is_experts
from rllib_llm.modeling.head import apply_head, logit_adjustments
from rllib_llm.modeling.logprobs import chunked_logprobs
from rllib_llm.modeling.long_rope import rope_switch_of
from rllib_llm.modeling.mixers import mixers_of
from rllib_llm.modeling.packing import PackedBatch, pack_rows, pack_tree
from rllib_llm.modeling.piecewise import Shards
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.sequence_parallel import TokenShare
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.modeling.transfer import on_device
from rllib_llm.modeling.trunk import Graft
from rllib_llm.modeling.vision import FEATURES, Vision
from rllib_llm.trajectory import TokenSequence


class TokenOutputs(NamedTuple):
    """One value per sampled token, sequence after sequence."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None


class Policy(nn.Module):
    """A transformers model and any value head, which score packed batches of token sequences."""

    def __init__(
        self,
        model: Any,
        spec: ModelSpec,
        separable_head: bool,
        plain_reason: str | None,
        kernels: CpuKernels | None = None,
        vision: Vision | None = None,
    ):
        super().__init__()
        self.model = model
        self.spec = spec
        self.plain_reason = plain_reason
        """Why the prefix tree is not used, or None if it is."""
        self.kernels = kernels
        """The CPU kernels that are installed in the model, or None if it runs on plain torch."""
        self.vision = vision or Vision(model, spec)
        self.mixers = mixers_of(model) if plain_reason is None else []
        """A hybrid's recurrent layers, if it is on the tree."""
        self.resumes_states = all(mixer.resumes for mixer in self.mixers)
        self.rope_switch = rope_switch_of(model.config)
        self.unplaced_shards: Shards = {}
        """If it was read as shards, the model has stand-ins for them until it is placed."""
        self.sequence_group: Any = None
        """The learners that share each pass's tokens, if several do."""
        self._separable_head = separable_head
        self.value_head: nn.Linear | None = None
        if spec.has_value_head:
            self.value_head = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def train(self, mode: bool = True) -> Self:
        """Stays in evaluation mode, although RLlib asks for training mode before every update.

        With dropout on, the learner would score a different policy from the one that sampled.
        """
        return super().train(False) if any(each.training for each in self.modules()) else self

    @property
    def uses_tree(self) -> bool:
        return self.plain_reason is None

    @property
    def keeps_trunks(self) -> bool:
        """Whether micro-batches can share a prefix. Its keys are found by the module that asks."""
        return self.uses_tree and self.resumes_states and self.model.attends_once_per_module

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """All that a checkpoint or a sampler needs on top of the spec. Tied weights appear once."""
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def autocast(self) -> torch.autocast:
        """Without its cache, which would hold a whole bf16 model beside the activations."""
        enabled = self.spec.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """For many passes without a gradient. In bf16 each matrix is cast once for all."""
        layers = [m for m in self.model.modules() if isinstance(m, nn.Linear) or is_experts(m)]
        masters = [
            (layer, name, weight)
            for layer in (layers if self.spec.precision == "bf16" else ())
            for name, weight in layer.named_parameters(recurse=False)
        ]
        unchanged = self.kernels.layers_unchanged() if self.kernels else nullcontext()
        try:
            with torch.no_grad(), self.autocast(), unchanged:
                for layer, name, weight in masters:
                    setattr(layer, name, nn.Parameter(weight.bfloat16(), requires_grad=False))
                yield
        finally:
            for layer, name, weight in masters:
                setattr(layer, name, weight)

    def accumulating_in_place(self) -> AbstractContextManager[None]:
        """Lets the CPU kernels add straight to `weight.grad`, which DDP and FSDP would not see."""
        return self.kernels.accumulating_in_place() if self.kernels else nullcontext()

    def pack(self, sequences: Sequence[TokenSequence], graft: Graft | None = None) -> PackedBatch:
        if not self.uses_tree:
            return pack_rows(sequences, self.device, self.vision, self.rope_switch)
        window = getattr(self.model.config.get_text_config(), "sliding_window", None)
        batch = pack_tree(sequences, self.device, self.vision, window, self.mixers, graft)
        if self.sequence_group is None:
            return batch
        share = TokenShare(self.sequence_group, batch.num_tokens, graft, self.device)
        return dataclasses.replace(batch, model_inputs=share.split(batch.model_inputs), share=share)

    def features(self, model_inputs: dict[str, Any]) -> Tensor:
        """One row per input position, for `logits` to finish."""
        module = self.model.get_decoder() if self._separable_head else self.model
        if FEATURES in model_inputs and self._separable_head:
            module = self.model.base_model
        with self.vision.reading_strays(model_inputs) as inputs:
            features: Tensor = module(**inputs, use_cache=False)[0]
        return features.flatten(0, 1)

    def logits(self, features: Tensor) -> Tensor:
        return apply_head(self.model, features) if self._separable_head else features

    def forward(self, batch: PackedBatch, temperature: float) -> TokenOutputs:
        share = batch.share
        cutting = share.cutting_inputs_of(self.model.get_decoder()) if share else nullcontext()
        with self.autocast(), cutting:
            features = self.features(batch.model_inputs)
        if batch.graft:
            features = batch.graft.joined("features", features)
        if share is None:
            return self._predict(features, batch.predictors, batch.targets, temperature)
        places, rows = share.own_predictions(batch.predictors)
        # A learner that predicts nothing must still take part in the backward pass.
        tokens = (rows, batch.targets[places]) if len(places) else (np.zeros(1, np.int64),) * 2
        own = [each for each in self._predict(features, *tokens, temperature) if each is not None]
        logprobs, entropy, *values = share.merged(own, places, len(batch.targets))
        return TokenOutputs(logprobs, entropy, values[0] if values else None)

    def _predict(
        self, features: Tensor, rows: Ids, targets: Ids, temperature: float
    ) -> TokenOutputs:
        with self.autocast():
            logprobs, entropy = self._logprobs(features, (rows, targets), temperature)
        if self.value_head is None:
            return TokenOutputs(logprobs, entropy, None)
        states = features[on_device(rows, features.device)].float()
        # Normalised, so that one vf_lr suits models whose activations differ in scale.
        values = self.value_head(nn.functional.layer_norm(states, states.shape[-1:]))
        return TokenOutputs(logprobs, entropy, values.squeeze(-1))

    def _logprobs(self, features: Tensor, tokens: tuple[Ids, Ids], temperature: float) -> Any:
        if self.kernels and self._separable_head and not logit_adjustments(self.model):
            head = self.model.get_output_embeddings()
            if outputs := self.kernels.logprobs(head, features, *tokens, temperature):
                return outputs
        vocabulary_size = self.model.config.get_text_config().vocab_size
        return chunked_logprobs(
            self.logits, features, *tokens, vocabulary_size, temperature, self.spec.compile_layers
        )
