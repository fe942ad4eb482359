"""Several learners share a micro-batch's tokens, in the manner of DeepSpeed-Ulysses.

All of them pack the same tree, and each runs the layers and the head on a run of its nodes. For
attention they trade these for all the nodes and some of the heads, so the tree's mask is unchanged.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rllib_llm.errors import ConfigError
from rllib_llm.modeling.attention import Attention, AttentionOptions
from rllib_llm.modeling.mixers import Mixer, Recurrence
from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.shapes import attention_shapes
from rllib_llm.modeling.transfer import on_device
from rllib_llm.modeling.trunk import Graft

# The dimension of the tokens, in each input of a decoder that has one.
_TOKEN_DIMENSIONS = {"input_ids": 1, "inputs_embeds": 1, "per_layer_inputs": 1, "position_ids": -1}
_PICTURE_MASK, _PICTURE_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"


def check_split(config: Any, size: int, num_learners: int, plain_reason: str | None = None) -> None:
    """`plain_reason` is known only once the model has been probed."""
    if size == 1:
        return
    heads = math.gcd(*(shape.heads for shape in attention_shapes(config)))
    if plain_reason or not heads:
        raise ConfigError(
            f"sequence_parallel_size needs the prefix tree, which {config.name_or_path!r} does not "
            f"take, because {plain_reason or 'it has no attention layer'}. Set it to 1."
        )
    if heads % size:
        most = math.gcd(heads, num_learners)
        sizes = ", ".join(str(each) for each in range(1, most + 1) if most % each == 0)
        raise ConfigError(
            f"sequence_parallel_size {size} does not divide the {heads} attention heads of "
            f"{config.name_or_path!r}. With {num_learners} learners, it can be: {sizes}."
        )


class TokenShare:
    """One learner's part of a pass. The last parts are padded, so that all are equally long."""

    def __init__(self, group: Any, num_tokens: int, graft: Graft | None, device: torch.device):
        self._group, self._num_tokens, self._device = group, num_tokens, device
        self._size, self._rank = dist.get_world_size(group), dist.get_rank(group)
        own = self._own_of(0, num_tokens)
        self._rows = on_device(np.where(own < 0, num_tokens - 1, own), device)
        # Each trunk has kept the features of its own part, and they come before this pass's.
        trunk = graft.continues if graft else None
        start = trunk.stop if trunk else 0
        self._nodes = self._own_of(start, start + num_tokens)
        while trunk:
            above = self._own_of(trunk.parent.stop if trunk.parent else 0, trunk.stop)
            self._nodes, trunk = np.concatenate([above, self._nodes]), trunk.parent
        self._num_nodes = start + num_tokens

    def split(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Wraps those of a tree's model inputs through which tokens see each other."""
        split = {"tree_attention": _SplitAttention(self, inputs["tree_attention"])}
        if (recurrence := inputs.get("recurrence")) is None:
            return inputs | split
        return inputs | split | {"recurrence": lambda *given: self._recur(recurrence, *given)}

    @contextmanager
    def cutting_inputs_of(self, decoder: nn.Module) -> Iterator[None]:
        """They are cut only there, because a model counts on getting each picture whole."""
        with decoder.register_forward_pre_hook(self._cut, with_kwargs=True):
            yield

    def own_predictions(self, predictors: Ids) -> tuple[Ids, Ids]:
        """Which of the sampled tokens this learner predicts, and from which of its features."""
        row_of_node = np.full(self._num_nodes, -1)
        row_of_node[self._nodes[self._nodes >= 0]] = np.flatnonzero(self._nodes >= 0)
        places = np.flatnonzero(row_of_node[predictors] >= 0)
        return places, row_of_node[predictors[places]]

    def merged(self, columns: list[Tensor], places: Ids, length: int) -> list[Tensor]:
        """Every learner gets all sampled tokens' values, since a loss may need whole sequences."""
        own = torch.stack(columns)[:, : len(places)]
        spread = own.new_zeros(len(own), length).index_copy(1, on_device(places, own.device), own)
        # Each is summed apart, because FSDP's hooks can be lost on an output that is a view.
        return [column.sum(0) for column in self._from_all(spread).unbind(1)]

    def with_all_tokens(self, own: Tensor) -> Tensor:
        """From [heads, own tokens, size] to [own heads, tokens, size]."""
        traded = _Trade.apply(own.unflatten(0, (self._size, -1)).transpose(1, 2), self._group)
        whole: Tensor = traded.flatten(0, 1)[: self._num_tokens].transpose(0, 1)
        return whole

    def with_all_heads(self, whole: Tensor) -> Tensor:
        padding = len(self._rows) * self._size - self._num_tokens
        padded = nn.functional.pad(whole.transpose(0, 1), (0, 0, 0, 0, 0, padding))
        traded = _Trade.apply(padded.unflatten(0, (self._size, -1)), self._group)
        own: Tensor = traded.transpose(0, 1).flatten(1, 2).transpose(0, 1)
        return own

    def spread_evenly(self, heads: Tensor) -> Tensor:
        """Repeats key heads until each learner can have the same number."""
        repeats = self._size // math.gcd(len(heads), self._size)
        return heads.repeat_interleave(repeats, 0) if repeats > 1 else heads

    def _own_of(self, start: int, stop: int) -> Ids:
        """This learner's part of a range of nodes, with -1 for padding."""
        each = math.ceil((stop - start) / self._size)
        nodes = start + self._rank * each + np.arange(each)
        return np.where(nodes < stop, nodes, -1)

    def _cut(self, decoder: nn.Module, given: Any, named: dict[str, Any]) -> Any:
        own = {
            name: named[name].index_select(dimension, self._rows)
            for name, dimension in _TOKEN_DIMENSIONS.items()
            if named.get(name) is not None
        }
        if (mask := named.get(_PICTURE_MASK)) is not None:
            own[_PICTURE_MASK] = mask[:, self._rows]
            kept = (mask[0].cumsum(0) - 1)[self._rows][own[_PICTURE_MASK][0]]
            own[_PICTURE_FEATURES] = [features[kept] for features in named[_PICTURE_FEATURES]]
        return given, named | own

    def _recur(self, recurrence: Recurrence, mixer: Mixer, hidden: Tensor) -> Tensor:
        """A state passes through all tokens in turn, so each learner runs such a layer whole."""
        whole = self._from_all(hidden).flatten(0, 1)[: self._num_tokens]
        return recurrence(mixer, whole).index_select(0, self._rows)

    def _from_all(self, own: Tensor) -> Tensor:
        stacked: Tensor = _Trade.apply(own.expand(self._size, *own.shape), self._group)
        return stacked


class _SplitAttention:
    def __init__(self, share: TokenShare, attention: Attention):
        self._share, self._attention = share, attention
        self.is_worth_compiling = getattr(attention, "is_worth_compiling", False)

    @torch.compiler.disable  # A graph would be compiled anew for each amount of padding.
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        share = self._share
        own = query, share.spread_evenly(key), share.spread_evenly(value)
        query, key, value = map(share.with_all_tokens, own)
        return share.with_all_heads(self._attention(query, key, value, options))


class _Trade(torch.autograd.Function):
    """Sends row i to learner i, and gets a row from each. Gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any) -> Tensor:
        ctx.group, sent = group, rows.contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Trade.apply(output_grads[0], ctx.group), None
