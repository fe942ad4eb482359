"""Exports of checkpoints in each layout. tests/parity covers the families and the log-probs."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rllib_llm.cli.main import main
from rllib_llm.errors import CheckpointError
from rllib_llm.modeling.loading import load_model
from tests.algorithms.helpers import running
from tests.families import family_folder, save_family
from tests.parity.task import ScoresLastReply
from tests.plain import branching_sequences, plain_outputs, stock_model
from tests.tiny import CHAT_TEMPLATE, save_tiny_model

SEQUENCES = branching_sequences(prompts=1)
TASK = {"env": ScoresLastReply, "reward": None, "num_unique_prompts_per_iter": 1}


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def logprobs_of(algorithm):
    policy = algorithm.env_runner.module.policy
    return policy(policy.pack(SEQUENCES), 1.0).logprobs


def assert_gives(model, logprobs):
    torch.testing.assert_close(plain_outputs(model, SEQUENCES)[0], logprobs, atol=1e-4, rtol=0)


def export_after_a_step(model, folder):
    with running(model, **TASK) as algorithm:
        before = logprobs_of(algorithm)
        algorithm.train()
        after = logprobs_of(algorithm)
        algorithm.export_pretrained(folder)
    assert (after - before).abs().max() > 0.01
    assert_gives(stock_model(folder), after)
    return tensors_in(folder)


def rewrite(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in tensors_in(folder).items()})
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return tensors


def test_each_dtype_from_python_and_from_the_command(tmp_path):
    model = save_family("qwen3_5", tmp_path / "model")
    original = rewrite(model, lambda all: all | {n: all[n].float() for n in all if "A_log" in n})
    with running(model, **TASK, export_dtype="original") as algorithm:
        folder = algorithm.export_pretrained(tmp_path / "python")
        checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    torch.testing.assert_close(tensors_in(folder), original, atol=0, rtol=0)
    for dtype, expected in (
        (None, original),
        ("bf16", original),
        ("fp32", {name: tensor.float() for name, tensor in original.items()}),
    ):
        folder = tmp_path / f"as-{dtype}"
        assert main(["export", checkpoint, str(folder), *["--dtype", dtype] * bool(dtype)]) == 0
        torch.testing.assert_close(tensors_in(folder), expected, atol=0, rtol=0)
        config = transformers.AutoConfig.from_pretrained(folder)
        assert config.dtype == expected["mtp.fc.weight"].dtype
        assert config.text_config.dtype in (None, config.dtype)


def test_bf16_halves_an_fp32_model(tiny_model, tmp_path):
    with running(tiny_model, **TASK, export_dtype="bf16") as algorithm:
        algorithm.export_pretrained(tmp_path)
    halved = {name: tensor.bfloat16() for name, tensor in tensors_in(tiny_model).items()}
    torch.testing.assert_close(tensors_in(tmp_path), halved, atol=0, rtol=0)


def test_shards_with_stacked_experts_and_a_head_whose_experts_are_apart(tmp_path_factory, tmp_path):
    model = Path(shutil.copytree(family_folder("qwen3_5_moe", tmp_path_factory), tmp_path / "m"))
    stock = stock_model(model)
    stock.save_pretrained(tmp_path / "shards", max_shard_size="100KB", save_original_format=False)
    (model / "model.safetensors").unlink()
    for file in (tmp_path / "shards").glob("model*"):
        shutil.copy(file, model)
    save_file(
        {"mtp.layers.0.mlp.experts.0.down_proj.weight": torch.ones(2, 2)}, model / "mtp.safetensors"
    )
    index = json.loads((model / "model.safetensors.index.json").read_text())
    index["weight_map"]["mtp.layers.0.mlp.experts.0.down_proj.weight"] = "mtp.safetensors"
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    exported = export_after_a_step(model, tmp_path / "out")
    assert exported.keys() == index["weight_map"].keys()
    assert any(name.endswith("experts.gate_up_proj") for name in exported)


def test_an_old_pickle_without_the_base_models_prefix(tmp_path):
    model = Path(save_tiny_model(tmp_path / "model", "gpt2"))
    old = {n.removeprefix("transformer."): tensor for n, tensor in tensors_in(model).items()}
    torch.save(old, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert export_after_a_step(model, tmp_path / "out").keys() == old.keys()
    assert not (tmp_path / "out" / "pytorch_model.bin").exists()


def test_a_quantised_checkpoint_is_exported_unpacked(tmp_path):
    model = Path(save_family("gpt_oss", tmp_path / "model"))
    plain = set(tensors_in(model))

    def quantised(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(shape, 122, dtype=torch.uint8)
        return tensors

    rewrite(model, quantised)
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
    (model / "config.json").write_text(json.dumps(config))
    assert export_after_a_step(model, tmp_path / "out").keys() == plain
    assert {weight.dtype for weight in load_model(str(model)).parameters()} == {torch.float32}


def test_the_runs_template_replaces_every_other_and_nothing_else_is_lost(tiny_model, tmp_path):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (model / "additional_chat_templates").mkdir()
    kept = {"LICENSE": "Share it.", "generation_config.json": '{"temperature": 0.5}'}
    templates = {"additional_chat_templates/tool_use.jinja": CHAT_TEMPLATE}
    for name, text in (kept | templates | {"optimizer.pt": "stale"}).items():
        (model / name).write_text(text)
    for template, expected in ((None, kept | templates), ("!" + CHAT_TEMPLATE, kept)):
        with running(model, **TASK, chat_template=template) as algorithm:
            folder = Path(algorithm.export_pretrained(tmp_path / f"out-{bool(template)}"))
        assert {name: (folder / name).read_text() for name in expected} == expected
        assert not (folder / "optimizer.pt").exists()
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == template


def test_a_full_temporary_folder_is_named_and_the_earlier_export_stays(
    tiny_model, tmp_path, monkeypatch
):
    with running(tiny_model, **TASK) as algorithm:
        algorithm.export_pretrained(tmp_path)
        full = functools.partial(Path("/dev/full").open, "wb", 0)
        monkeypatch.setattr(tempfile, "NamedTemporaryFile", lambda dir: full())
        with pytest.raises(CheckpointError, match=r"is full\. Set TMPDIR"):
            algorithm.export_pretrained(tmp_path)
    assert tensors_in(tmp_path).keys() == tensors_in(tiny_model).keys()
