"""A plain output head and its softmax together, a slice of the vocabulary at a time.

Each slice stays in the processor's cache from the product to the sums, and none is large enough to
fragment the heap.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_llm.cpu_kernels import checked, products
from rllib_llm.cpu_kernels.linear import applies, gradient_sink, is_bare_product

WORDS_PER_SLICE = 1536
# Beyond this many logits, slices are computed again in the backward pass.
MAX_KEPT_LOGITS = 2**25


def sliced_logprobs(
    head: Any, features: Tensor, predictors: np.ndarray, targets: np.ndarray, temperature: float
) -> Any:
    """Returns each target's log-prob and entropy. `predictors` gives its row in `features`."""
    if not (is_bare_product(head) and len(targets) and applies(features, head.weight)):
        return None
    if not (kernels := checked.built_kernels()):
        return None
    distinct, rows = torch.from_numpy(predictors).unique(return_inverse=True)
    tempered, keep = features.index_select(0, distinct) / temperature, torch.is_grad_enabled()
    words = torch.from_numpy(targets)
    return _SlicedLogprobs.apply(tempered, head.weight, rows, words, keep, kernels)


class _SlicedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        features, weight, rows, targets, keep, ctx.kernels = arguments
        chosen, summaries = torch.empty(len(targets)), []
        ctx.weight, ctx.kept, ctx.slices = weight, [], _slices(len(weight), rows, targets)
        num_kept = keep * MAX_KEPT_LOGITS // (len(features) * WORDS_PER_SLICE)
        for words, hits, places in ctx.slices:
            logits = products.forward_product(features, weight[words])
            chosen[hits] = logits[places]
            summaries.append(ctx.kernels.summarise_logits(logits))
            if len(ctx.kept) < num_kept:
                ctx.kept.append(logits)
        tops, sums, moments = torch.stack(summaries, dim=1).double()
        log_total, top = (tops + sums.log()).logsumexp(0), tops.amax(0)
        shifts = tops - log_total
        entropy = -(shifts.exp() * (moments + shifts * sums)).sum(0).float()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(features, rows, entropy, top.float(), (log_total - top).float())
        return (chosen - log_total[rows]).float(), entropy[rows]

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (features, rows, entropy, *log_total), weight = ctx.saved_tensors, ctx.weight
        grads = [torch.zeros(len(rows)) if grad is None else grad for grad in output_grads]
        factor, slope = (-torch.zeros_like(entropy).index_add_(0, rows, grad) for grad in grads)
        terms = torch.stack([*log_total, factor + slope * entropy, slope])
        features_grad = torch.zeros_like(features)
        total, returned = gradient_sink(weight) if ctx.needs_input_grad[1] else (None, None)
        for words, hits, places in ctx.slices:
            part = weight[words]
            logits = ctx.kept.pop(0) if ctx.kept else products.forward_product(features, part)
            grad = ctx.kernels.logit_gradients(logits, terms)
            grad.index_put_(places, grads[0][hits], accumulate=True)
            features_grad += products.rows_gradient(grad, part)
            if total is not None:
                products.add_weight_gradient(total[words], grad, features)
        return features_grad, returned, None, None, None, None


def _slices(vocabulary_size: int, rows: Tensor, targets: Tensor) -> list[Any]:
    """Returns each slice of the vocabulary, the targets in it, and their places in its logits."""
    slices = [slice(s, s + WORDS_PER_SLICE) for s in range(0, vocabulary_size, WORDS_PER_SLICE)]
    counts = torch.bincount(targets // WORDS_PER_SLICE, minlength=len(slices)).tolist()
    order = targets.argsort(stable=True)
    columns = (targets[order] % WORDS_PER_SLICE).split(counts)
    places = zip(rows[order].split(counts), columns, strict=True)
    return list(zip(slices, order.split(counts), places, strict=True))
