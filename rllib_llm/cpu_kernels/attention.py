"""Decides whether the C kernels can do a layer's attention, over a prefix tree or in decoding.

`inputs` are the queries, keys and values, each [heads, tokens, head size]. `options` has the
layer's `scale`, `window` and `softcap`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from rllib_llm.cpu_kernels import checked
from rllib_llm.cpu_kernels.kernels import Seated
from rllib_llm.cpu_kernels.linear import applies

MAX_HEAD_SIZE = 512  # The kernels keep their working space on the stack.
DECODING_HEAD_MULTIPLE = 32
CONTEXT_MULTIPLE = 8  # Decoding reads a context's keys this many at a time, padding included.
NO_WINDOW = 2**31


def attend_tree(inputs: Sequence[Tensor], nodes: Sequence[Tensor], options: Any) -> Tensor | None:
    """`nodes` are the node of each query, and the subtree end and the position of each node."""
    if not (_fit(inputs, options) and (kernels := checked.built_kernels())):
        return None
    queries, keys = inputs[0].shape[1], inputs[1].shape[1]
    if [len(part) for part in nodes] != [queries, keys, keys]:
        raise ValueError(f"{queries} queries and {keys} keys do not fit the tree.")
    window = min(options.window or NO_WINDOW, NO_WINDOW)
    return kernels.attend_tree(inputs, nodes, window, options.scale)


def decode(inputs: Sequence[Tensor], cohorts: Iterable[Seated], options: Any) -> Tensor | None:
    """Attends for one step of the cohorts, and stores the new keys and values in their replies."""
    is_aligned = inputs[0].shape[2] % DECODING_HEAD_MULTIPLE == 0
    fits = is_aligned and options.window is None and _fit(inputs, options)
    if not (fits and (kernels := checked.built_kernels())):
        return None
    cohorts = list(cohorts)
    for contexts, replies, *_ in cohorts:
        if contexts[0].shape[2] % CONTEXT_MULTIPLE or not applies(*contexts, *replies):
            return None
    return kernels.decode(inputs, cohorts, options.scale)


def _fit(inputs: Sequence[Tensor], options: Any) -> bool:
    query, key, value = inputs
    (heads, _, size), (key_heads, _, key_size) = query.shape, key.shape
    fits = key.shape == value.shape and size == key_size <= MAX_HEAD_SIZE and heads % key_heads == 0
    return fits and options.softcap is None and applies(*inputs)
