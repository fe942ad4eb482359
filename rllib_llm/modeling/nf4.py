"""Linear layers whose frozen matrices are held in 4 bits, in QLoRA's NormalFloat format.

bitsandbytes' own layer does not serve. In evaluation mode, which a policy never leaves, it repacks
itself on some CPUs for a kernel that computes in bf16 and has no gradient.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from rllib_llm.cpu_kernels import CpuKernels
from rllib_llm.modeling.low_bit import bitsandbytes, require_bitsandbytes
from rllib_llm.modeling.text_names import path_of

BLOCK = 32
"""This many weights share a scale. The usual 64 cost a small model much of its exploration."""
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK


class Nf4Matrix(nn.Module):
    """Its tensors are parameters, since DDP would send buffers again in every forward pass."""

    def __init__(self, codes: Tensor, scales: Tensor, shape: torch.Size):
        super().__init__()
        self.shape = shape
        self.codes = nn.Parameter(codes.flatten(), requires_grad=False)
        # As integers, the scales are left alone when the model's other weights are cast.
        self.scale_bits = nn.Parameter(scales.view(torch.int32), requires_grad=False)

    def unpacked(self) -> Tensor:
        state = self._state(torch.float32)
        matrix: Tensor = bitsandbytes().functional.dequantize_4bit(self.codes[:, None], state)
        return matrix

    def forward(self, inputs: Tensor, bias: Tensor | None) -> Any:
        """No pass keeps the unpacked matrix: the backward one unpacks it again."""
        device = inputs.device.type
        if torch.is_autocast_enabled(device):
            inputs = inputs.to(torch.get_autocast_dtype(device))
        bias = None if bias is None else bias.to(inputs.dtype)
        kernels = vars(self).get("cpu_kernels")
        if kernels and inputs.is_cpu and inputs.dtype == torch.float32:
            output = _CpuProduct.apply(inputs.reshape(-1, self.shape[1]), self, kernels)
            output = output.view(*inputs.shape[:-1], self.shape[0])
            return output if bias is None else output + bias
        state = self._state(inputs.dtype)
        return bitsandbytes().matmul_4bit(inputs, self.codes, state, bias=bias)

    def _state(self, dtype: torch.dtype) -> Any:
        scales = self.scale_bits.view(torch.float32)
        return bitsandbytes().functional.QuantState(
            scales, self.shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype
        )


class _CpuProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Nf4Matrix, kernels: CpuKernels) -> Tensor:
        ctx.matrix, ctx.kernels = matrix, kernels
        return kernels.multiply(rows, matrix.unpacked())

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = output_grads[0].contiguous()
        return ctx.kernels.multiply_back(grad, ctx.matrix.unpacked()), None, None


class Nf4Linear(nn.Linear):
    """A `Linear` to peft and to the model. Whatever reads its weight gets an unpacked copy."""

    def __init__(self, matrix: Nf4Matrix, bias: nn.Parameter | None):
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.shape
        self.matrix = matrix
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.matrix.unpacked()

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.matrix(inputs, self.bias)
        return output


class Nf4Conv1D(Conv1D):
    """GPT-2's kind of linear layer, whose weight is transposed."""

    def __init__(self, matrix: Nf4Matrix, bias: nn.Parameter | None):
        nn.Module.__init__(self)
        self.nf, self.nx = matrix.shape
        self.matrix, self.bias = matrix, bias

    @property
    def weight(self) -> Tensor:
        return self.matrix.unpacked().T

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.matrix(inputs, self.bias)
        return output


def is_packed(layer: nn.Module) -> bool:
    return isinstance(layer, Nf4Linear | Nf4Conv1D)


def layers_to_pack(model: Any) -> dict[str, Any]:
    """The language model's linear layers by path, but for its head and any that share a weight.

    `model` has no adapter yet, and needs no memory for its weights.
    """
    owners = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    precise = list(model._keep_in_fp32_modules or ())
    return {
        path: layer
        for path, layer in decoder.named_modules(prefix=path_of(decoder, model))
        if type(layer) in (nn.Linear, Conv1D)
        and layer is not head
        and owners[layer.weight] == 1
        and should_convert_module(path, precise)
    }


@torch.no_grad()
def round_to_nf4(model: Any) -> None:
    """Gives a plain model, in place, the weights with which its packed twin computes."""
    require_bitsandbytes("quantization: nf4")
    functional = bitsandbytes().functional
    for layer in layers_to_pack(model).values():
        matrix = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        packed = functional.quantize_4bit(matrix.float(), blocksize=BLOCK, quant_type="nf4")
        matrix.copy_(functional.dequantize_4bit(*packed))


def count_packed(model: nn.Module) -> int:
    """The weights that are held in 4 bits."""
    return sum(each.shape.numel() for each in model.modules() if isinstance(each, Nf4Matrix))


def count_weights(model: nn.Module) -> int:
    return count_packed(model) + sum(w.numel() for w in model.parameters() if w.is_floating_point())
