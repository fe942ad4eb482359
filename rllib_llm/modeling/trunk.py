"""A prefix that is computed once for several micro-batches, and learns from all of them.

Its keys, values, recurrent states and features are cut off from its graph. The micro-batches that
continue it add their gradients to these leaves, and one backward pass takes the sums through it.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from rllib_llm.modeling.attention import Attention, AttentionOptions
from rllib_llm.modeling.mixers import Mixer
from rllib_llm.modeling.tree_recurrence import TreeRecurrence


class Trunk:
    """What a pass over the positions from its parent's `stop` to its own leaves to later ones."""

    def __init__(self, stop: int, parent: "Trunk | None" = None):
        self.stop, self.parent = stop, parent
        self._sources: dict[Hashable, Tensor] = {}
        self._leaves: dict[Hashable, Tensor] = {}

    def keep(self, name: Hashable, source: Tensor) -> None:
        if name in self._leaves:  # Activation checkpointing is running the layer again.
            return
        leaf = source.detach().requires_grad_(source.requires_grad)
        leaf.grad_dtype = torch.float32  # In bf16, a sum of many would lose its later terms.
        self._sources[name], self._leaves[name] = source, leaf

    def leaves(self, name: Hashable) -> list[Tensor]:
        """One for each trunk from the first position to this one."""
        return [*(self.parent.leaves(name) if self.parent else ()), self._leaves[name]]

    def backward(self, own_loss: Tensor) -> None:
        """Follows the backward passes of all that continue it."""
        reached = [(name, leaf) for name, leaf in self._leaves.items() if leaf.grad is not None]
        sources = [self._sources[name] for name, _ in reached]
        torch.autograd.backward([own_loss, *sources], [None, *(leaf.grad for _, leaf in reached)])

    def release(self) -> None:
        """A checkpointed layer's graph refers back to its trunk, so neither would be freed."""
        self._sources.clear()
        self._leaves.clear()


class Graft:
    """Joins a pass to the trunk that it `continues`, and fills the one that it `becomes`."""

    def __init__(self, continues: Trunk | None = None, becomes: Trunk | None = None):
        self.continues, self.becomes = continues, becomes
        self.start = continues.stop if continues else 0

    def joined(self, name: Hashable, rows: Tensor) -> Tensor:
        """From a row for each of the pass's own tokens to one for each node of its tree."""
        if self.becomes:
            self.becomes.keep(name, rows)
        return torch.cat([*self.continues.leaves(name), rows]) if self.continues else rows

    def recur(self, on_tree: TreeRecurrence, mixer: Mixer, hidden: Tensor) -> Tensor:
        """A recurrent layer's output for the pass's own tokens, over which `on_tree` runs."""
        names = [(mixer, part) for part in range(len(mixer.empty_state))]
        state = [self.continues.leaves(name)[-1] for name in names] if self.continues else None
        if not self.becomes:
            return on_tree(mixer, hidden, state)
        output, state = mixer.run(hidden[None], state)
        for name, part in zip(names, state, strict=True):
            self.becomes.keep(name, part)
        return output[0]


class GraftedAttention:
    """Gives `attention`, whose queries are the pass's own, the keys and values of all nodes."""

    def __init__(self, attention: Attention, graft: Graft, is_worth_compiling: bool):
        self.attention, self._graft = attention, graft
        self.is_worth_compiling = is_worth_compiling

    @torch.compiler.disable  # A graph that looked its layer up would serve no other layer.
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        key, value = (
            self._graft.joined((options.layer, kind), own.transpose(0, 1)).transpose(0, 1)
            for kind, own in (("keys", key), ("values", value))
        )
        return self.attention(query, key, value, options)
