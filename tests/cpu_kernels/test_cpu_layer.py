"""The decoder layer in C against transformers' own."""

import contextlib
import copy

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModel

from rllib_llm.cpu_kernels import CpuKernels, products
from rllib_llm.cpu_kernels.products import FEW_ROWS
from rllib_llm.cpu_kernels.tuning import tune_for_cpu
from rllib_llm.modeling.attention import IMPLEMENTATION

# No width is a multiple of a vector's.
SIZES = {"hidden_size": 132, "intermediate_size": 501, "head_dim": 22, "vocab_size": 64}
COUNTS = {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 1}
LORA = {"r": 11, "lora_alpha": 5, "target_modules": "all-linear"}
SOME_LORA = {"r": 2, "target_modules": ["k_proj", "up_proj"], "bias": "all", "lora_dropout": 0.5}


def stock_and_tuned(family, lora=None, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | COUNTS | settings)
    stock = AutoModel.from_config(config, attn_implementation=IMPLEMENTATION)
    if lora:
        peft.inject_adapter_in_model(peft.LoraConfig(**lora), stock)
    stock.eval()
    for weight in stock.parameters():  # biases start at 0 and norms at 1, which would hide a fault
        weight.data.normal_(std=0.1 if weight.ndim == 2 else 1)
    tune_for_cpu(tuned := copy.deepcopy(stock))
    return stock, tuned


def outputs_of(model, rows):
    def attend(query, key, value, options):
        attention = torch.nn.functional.scaled_dot_product_attention
        mask = torch.ones(rows, rows, dtype=bool).tril().triu(1 - (options.window or rows))
        return attention(query, key, value, mask, scale=options.scale, enable_gqa=True)

    ids = torch.arange(rows)[None] % 64
    return model(ids, use_cache=False, tree_attention=attend).last_hidden_state


@pytest.fixture
def calls(each_vector_width, monkeypatch):
    built, names, run = each_vector_width, [], each_vector_width.run
    monkeypatch.setattr(built, "run", lambda name, *rest: names.append(name) or run(name, *rest))
    return names


@pytest.mark.parametrize(
    ("family", "settings", "is_fused"),
    [
        ("llama", {}, True),
        ("qwen2", {}, True),
        ("qwen3", {"head_dim": 40}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        ("llama", {"lora": LORA}, True),
        ("qwen2", {"lora": SOME_LORA}, True),
        ("llama", {"lora": LORA | {"use_dora": True}}, False),
        ("qwen2", {"lora": SOME_LORA | {"target_modules": ["k_proj"], "lora_bias": True}}, False),
        ("olmo", {"clip_qkv": 8.0}, False),
    ],
)
@torch.no_grad()
def test_a_layer_gives_the_same_outputs_fused_or_not(family, settings, is_fused, calls):
    stock, tuned = stock_and_tuned(family, **settings)
    for rows in (1, 7, 17, FEW_ROWS, FEW_ROWS + 1):
        calls.clear()
        found, expected = outputs_of(tuned, rows), outputs_of(stock, rows)
        torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-5)
        assert ("after_attention" in calls) == (is_fused and rows <= FEW_ROWS)
        assert ("gate" in calls) == (is_fused and rows > FEW_ROWS)


def enlarge_gates(model):
    model.layers[0].mlp.gate_proj.weight.mul_(200)


def replace_a_weight(model):
    layer = model.layers[0].self_attn.v_proj
    layer.weight = torch.nn.Parameter(layer.weight.flip(0).T.contiguous().T)


def add_a_hook(model):
    model.layers[0].self_attn.k_proj.register_forward_hook(lambda _, __, output: -output)


def wrap_a_product(model):
    mlp = model.layers[0].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())


def swap_the_activation(model):
    model.layers[0].mlp.act_fn = torch.nn.GELU()


def swap_a_norm(model):
    model.layers[0].post_attention_layernorm = torch.nn.LayerNorm(SIZES["hidden_size"])


def wrap_the_mlp(model):
    model.layers[0].mlp = torch.nn.Sequential(model.layers[0].mlp, torch.nn.Tanh())


def patch_a_forward(model):
    model.layers[0].mlp.forward = torch.tanh


@pytest.mark.parametrize(
    "change",
    [
        enlarge_gates,
        replace_a_weight,
        add_a_hook,
        wrap_a_product,
        swap_the_activation,
        swap_a_norm,
        wrap_the_mlp,
        patch_a_forward,
        torch.nn.Module.double,
    ],
)
@torch.no_grad()
def test_a_fused_layer_follows_later_changes(change, calls):
    stock, tuned = stock_and_tuned("llama")
    assert "after_attention" in calls
    for model in (stock, copied := copy.deepcopy(tuned)):
        change(model)
    torch.testing.assert_close(outputs_of(copied, 5), outputs_of(stock, 5), atol=5e-5, rtol=1e-5)


@torch.no_grad()
def test_a_copy_stays_fused(calls):
    copied = copy.deepcopy(stock_and_tuned("llama")[1])
    calls.clear()
    outputs_of(copied, 5)
    assert "after_attention" in calls


@torch.no_grad()
def test_a_hook_on_every_module_is_obeyed(calls):
    def negate_products(module, _, output):
        return -output if isinstance(module, torch.nn.Linear) else output

    stock, tuned = stock_and_tuned("llama")
    with torch.nn.modules.module.register_module_forward_hook(negate_products):
        torch.testing.assert_close(outputs_of(tuned, 5), outputs_of(stock, 5), atol=5e-5, rtol=1e-5)


@torch.no_grad()
def test_another_activation_is_noticed_in_a_layer_that_starts_as_the_identity(calls):
    stock, _ = stock_and_tuned("llama", hidden_act="gelu")
    tuned = copy.deepcopy(stock)
    tuned.layers[0].mlp.down_proj.weight.zero_()
    tune_for_cpu(tuned)
    tuned.load_state_dict(stock.state_dict())
    torch.testing.assert_close(outputs_of(tuned, 5), outputs_of(stock, 5), atol=5e-5, rtol=1e-5)


@torch.no_grad()
def test_a_weight_of_the_wrong_shape_is_an_error(calls):
    _, tuned = stock_and_tuned("llama")
    layer = tuned.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight[:4])
    with pytest.raises(RuntimeError, match="size"):
        outputs_of(tuned, 5)


@pytest.mark.parametrize("name", ["gate_proj", "up_proj"])
@torch.no_grad()
def test_a_weight_that_is_not_a_number_shows_in_the_output(name, calls):
    _, tuned = stock_and_tuned("llama")
    getattr(tuned.layers[0].mlp, name).weight[3, 3] = torch.nan
    calls.clear()
    assert outputs_of(tuned, 5).isnan().all()
    assert "after_attention" in calls


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.merge(),
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.scale_layer(3),
        lambda layer: layer.train(),
        lambda layer: layer.lora_A["default"].register_forward_hook(lambda *given: -given[2]),
    ],
    ids=["merged", "disabled", "scaled", "dropout", "hook"],
)
@torch.no_grad()
def test_a_fused_layer_follows_its_adapter(change, calls):
    found = []
    for model in stock_and_tuned("llama", lora=SOME_LORA):
        with CpuKernels.layers_unchanged():
            before = outputs_of(model, 5)
        change(model.layers[0].mlp.up_proj)
        torch.manual_seed(0)
        with CpuKernels.layers_unchanged():
            found.append([before, outputs_of(model, 5)])
    torch.testing.assert_close(found[1], found[0], atol=5e-5, rtol=1e-5)


@torch.no_grad()
def test_sampling_sees_new_values_of_an_adapter_and_leaves_the_base_as_it_is(calls):
    stock, tuned = stock_and_tuned("llama", lora=LORA)
    with CpuKernels.layers_unchanged():
        outputs_of(tuned, 5)
        for model in (stock, tuned):
            model.layers[0].mlp.up_proj.lora_B["default"].weight.neg_()
        calls.clear()
        torch.testing.assert_close(outputs_of(tuned, 5), outputs_of(stock, 5), atol=5e-5, rtol=1e-5)
    assert "after_attention" in calls
    torch.testing.assert_close(tuned.state_dict(), stock.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"lora": LORA}),
        ("qwen2", {"lora": SOME_LORA}),
    ],
)
def test_a_fused_layer_has_the_gradients_of_the_stock_one(family, settings, calls, monkeypatch):
    models = stock_and_tuned(family, **settings)
    for rows, as_on_intel, adding in [
        (1, False, contextlib.nullcontext),
        (FEW_ROWS + 3, False, CpuKernels.accumulating_in_place),
        (FEW_ROWS + 3, True, contextlib.nullcontext),
    ]:
        monkeypatch.setattr(products, "PREFERS_MKL", as_on_intel)
        calls.clear()
        for model in models:
            with adding():  # Each pass adds to the gradients of those before it.
                outputs_of(model, rows).sin().mean(1).sum().backward()
        expected, found = ([weight.grad for weight in model.parameters()] for model in models)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
        assert "gate_gradients" in calls and ("project" in calls) != as_on_intel


def test_a_weight_that_a_layer_uses_twice_gets_both_gradients(calls):
    models = stock_and_tuned("llama")
    for model in models:
        model.layers[0].mlp.up_proj.weight = model.layers[0].mlp.gate_proj.weight
        outputs_of(model, 5).sin().sum().backward()
    expected, found = ([weight.grad for weight in model.parameters()] for model in models)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
