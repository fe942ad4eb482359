"""Log-probs and entropy in chunks, so that memory never holds tokens x vocabulary."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rllib_llm.modeling.prefix_tree import Ids
from rllib_llm.modeling.transfer import on_device

CPU_LOGITS_PER_CHUNK = 2**24
GPU_LOGITS_PER_CHUNK = 2**28


def chunked_logprobs(
    head: Callable[[Tensor], Tensor],
    features: Tensor,
    predictors: Ids,
    targets: Ids,
    vocabulary_size: int,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """The log-prob of each target, and the entropy where it was sampled.

    `predictors` gives each target's row in `features`. A row that several share is projected once.
    """
    device = features.device
    order = np.argsort(predictors, kind="stable")
    rows, row_of_target = np.unique(predictors[order], return_inverse=True)
    logits_per_chunk = CPU_LOGITS_PER_CHUNK if device.type == "cpu" else GPU_LOGITS_PER_CHUNK
    size = max(1, logits_per_chunk // vocabulary_size)
    counts = np.bincount(row_of_target // size).tolist()

    def score(chunk: Tensor, rows: Tensor, targets: Tensor) -> Any:
        return _LogprobsAndEntropy.apply(head(chunk), rows, targets, temperature)

    *earlier, last = zip(
        features.index_select(0, on_device(rows, device)).split(size),
        on_device(row_of_target % size, device).split(counts),
        on_device(targets[order], device).split(counts),
        strict=True,
    )
    # The backward pass starts at the last chunk, so keeping its logits adds nothing to the peak.
    scored = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier] + [score(*last)]
    restore = on_device(np.argsort(order), device)
    logprobs, entropy = (torch.cat(parts)[restore] for parts in zip(*scored, strict=True))
    return logprobs, entropy


class _LogprobsAndEntropy(torch.autograd.Function):
    """Written out because autograd would make six passes over the logits where two will do."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.temperature, ctx.dtype = temperature, logits.dtype
        tempered = logits if temperature == 1 else logits.float() / temperature
        logprobs = tempered.log_softmax(-1, dtype=torch.float32)
        entropy = -logprobs.exp().mul_(logprobs).nansum(-1)  # 0 x -inf, where a logit is masked
        ctx.save_for_backward(logprobs, entropy, rows, targets)
        return logprobs[rows, targets], entropy[rows]

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        logprobs, entropy, rows, targets = ctx.saved_tensors
        logprob_grad, entropy_grad = (
            None if grad is None else grad / ctx.temperature for grad in output_grads
        )

        def per_row(grad: Tensor) -> Tensor:
            return torch.zeros_like(entropy).index_add_(0, rows, grad)[:, None]

        factor = torch.zeros_like(entropy)[:, None]
        if logprob_grad is not None:
            factor = factor - per_row(logprob_grad)
        if entropy_grad is not None:
            factor = factor - per_row(entropy_grad) * (logprobs.clamp(min=-1e4) + entropy[:, None])
        grad = logprobs.exp().mul_(factor)
        if logprob_grad is not None:
            grad.index_put_((rows, targets), logprob_grad, accumulate=True)
        return grad.to(ctx.dtype), None, None, None
