"""Compares every C kernel with torch in fp64, on sizes that end in a partly filled vector."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from rllib_llm.cpu_kernels.kernels import Kernels, LayerWeights, Projection

RELATIVE_TOLERANCE = 1e-4  # Rounding stays over ten times below it.
Random = Callable[..., Tensor]
Results = Iterator[tuple[Tensor, Tensor]]


@torch.inference_mode(False)
@torch.enable_grad()
def wrong_kernel(kernels: Kernels) -> str | None:
    """Names the first kernel that disagrees. The run's own random numbers are left alone."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    for check in (
        _products,
        _row_operations,
        _softmax,
        _tree_attention,
        _decoding,
        _decoder_layers,
    ):
        for found, expected in check(kernels, random):
            if not (found - expected).abs().max() <= RELATIVE_TOLERANCE * expected.abs().max():
                return check.__name__.replace("_", " ").strip()
    return None


def mix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Stands in for attention when a layer is checked, since a fault in any input shows in it."""
    return query + (key + 2 * value).repeat_interleave(len(query) // len(key), 0)


def _products(kernels: Kernels, random: Random) -> Results:
    left, right, total = random(37, 70), random(37, 70), random(70, 70)
    yield kernels.multiply(left.float(), right.float()), left @ right.T
    groups = kernels.multiply_groups(left.float(), total.view(2, 35, 70).float(), [0, 3, 37])
    yield groups, torch.cat([left[:3] @ total[:35].T, left[3:] @ total[35:].T])
    kernels.add_gradient(found := total.float(), left.float(), right.float())
    yield found, total + left.T @ right
    layers = [[total, random(70), random(9, 70), random(70, 9)], [right]]
    found_parts = kernels.project(left.float(), _projections(layers))
    yield from zip(found_parts, (_projected(left, *layer) for layer in layers), strict=True)


def _row_operations(kernels: Kernels, random: Random) -> Results:
    rows, ups, weight = (random(*shape).requires_grad_() for shape in [(5, 3, 38)] * 2 + [(38,)])
    grad, (cosines, sines) = random(5, 3, 38), random(2, 5, 1, 38)
    given, rotation = _fp32([rows, ups, weight, grad]), _fp32([cosines, sines])
    yield kernels.normalise(given[0], given[2], 0.1), (out := rms_norm(rows, [38], weight, 0.1))
    found = kernels.normalise_gradients(given[0], given[2], 0.1, given[3])
    yield from zip(found, torch.autograd.grad(out, (rows, weight), grad), strict=True)
    yield kernels.rotate(given[0], rotation), (out := _rotated(rows, cosines, sines))
    yield kernels.rotate(given[3], rotation, backward=True), torch.autograd.grad(out, rows, grad)[0]
    yield kernels.gate(*given[:2]), (out := silu(rows) * ups)
    grads = kernels.gate_gradients(given[0], given[1], given[3])
    yield from zip(grads, torch.autograd.grad(out, (rows, ups), grad), strict=True)


def _softmax(kernels: Kernels, random: Random) -> Results:
    logits, terms = 3 * random(5, 38), random(4, 5)
    below = logits - (top := logits.amax(1))[:, None]
    summary = torch.stack([top, below.exp().sum(1), (below * below.exp()).sum(1)])
    yield kernels.summarise_logits(logits.float()), summary
    terms[0] = top
    logprobs, (offset, slope) = below - terms[1, :, None], terms[2:, :, None]
    found = kernels.logit_gradients(logits.float(), terms.float())
    yield found, logprobs.exp() * (offset + slope * logprobs)


def _tree_attention(kernels: Kernels, random: Random) -> Results:
    # The tree is a trunk of 70 nodes with two branches of 10.
    nodes, ends = torch.arange(90), torch.tensor([90] * 70 + [80] * 10 + [90] * 10)
    positions, window, scale = torch.cat([nodes[:80], nodes[70:80]]), 75, 0.2
    visible = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
    visible &= positions[:, None] - positions < window
    inputs = [random(heads, 90, 38).requires_grad_() for heads in (4, 2, 2)]
    found = kernels.attend_tree(_fp32(inputs), (nodes, ends, positions), window, scale)
    query, key, value = inputs
    expected = scaled_dot_product_attention(
        query, key, value, visible, scale=scale, enable_gqa=True
    )
    yield found, expected
    grads = (torch.autograd.grad(output.sin().sum(), inputs) for output in (found, expected))
    yield from zip(*grads, strict=True)


def _decoding(kernels: Kernels, random: Random) -> Results:
    # Two lines of two seats each decode the 19th token of their replies. Of the five heads
    # that share their keys, four are computed together and one alone.
    query, new = random(10, 4, 32), random(2, 2, 4, 32)
    contexts, replies = random(2, 2, 2, 72, 32), random(2, 2, 2, 2, 24, 32)
    rows, lengths = torch.arange(4), torch.tensor([70, 3])
    cohort = _fp32([*contexts]), _fp32([*replies]), (rows, rows, lengths), 19
    found = kernels.decode(_fp32([query, *new]), [cohort], 0.2)
    for row in range(4):
        line, seat = divmod(row, 2)
        earlier = contexts[:, line, :, : lengths[line]], replies[:, line, :, seat, :18]
        key, value = torch.cat([*earlier, new[:, :, row, None]], 2).repeat_interleave(5, 1)
        expected = scaled_dot_product_attention(query[:, row, None], key, value, scale=0.2)
        yield found[:, row, None], expected


def _decoder_layers(kernels: Kernels, random: Random) -> Results:
    hidden, rotation, epsilon = random(1, 5, 44), [*random(2, 1, 5, 10)], 0.1
    norms = [random(width) for width in (44, 10, 10, 44)]
    entries = [[random(width, 44), random(width)] for width in (40, 20, 20)]
    output, gate, up, down = random(44, 40), random(70, 44), random(70, 44), random(44, 70) / 70
    first, *head_norms, second = _fp32(norms)
    exits = _projections([[output], [gate], [up], [down]])
    weights = LayerWeights(first, head_norms, _projections(entries), second, exits, epsilon)
    found = kernels.decoder_layer(weights, hidden.float(), _fp32(rotation), mix)

    normalised = rms_norm(hidden, [44], norms[0], epsilon)
    *pair, value = (_projected(normalised, *e).view(5, -1, 10).transpose(0, 1) for e in entries)
    query, key = (
        _rotated(rms_norm(heads, [10], norm, epsilon), *rotation)
        for heads, norm in zip(pair, norms[1:3], strict=True)
    )
    hidden = hidden + mix(query, key, value).transpose(0, 1).flatten(1) @ output.T
    normalised = rms_norm(hidden, [44], norms[3], epsilon)
    yield found, hidden + (silu(normalised @ gate.T) * (normalised @ up.T)) @ down.T


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cosines + torch.cat([-second, first], -1) * sines


def _projections(layers: list[list[Tensor]]) -> list[Projection]:
    return [Projection._make([*_fp32(each), *[None] * (4 - len(each)), 0.5]) for each in layers]


def _projected(rows: Tensor, *layer: Tensor) -> Tensor:
    base = linear(rows, *layer[:2])
    return base + 0.5 * rows @ layer[2].T @ layer[3].T if layer[2:] else base


def _fp32(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.float() for tensor in tensors]
