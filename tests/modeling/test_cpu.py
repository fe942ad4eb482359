"""Our CPU kernels and layers against torch's. `test_parity.py` has them in whole models."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from rllib_llm.modeling.cpu import products, streaming
from rllib_llm.modeling.cpu.linear import CpuEmbedding, CpuLinear, accumulating_in_place
from rllib_llm.modeling.cpu.torch_private import HAS_ONEDNN
from rllib_llm.modeling.cpu.tuning import tune_for_cpu


@pytest.mark.parametrize("lanes", [8, 16])
def test_the_kernel_multiplies_matrices_of_any_shape(lanes):
    if not streaming.is_supported():
        pytest.skip("the kernel needs gcc and AVX2")
    product = streaming.build(f"-DLANES={lanes}")
    torch.manual_seed(0)
    shapes = itertools.product([0, 1, 8, 9, 16, 17, 33, 150], [1, 65, 700], [0, 1, 7, 12, 13, 50])
    for count, inputs, outputs in shapes:
        rows, weight = torch.randn(inputs, count).T, torch.randn(outputs, inputs)
        torch.testing.assert_close(product(rows, weight), rows @ weight.T, atol=3e-4, rtol=0)
    with pytest.raises(RuntimeError, match="shapes"):
        product(torch.ones(2, 3), torch.ones(2, 4))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true"])
def test_a_kernel_that_does_not_build_is_left_out(compiler, monkeypatch):
    monkeypatch.setattr(streaming, "COMMAND", (compiler,))
    assert streaming.streaming_product.__wrapped__() is None


def test_a_kernel_that_is_wrong_is_left_out(monkeypatch):
    monkeypatch.setattr(streaming, "build", lambda: lambda rows, weight: weight @ rows.T)
    assert streaming.streaming_product.__wrapped__() is None


@pytest.mark.parametrize("onednn", {False, HAS_ONEDNN})
@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_layer_equals_torchs_on_every_path(frozen, kernel, onednn, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", onednn)
    if not kernel:
        monkeypatch.setattr(products, "streaming_product", lambda: None)
    torch.manual_seed(0)
    plain = nn.Linear(200, 400).requires_grad_(not frozen)
    fast = tuned(plain)
    assert type(fast) is CpuLinear
    for rows, in_place in itertools.product([0, 1, 16, 128, 129], [False, True]):
        inputs, found = torch.randn(200, rows).T[None], []
        for layer in (plain, fast):
            leaf = inputs.clone().requires_grad_()
            with accumulating_in_place() if in_place else contextlib.nullcontext():
                (output := layer(leaf)).sin().sum().backward()
            found.append([output, leaf.grad, layer.weight.grad, layer.bias.grad])
        torch.testing.assert_close(found[1], found[0], atol=1e-4, rtol=1e-4)
        with torch.no_grad():
            torch.testing.assert_close(fast(inputs), found[0][0], atol=1e-5, rtol=1e-5)


def test_an_embedding_adds_up_repeated_ids_and_leaves_padding_out():
    plain = nn.Embedding(400, 200, padding_idx=3)
    fast = tuned(plain)
    assert type(fast) is CpuEmbedding
    with accumulating_in_place():
        for layer in (plain, fast):
            layer(torch.tensor([[5, 3, 5, 399]])).sin().sum().backward()
    torch.testing.assert_close(fast.weight.grad, plain.weight.grad)


class ClampedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


class OffsetRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * (1 + self.weight) / self.weight


def mlp(kind=LlamaMLP, **settings):
    return kind(LlamaConfig(hidden_size=256, intermediate_size=256, **settings))


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (mlp, True),
        (lambda: mlp(hidden_act="gelu"), False),
        (lambda: mlp(mlp_bias=True), False),
        (lambda: mlp(ClampedMLP), False),
        (lambda: LlamaRMSNorm(256), True),
        (lambda: OffsetRMSNorm(256), False),
    ],
)
def test_only_layers_that_compute_what_we_assume_are_fused(make, is_fused):
    assert ("forward" in vars(tuned(make()))) == is_fused


def tuned(layer):
    tune_for_cpu(layer := copy.deepcopy(layer))
    return layer
