"""A faster matrix product for decoding on a CPU."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# With this many rows MKL computes W @ x.T about twice as fast as x @ W.T.
NARROW_ROWS = range(4, 57)


@contextmanager
def narrow_linear(model: nn.Module) -> Iterator[None]:
    applies = next(model.parameters()).device.type == "cpu" and torch.backends.mkl.is_available()
    layers = [module for module in model.modules() if applies and type(module) is nn.Linear]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in NARROW_ROWS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    output = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        output += layer.bias
    return output.view(*inputs.shape[:-1], -1)
