"""Every GPU kernel compiles for sm_90 and fits its shared memory, as the package calls it."""

import numpy as np
import pytest
import torch
import triton

from rllib_llm.engines import triton_attention
from rllib_llm.modeling import triton_softmax
from rllib_llm.modeling.attention import AttentionOptions
from rllib_llm.modeling.flex_attention import FlexTreeAttention
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.prefix_tree import PrefixTree
from rllib_llm.modeling.source import ModelSpec
from tests.plain import branching_sequences, gradients, plain_outputs, stock_model
from tests.tiny import save_tiny_model
from tests_cuda import h100

CPU = torch.device("cpu")
# The head size decides the tiles, and so the shared memory.
ATTENTIONS = {
    "qwen2.5": (torch.bfloat16, 6, 128, AttentionOptions(0.09, None, None)),
    "smollm2": (torch.bfloat16, 3, 64, AttentionOptions(0.125, None, None)),
    "gemma2": (torch.bfloat16, 2, 256, AttentionOptions(0.06, 100, 2.0)),
    "phi3": (torch.bfloat16, 1, 96, AttentionOptions(0.1, 100, None)),
    "fp32": (torch.float32, 6, 128, AttentionOptions(0.09, None, None)),
}
each_attention = pytest.mark.parametrize(
    ("dtype", "group", "size", "options"), ATTENTIONS.values(), ids=ATTENTIONS
)


@pytest.fixture
def loaded():
    """The kernels that have reached the GPU."""
    return h100.install_driver().loaded


def flex_kernels(loaded):
    return [name for name in loaded if name.startswith("triton_tem_") and "flex" in name]


def is_near(found, expected, tolerance):
    return (found.float() - expected.float()).norm() < tolerance * expected.float().norm()


def assert_agree(found, expected, tensors, options):
    results = []
    for attention in (found, expected):
        output = attention(*tensors, options)
        results.append([output, *torch.autograd.grad(output.square().sum(), tensors)])
    assert all(is_near(*pair, 0.02) for pair in zip(*results, strict=True))


@each_attention
def test_tree_attention_compiles_once_for_all_lengths(loaded, dtype, group, size, options):
    torch.manual_seed(0)
    with h100.compiling_for_it():
        for shared in (400, 558):  # The second fills its last tile.
            tree = PrefixTree.of([np.r_[:shared, [branch] * 70] for branch in range(3)])
            tensors = [
                torch.randn(heads, len(tree), size, dtype=dtype, requires_grad=True)
                for heads in (2 * group, 2, 2)
            ]
            flex = FlexTreeAttention(tree, CPU)
            assert_agree(flex.attend, flex.blockwise, tensors, options)
    assert ["backward" in name for name in flex_kernels(loaded)] == [False, True]


def test_attention_after_a_trunk_compiles_once_for_all_lengths(loaded):
    dtype, group, size, options = ATTENTIONS["qwen2.5"]
    torch.manual_seed(0)
    with h100.compiling_for_it():
        for shared in (400, 777):
            tree = PrefixTree.of([np.r_[:shared, [branch] * (shared // 5)] for branch in range(3)])
            tensors = [
                torch.randn(heads, length, size, dtype=dtype, requires_grad=True)
                for heads, length in [(2 * group, len(tree) - shared), *2 * [(2, len(tree))]]
            ]
            flex = FlexTreeAttention(tree, CPU, start=shared)
            assert_agree(flex.attend, flex.blockwise, tensors, options)
    assert ["backward" in name for name in flex_kernels(loaded)] == [False, True]


GEMMA = {"head_dim": 64, "sliding_window": 100, "attn_logit_softcapping": 3.0}


@pytest.mark.parametrize(
    ("architecture", "settings", "options", "kinds_of_layer"),
    [
        ("qwen2", {}, {}, 1),
        ("gemma2", GEMMA, {"activation_checkpointing": True}, 2),
    ],
    ids=["qwen2", "gemma2-checkpointed"],
)
def test_a_decoder_layer_compiles_once_for_all_layers_and_lengths(
    loaded, tmp_path, architecture, settings, options, kinds_of_layer
):
    sizes = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 3}
    folder = save_tiny_model(tmp_path, architecture, initializer_range=0.03, **sizes, **settings)
    spec = ModelSpec(folder, precision="bf16", compile_layers=True, **options)
    policy, stock = load_policy(spec), stock_model(folder)
    with h100.compiling_for_it():
        for seed in (0, 1):
            sequences = branching_sequences(seed, header=200 + 100 * seed, longest=80)
            batch = policy.pack(sequences)
            tree = PrefixTree.of([sequence.token_ids[:-1] for sequence in sequences])
            window = settings.get("sliding_window")
            batch.model_inputs["tree_attention"] = FlexTreeAttention(tree, CPU, window)
            policy(batch, 1.0).logprobs.mean().backward()
            plain_outputs(stock, sequences)[0].mean().backward()
    found = gradients(policy.model)
    assert all(is_near(found[name], each, 0.1) for name, each in gradients(stock).items())
    backward = ["backward" in name for name in flex_kernels(loaded)]
    assert backward.count(False) == backward.count(True) == kinds_of_layer


@each_attention
def test_the_decoding_kernels_compile(loaded, dtype, group, size, options):
    query, cache = torch.empty(2 * group, 16, size), torch.empty(2, 900, size)
    table, rows = torch.zeros(17, 300, dtype=torch.int32), torch.arange(16)
    triton_attention._join_splits.device_caches.clear()
    triton_attention.attend(
        *(t.to(dtype) for t in (query, cache, cache)), table, rows, rows, options
    )
    assert loaded == ["_attend_to_split", "_join_splits"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("words", [151_936, 50_257])
def test_the_softmax_kernels_compile(loaded, dtype, words):
    logits = torch.empty(3, words, dtype=dtype)
    log_total, entropy = triton_softmax.row_statistics(logits, 0.7)
    triton_softmax.softmax_gradient(logits, 0.7, log_total, entropy, entropy)
    assert loaded == ["_statistics", "_gradient"]


def test_a_kernel_that_needs_too_much_shared_memory_is_refused(loaded, monkeypatch):
    monkeypatch.setattr(triton_attention, "TILE_BYTES", 2**17)
    query, cache = torch.empty(2, 16, 512).bfloat16(), torch.empty(2, 900, 512).bfloat16()
    table, rows = torch.zeros(17, 300, dtype=torch.int32), torch.arange(16)
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        triton_attention.attend(
            query, cache, cache, table, rows, rows, AttentionOptions(1.0, None, None)
        )
