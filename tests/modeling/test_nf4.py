"""A packed policy, against the stock model with rounded weights."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from rllib_llm.engines.choice import torch_engine
from rllib_llm.errors import ModelError
from rllib_llm.modeling.loading import load_policy
from rllib_llm.modeling.low_bit import bitsandbytes
from rllib_llm.modeling.nf4 import count_packed, count_weights
from rllib_llm.modeling.source import ModelSpec
from rllib_llm.training.budget import weight_bytes
from rllib_llm.training.flops import FlopCounter
from tests.architectures import save_architecture
from tests.engines.test_engines import generate, requests_for
from tests.gpu.helpers import gap_to_the_learner
from tests.plain import branching_sequences, gradients, plain_outputs, stock_model

NF4 = {"lora_rank": 2, "quantization": "nf4"}


def rounded_model(folder):
    """Each block of 32 is scaled by its largest value, and goes to the nearest of nf4's levels."""
    model, levels = stock_model(folder), bitsandbytes().functional.get_4bit_type("nf4", "cpu")
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            matrix = (
                layer.weight.data.T if type(layer) is transformers.Conv1D else layer.weight.data
            )
            blocks = matrix.reshape(-1, 32)
            scales = blocks.abs().amax(1, keepdim=True)
            nearest = torch.bucketize(blocks * (1 / scales), (levels[1:] + levels[:-1]) / 2)
            matrix.copy_((levels[nearest] * scales).view_as(matrix))
    return model


def assert_equals_peft_on_rounded_weights(policy, folder, tolerance):
    stock = rounded_model(folder)
    peft.inject_adapter_in_model(policy.model.peft_config["default"], stock)
    torch.manual_seed(0)
    for name, weight in policy.trainable_weights().items():
        twin = stock.get_parameter(name.removeprefix("model."))
        weight.data.copy_(twin.data.normal_(std=0.03))
    sequences = branching_sequences()
    found = policy(policy.pack(sequences), 1.0).logprobs
    expected = plain_outputs(stock, sequences)[0]
    assert (found.cpu() - expected).abs().mean() < tolerance
    found.mean().backward()
    expected.mean().backward()
    ours, theirs = gradients(policy.model), gradients(stock)
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert (ours[name].cpu() - gradient).norm() < 10 * tolerance * gradient.norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wide_llama", {}),
        ("qwen2", {"cpu_kernels": False, "activation_checkpointing": True}),
        ("qwen2", {"precision": "bf16", "prefix_tree": False}),
        ("gpt2", {}),
    ],
)
def test_learner_and_sampler_compute_with_the_rounded_weights(tmp_path_factory, name, options):
    folder = save_architecture(name, tmp_path_factory)
    policy = load_policy(ModelSpec(folder, **NF4, **options))
    tolerance = 0.01 if "precision" in options else 1e-5
    assert policy.uses_tree == options.get("prefix_tree", True)
    assert_equals_peft_on_rounded_weights(policy, folder, tolerance)
    requests = generate(torch_engine(policy), requests_for(samples=2, max_tokens=5))
    assert gap_to_the_learner(policy, requests) < tolerance


def test_it_counts_as_the_same_model_and_keeps_no_matrix(tmp_path_factory):
    folder = save_architecture("wide_llama", tmp_path_factory)
    packed, plain = (load_policy(ModelSpec(folder, **o)) for o in (NF4, {"lora_rank": 2}))
    batch, kept = packed.pack(branching_sequences()), []
    assert count_weights(packed) == sum(weight.numel() for weight in plain.parameters())
    assert FlopCounter(packed).count(batch, True) == FlopCounter(plain).count(batch, True)
    assert count_packed(packed) > 0.9 * count_weights(packed)
    assert weight_bytes(plain) - weight_bytes(packed) == (4 - 5 / 8) * count_packed(packed)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        packed(batch, 1.0)
    assert kept and not {(256, 256), (256, 272), (272, 256)} & set(kept)


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_other_files_give_the_same_weights(tiny_model, tmp_path, form):
    model = stock_model(tiny_model)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    if form == "pickle":
        for file in tmp_path.glob("model*"):
            file.unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    found, expected = (load_policy(ModelSpec(str(f), **NF4)) for f in (tmp_path, tiny_model))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_what_cannot_be_packed_is_refused(tiny_model, tmp_path, tmp_path_factory):
    def refused(folder, message, **options):
        with pytest.raises(ModelError, match=message):
            load_policy(ModelSpec(str(folder), **NF4 | options))

    refused(save_architecture("qwen3_moe", tmp_path_factory), "stacked experts")

    for options in ({"init_lora_weights": "pissa"}, {"modules_to_save": ["down_proj"]}):
        wrapper = peft.get_peft_model(stock_model(tiny_model), peft.LoraConfig(r=2, **options))
        wrapper.save_pretrained(adapter := str(tmp_path / "adapter"))
        refused(tiny_model, "quantization has packed", lora_rank=0, lora_adapter=adapter)

    copy = Path(shutil.copytree(tiny_model, tmp_path / "copy"))
    tensors = safetensors.torch.load_file(Path(tiny_model, "model.safetensors"))
    name = "model.layers.1.mlp.up_proj.weight"
    safetensors.torch.save_file(tensors | {name: tensors[name][:8]}, copy / "model.safetensors")
    refused(copy, "no matrix of 64 x 32 for model.layers.1.mlp.up_proj")

    settings = json.loads((copy / "config.json").read_text())
    for packing, message, quantization in (
        ({"quant_method": "fp8"}, "quantised already", "nf4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "set quantization: nf4", None),
    ):
        (copy / "config.json").write_text(json.dumps(settings | {"quantization_config": packing}))
        refused(copy, message, quantization=quantization)
