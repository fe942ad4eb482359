"""Calls the C functions with tensors. C trusts the shapes, so callers must have checked them."""

import array
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rllib_llm.cpu_kernels.building import FOLDER, load_library

SOURCES = sorted(map(str, FOLDER.glob("*.c")))
# gcc shares torch's OpenMP threads. A second pool would spin on the same cores while it is idle.
COMMAND = ("gcc", "-O3", "-march=native", "-fopenmp")
# These size the scratch space that products.c and layer.c expect.
WIDEST_PANEL, STRIPS_SIZE, SCRATCH_LINES = 32, 256 * 384, 4
MAX_GRADIENT_COPIES = 16


class Projection(NamedTuple):
    """A linear layer. Its adapter, if it has one, adds `scale * rows @ down.T @ up.T`."""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 0.0

    @property
    def rank(self) -> int:
        return 0 if self.down is None else self.down.shape[0]


class LayerWeights(NamedTuple):
    """Those of a Llama-like decoder layer."""

    first_norm: Tensor
    head_norms: Sequence[Tensor | None]
    """Of the queries and of the keys."""
    entries: Sequence[Projection]
    """They make the queries, keys and values."""
    second_norm: Tensor
    exits: Sequence[Projection]
    """The attention's output, and the MLP's gate, up and down."""
    epsilon: float


Argument = Tensor | int | float | Sequence[Projection] | None
Seated = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor], int]
"""A cohort's contexts, replies, seating and reply length.

The seating is the seat of each row, the row of each seat, and the length of each line's context.
"""


class Kernels:
    """The compiled library. Attention's tensors are [heads, tokens, head size], as in the model."""

    def __init__(self, *flags: str):
        # With -Bsymbolic, no function of the same name elsewhere in the process replaces ours.
        self._library = load_library([*COMMAND, *flags], [*SOURCES, "-lm", "-Wl,-Bsymbolic"])

    def run(self, name: str, *arguments: Argument) -> None:
        """Adds every kernel's last argument, which is the number of threads."""
        getattr(self._library, name)(*map(_for_c, (*arguments, torch.get_num_threads())))

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Returns `rows @ weight.T`. What C cannot take goes to torch, which names any fault."""
        (count, inputs), (outputs, expected) = rows.shape, weight.shape
        if inputs != expected or not are_cpu_fp32(rows, weight):
            return rows @ weight.T
        rows, weight = rows.contiguous(), weight.contiguous()
        out, panels = rows.new_empty(count, outputs), rows.new_empty(count + WIDEST_PANEL, inputs)
        self.run("multiply", rows, weight, out, panels, count, inputs, outputs)
        return out

    def project(self, rows: Tensor, layers: Sequence[Projection]) -> list[Tensor]:
        """Applies each layer to `rows`. The results share their memory."""
        (count, inputs), sizes = rows.shape, [len(rows) * len(each.weight) for each in layers]
        out = rows.new_empty(sum(sizes))
        panels = rows.new_empty(count + WIDEST_PANEL, inputs + sum(each.rank for each in layers))
        self.run("project", rows, layers, out, panels, len(layers), count, inputs)
        return [part.view(count, -1) for part in out.split_with_sizes(sizes)]

    def multiply_groups(self, rows: Tensor, stack: Tensor, bounds: list[int]) -> Tensor:
        """Each weight of `stack` takes the rows between two neighbours in `bounds`."""
        count, (num_weights, outputs, inputs) = len(rows), stack.shape
        out, panels = rows.new_empty(count, outputs), rows.new_empty(count + WIDEST_PANEL, inputs)
        tensors = rows.contiguous(), stack, torch.tensor(bounds), out, panels
        self.run("multiply_groups", *tensors, num_weights, inputs, outputs)
        return out

    def add_gradient(self, total: Tensor, grad: Tensor, rows: Tensor) -> None:
        """Does `total += grad.T @ rows`."""
        (count, inputs), (expected, outputs) = rows.shape, grad.shape
        fits = count == expected and total.shape == (outputs, inputs) and total.is_contiguous()
        if not fits or not are_cpu_fp32(total, grad, rows):
            total.addmm_(grad.T, rows)
            return
        grad, rows, strips = grad.contiguous(), rows.contiguous(), rows.new_empty(STRIPS_SIZE)
        self.run("add_gradient", grad, rows, total, strips, count, inputs, outputs)

    def normalise(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out, width = torch.empty_like(rows), len(weight)
        self.run("normalise", rows, weight, out, rows.numel() // width, width, epsilon)
        return out

    def normalise_gradients(
        self, rows: Tensor, weight: Tensor, epsilon: float, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns those of `rows` and of `weight`."""
        out, width = torch.empty_like(rows), len(weight)
        parts, sizes = rows.new_zeros(torch.get_num_threads(), width), (out.numel() // width, width)
        self.run("normalise_gradients", rows, weight, grad, out, parts, *sizes, epsilon)
        return out, parts.sum(0)

    def rotate(self, heads: Tensor, rotation: Sequence[Tensor], backward: bool = False) -> Tensor:
        """`heads` is [tokens, heads, head size], and `rotation` has the cosines and the sines."""
        out = torch.empty_like(heads)
        self.run("rotate", heads, *rotation, out, *heads.shape, backward)
        return out

    def gate(self, gates: Tensor, ups: Tensor) -> Tensor:
        self.run("gate", gates, ups, out := torch.empty_like(gates), gates.numel())
        return out

    def gate_gradients(self, gates: Tensor, ups: Tensor, grad: Tensor) -> list[Tensor]:
        grads = [torch.empty_like(gates), torch.empty_like(ups)]
        self.run("gate_gradients", gates, ups, grad, *grads, gates.numel())
        return grads

    def summarise_logits(self, logits: Tensor) -> Tensor:
        summary = logits.new_empty(3, len(logits))
        self.run("summarise_logits", logits, summary, *logits.shape)
        return summary

    def logit_gradients(self, logits: Tensor, terms: Tensor) -> Tensor:
        """They take the place of the logits."""
        self.run("logit_gradients", logits, terms, *logits.shape)
        return logits

    def attend_tree(
        self, inputs: Sequence[Tensor], nodes: Sequence[Tensor], window: int, scale: float
    ) -> Tensor:
        """The result has gradients for the `inputs`, which are the queries, keys and values."""
        output: Tensor = _TreeKernel.apply(*inputs, self, nodes, window, float(scale))
        return output

    def decode(self, inputs: Sequence[Tensor], cohorts: Sequence[Seated], scale: float) -> Tensor:
        query, key, value = map(_by_token, inputs)
        out, progress = torch.empty_like(query), query.new_empty(*query.shape[:2], 2)
        fields = array.array("q")  # They are those of decoding.c's Cohort.
        for contexts, replies, seating, reply_length in cohorts:
            lines, _, width, capacity, _ = replies[0].shape
            fields.extend(map(_address, (*contexts, *replies, *seating)))
            rows, context_capacity = seating[0].numel(), contexts[0].shape[2]
            fields.extend((rows, lines, width, capacity, context_capacity, reply_length))
        table = torch.frombuffer(fields, dtype=torch.int64)
        sizes = len(cohorts), *query.shape[1:], key.shape[1]
        self.run("decode", query, key, value, out, progress, table, *sizes, float(scale))
        return out.transpose(0, 1)

    def decoder_layer(
        self,
        weights: LayerWeights,
        hidden: Tensor,
        rotation: Sequence[Tensor],
        attend: Callable[..., Tensor],
    ) -> Tensor:
        """Without gradients."""
        (_, rows, width), size, epsilon = hidden.shape, rotation[0].shape[2], weights.epsilon
        sizes = [rows * each.weight.shape[0] for each in weights.entries]
        attended_width, inner_width = sizes[0] // rows, weights.exits[1].weight.shape[0]
        ranks = sum(each.rank for each in (*weights.entries, *weights.exits))
        line = (rows + WIDEST_PANEL) * (max(width, attended_width, inner_width) + ranks)
        shared = hidden.new_empty(SCRATCH_LINES, line), line, rows, width
        inputs, out = hidden.new_empty(sum(sizes)), torch.empty_like(hidden)
        before = *rotation, weights.first_norm, *weights.head_norms, weights.entries
        self.run("before_attention", hidden, *before, inputs, *shared, size, epsilon)
        heads = (t.view(rows, -1, size).transpose(0, 1) for t in inputs.split_with_sizes(sizes))
        attended = _by_token(attend(*heads).float()).view(rows, attended_width)
        after = attended, weights.second_norm, weights.exits
        self.run("after_attention", hidden, *after, out, *shared, attended_width, epsilon)
        return out


class _TreeKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.kernels, nodes, window, scale = arguments
        query, key, value = map(_by_token, inputs)
        out, log_totals = torch.empty_like(query), query.new_empty(query.shape[:2])
        ctx.tree = *nodes, len(query), len(key), query.shape[1], *key.shape[1:], window, scale
        ctx.kernels.run("attend_tree", query, key, value, out, log_totals, *ctx.tree)
        ctx.save_for_backward(query, key, value, out, log_totals)
        return out.transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, threads = ctx.saved_tensors, torch.get_num_threads()
        query, key = saved[:2]
        # This is the fewest copies of the gradients that give every thread as many tasks.
        copies = min(threads // math.gcd(threads, key.shape[1]), MAX_GRADIENT_COPIES)
        query_grad, parts = torch.empty_like(query), key.new_zeros(2, copies, *key.shape)
        grads = _by_token(output_grads[0]), query_grad, *parts
        ctx.kernels.run("tree_gradients", *saved, *grads, copies, *ctx.tree)
        return *(grad.transpose(0, 1) for grad in (query_grad, *parts.sum(1))), *[None] * 4


def are_cpu_fp32(*tensors: Tensor) -> bool:
    return all(t.is_cpu and t.dtype == torch.float32 and t.numel() for t in tensors)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).contiguous()


class _CProjection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "down", "up")),
        *((name, ctypes.c_long) for name in ("outputs", "rank")),
        ("scale", ctypes.c_float),
    )


def _for_c(argument: Argument) -> object:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if argument is None or isinstance(argument, Tensor):
        return ctypes.c_void_p(_address(argument))
    layers = [
        _CProjection(*map(_address, each[:4]), each.weight.shape[0], each.rank, each.scale)
        for each in argument
    ]
    return (_CProjection * len(layers))(*layers)


def _address(tensor: Tensor | None) -> int:
    if tensor is not None and not tensor.is_contiguous():
        raise ValueError("The CPU kernels take only contiguous tensors.")
    return 0 if tensor is None else tensor.data_ptr()
