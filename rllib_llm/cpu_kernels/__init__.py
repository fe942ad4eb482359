"""What makes fp32 fast on a CPU. The rest of the package may import only `CpuKernels`."""

from dataclasses import dataclass

from torch import nn

from rllib_llm.cpu_kernels import (
    allocator,
    attention,
    checked,
    layer,
    linear,
    logprobs,
    products,
    tuning,
)

__all__ = ["CpuKernels"]


@dataclass(frozen=True)
class CpuKernels:
    """Held by each model that uses the kernels. A model without one runs on plain torch.

    `attend_tree`, `decode` and `logprobs` return None for inputs that they leave to the caller.
    """

    CONTEXT_MULTIPLE = attention.CONTEXT_MULTIPLE
    attend_tree = staticmethod(attention.attend_tree)
    decode = staticmethod(attention.decode)
    logprobs = staticmethod(logprobs.sliced_logprobs)
    multiply = staticmethod(products.forward_product)
    multiply_back = staticmethod(products.rows_gradient)
    accumulating_in_place = staticmethod(linear.accumulating_in_place)
    layers_unchanged = staticmethod(layer.layers_unchanged)
    exact_fit_allocator = staticmethod(allocator.exact_fit)

    @property
    def note(self) -> str | None:
        """Tells the user why the C code cannot be used here and what to do, if that is so."""
        return checked.note()

    def install(self, model: nn.Module) -> None:
        """Replaces the costly layers. Attention finds the kernels as its module's `cpu_kernels`."""
        checked.built_kernels()  # The build and its check must not fall inside a forward pass.
        for module in model.modules():
            vars(module)["cpu_kernels"] = self
        tuning.tune_for_cpu(model)
