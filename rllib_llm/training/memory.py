"""What a learner holds on its device, worked out from the model's shapes.

The token budget, `check` and the choice of activation checkpointing all use this one model.
docs/memory.md has the arithmetic, and benchmarks/memory.py compares it with a traced update.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from rllib_llm.modeling import nf4
from rllib_llm.modeling.loading import beyond_the_text, decoder_layers
from rllib_llm.modeling.logprobs import CPU_LOGITS_PER_CHUNK, FUSED_MEMORY_SHARE
from rllib_llm.modeling.picture_processor import has_vision_tower
from rllib_llm.modeling.shapes import attention_shapes
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training.parallel import ParallelLayout

Uses = dict[str, float]
"""Bytes, by what they hold."""
FP32 = 4
MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2}
MOST_TOKENS = 2**40


@dataclass(frozen=True)
class ModelSizes:
    """Counts of a model's weights, and the widths of its largest layer."""

    config: Any
    total: int
    trained: int
    largest: int
    """In one tensor."""
    frozen_matrices: int
    """In the decoder's linear layers."""
    layer: int
    root: int
    """Outside the layers: the embeddings, the last norm and the head."""
    norms: int
    """Of the residual stream, in one layer."""
    has_head_norms: bool
    adapter_inputs: int
    """The input widths of one layer's adapters, added up."""

    @classmethod
    def of(cls, model: Any) -> Self:
        """The model may be empty, sharded or quantised."""
        sizes = {weight: _weights_in(weight) for weight in model.parameters()}

        def count(module: nn.Module) -> int:
            return sum(sizes[weight] for weight in module.parameters())

        layers = decoder_layers(model)
        layer, shape = max(layers, key=count, default=nn.Module()), model.config.get_text_config()
        in_layers = {weight for each in layers for weight in each.parameters()}
        tower = beyond_the_text(model) if has_vision_tower(model.config) else set()
        norms = [count(each) for each in layer.modules() if "Norm" in type(each).__name__]
        matrices = [
            weight for weight in in_layers if weight.ndim == 2 or weight.dtype == torch.uint8
        ]
        return cls(
            model.config,
            total=count(model),
            trained=sum(sizes[weight] for weight in model.parameters() if weight.requires_grad),
            largest=max(sizes.values()),
            frozen_matrices=sum(sizes[weight] for weight in matrices if not weight.requires_grad),
            layer=count(layer),
            root=count(model) - sum(sizes[weight] for weight in in_layers | tower),
            norms=max(sum(size >= shape.hidden_size for size in norms), 2),
            has_head_norms=any(0 < size < shape.hidden_size for size in norms),
            adapter_inputs=sum(w.shape[-1] for n, w in layer.named_parameters() if "lora_A" in n),
        )

    @cached_property
    def shape(self) -> Any:
        return self.config.get_text_config()

    @cached_property
    def head(self) -> int:
        return int(self.shape.vocab_size * self.shape.hidden_size)

    @cached_property
    def inner(self) -> int:
        """The width of an MLP. A token in a mixture is also copied to each of its experts."""
        shape = self.shape
        inner = int(np.max(getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size))
        active = getattr(shape, "num_experts_per_tok", None) or 0
        expert = getattr(shape, "moe_intermediate_size", None) or inner
        return max(inner, active * (shape.hidden_size + expert))

    @cached_property
    def attention(self) -> tuple[int, int]:
        """The widths of the queries and of the keys."""
        shapes, hidden = attention_shapes(self.config), self.shape.hidden_size
        widths = ((each.heads * each.head_size, each.key_heads * each.head_size) for each in shapes)
        return max(widths, default=(hidden, hidden))

    @cached_property
    def keys_and_values(self) -> int:
        """Of one token, over all layers."""
        return sum(2 * each.key_heads * each.head_size for each in attention_shapes(self.config))


@dataclass(frozen=True)
class LearnerMemory:
    """One learner's bytes. A count of tokens is that of a whole micro-batch."""

    sizes: ModelSizes
    spec: ModelSpec
    layout: ParallelLayout
    gpu_bytes: float | None
    """The whole GPU's size, or None on a CPU."""
    moment_bytes: float = MOMENT_BYTES["adamw"]
    """On the device, for each trained weight."""
    frozen_bytes: float = 0
    """Of the other models that stay there."""

    @property
    def item(self) -> int:
        """The bytes of a number in a matrix product."""
        return 2 if self.spec.precision == "bf16" else FP32

    @property
    def weight_bytes(self) -> float:
        """Of the whole model. What is trained is in fp32."""
        sizes = self.sizes
        quantised = sizes.frozen_matrices if self.spec.quantization else 0
        frozen = sizes.total - sizes.trained - quantised
        return FP32 * sizes.trained + self._stored_item * frozen + nf4.BYTES_PER_WEIGHT * quantised

    def state(self) -> Uses:
        """What does not depend on the micro-batch."""
        shards, trained = self.layout.shard_size, self.sizes.trained
        has_buckets = self.layout.world_size > 1 and not self.layout.is_sharded
        return {
            "weights": self.weight_bytes / shards,
            "gradients": FP32 * trained / shards,
            "optimiser": self.moment_bytes * trained / shards,
            "DDP's buckets": FP32 * trained * has_buckets,
            "frozen models": self.frozen_bytes,
        }

    def working(self, tokens: float) -> Uses:
        """Beside the state, at the fullest moment of a backward pass."""
        own = tokens / self.layout.sequence_size
        moments = *self._at_the_head(own), self._at_the_last_layer(own), self._at_the_embeddings()
        return max(moments, key=lambda uses: sum(uses.values()))

    def peak(self, tokens: float) -> float:
        return sum(self.state().values()) + sum(self.working(tokens).values())

    def tokens_within(self, room: float) -> int:
        """The most whose `working` memory fits."""
        needed = lambda tokens: sum(self.working(tokens).values())  # noqa: E731
        return max(bisect.bisect(range(MOST_TOKENS), room, key=needed) - 1, 0)

    @property
    def kept_per_token(self) -> int:
        """From the forward pass to the backward one."""
        shape = self.sizes.shape
        is_recomputed = self.spec.activation_checkpointing
        each = self._stream_item * shape.hidden_size if is_recomputed else self._layer_per_token
        return int(shape.num_hidden_layers * each)

    @property
    def activations_per_token(self) -> int:
        """While the last layer goes backward, and two gradients as wide as its MLP join them."""
        recomputed = self._layer_per_token if self.spec.activation_checkpointing else 0
        return self.kept_per_token + recomputed + 2 * self.item * self.sizes.inner

    @property
    def copies_per_pass(self) -> int:
        """Autocast's copy of every matrix is kept, but not in layers that are computed again."""
        sizes = self.sizes
        layers = (sizes.total - sizes.root) * (not self.spec.activation_checkpointing)
        return self.item * (layers + sizes.head) * self._casts_weights

    @property
    def trunk_per_token(self) -> int:
        """A trunk's keys and values get a gradient in fp32, and a copy in each pass."""
        return self.sizes.keys_and_values * (FP32 + self.item)

    def logits(self, tokens: float) -> float:
        """One chunk with its gradient. On a CPU the softmax also makes a copy."""
        count = tokens * int(self.sizes.shape.vocab_size)
        if self.gpu_bytes is None:
            return 3 * FP32 * min(count, CPU_LOGITS_PER_CHUNK)
        return min(2 * self.item * count, FUSED_MEMORY_SHARE * self.gpu_bytes)

    @property
    def _stored_item(self) -> int:
        return self.item if self.spec.uses_lora else FP32

    @property
    def _stream_item(self) -> int:
        """The residual stream has the type of the weights as the layers see them."""
        return self.item if self.layout.is_sharded else self._stored_item

    @property
    def _casts_weights(self) -> bool:
        return self._stream_item != self.item

    @cached_property
    def _layer_per_token(self) -> int:
        sizes, item, is_trained = self.sizes, self.item, not self.spec.uses_lora
        hidden, (queries, keys) = int(sizes.shape.hidden_size), sizes.attention
        # A norm keeps its input in fp32, and its own result if its weight needs a gradient.
        norms = sizes.norms * hidden * (FP32 + self._stream_item * is_trained)
        norms += sizes.has_head_norms * (queries + keys) * (FP32 + item * is_trained)
        attention = item * 2 * (queries + keys)  # Queries, outputs, keys and values.
        mlp = item * 3 * sizes.inner  # The gate, its activation and the other half.
        # Trained matrices keep their inputs. They share them, unless each casts a copy of its own.
        inputs = (5 if self._casts_weights else 2) * hidden + sizes.inner
        if sizes.adapter_inputs and item != FP32 and not self.layout.is_sharded:
            inputs = sizes.adapter_inputs
        return norms + attention + mlp + item * inputs

    def _at_the_head(self, tokens: float) -> Iterator[Uses]:
        """FSDP gathers the root through a buffer. Then each chunk's logits get their gradient.

        From that the head gets one, which is widened and added to those of earlier chunks.
        """
        sizes, logits = self.sizes, self.logits(tokens)
        head = sizes.head * (not self.spec.uses_lora)
        # The last norm keeps what the others do, and the head has its input and a gradient for it.
        last = sizes.shape.hidden_size * (FP32 + 3 * self._stream_item)
        earlier_chunks = self._stream_item * head * (logits == self.logits(MOST_TOKENS))
        for chunk, gradient, buffer in (
            (logits / 2, 0, self.item * sizes.root * self.layout.is_sharded),
            (logits, 0, 0),
            (logits / 2, self.item * head, 0),
            (0, (self.item + FP32 * self._casts_weights) * head, 0),
        ):
            yield {
                "activations": tokens * (self.kept_per_token + last),
                "logits": chunk,
                "copies of weights": self._copies(layers=1) + buffer,
                "gradients in transit": earlier_chunks + gradient,
            }

    def _at_the_last_layer(self, tokens: float) -> Uses:
        sizes, is_trained = self.sizes, not self.spec.uses_lora
        # The head's gradient waits for that of the embeddings if they are tied, or share a unit.
        waits = self.layout.is_sharded or sizes.root < 2 * sizes.head
        gradients = self._stream_item * sizes.head * waits
        # FSDP sends one layer's gradient in fp32 while the next one's is made.
        gradients += (self.item + FP32) * sizes.layer * self.layout.is_sharded
        return {
            "activations": tokens * self.activations_per_token,
            "copies of weights": self._copies(layers=2),
            "gradients in transit": gradients * is_trained,
        }

    def _at_the_embeddings(self) -> Uses:
        """The root's gradient is whole, and FSDP copies it into one buffer in fp32 to send it."""
        root = self.sizes.root * (not self.spec.uses_lora)
        return {"gradients in transit": (self._stream_item + FP32 * self.layout.is_sharded) * root}

    def _copies(self, layers: int) -> float:
        """FSDP holds the root whole through a backward pass, and fetches one layer ahead."""
        if self.layout.is_sharded:
            return self.item * (self.sizes.root + layers * self.sizes.layer)
        return self.copies_per_pass


def _weights_in(tensor: torch.Tensor) -> int:
    """A quantised matrix is two weights to a byte, and scales that are held as other integers."""
    return tensor.numel() * (2 if tensor.dtype == torch.uint8 else tensor.is_floating_point())
