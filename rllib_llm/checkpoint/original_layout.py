"""Writes a model's weights as its original checkpoint has them: the same names, and all of them."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rllib_llm.errors import CheckpointError
from rllib_llm.modeling.files import CONFIG, folder_of, stored_shards
from rllib_llm.modeling.loading import empty_model
from rllib_llm.modeling.piecewise import on_disk

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_PLAIN_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Tensors = dict[str, Tensor]


def save_like_original(model: Any, model_id: str, dtype: str, folder: Path) -> None:
    """`model` was loaded from `model_id`. Tensors that it did not load are copied from there."""
    if getattr(model, "is_quantized", False):  # Only its quantiser knows how to pack it.
        model.save_pretrained(folder)
        return
    shards = stored_shards(model_id) or [{}]
    stored = {name: tensor for shard in shards for name, tensor in shard.items()}
    config = json.loads((folder_of(model_id) / CONFIG).read_text())
    is_quantised = bool(config.get("quantization_config"))
    weights = _under_stored_names(model, stored, is_quantised, folder)
    added = {name: weight for name, weight in weights.items() if name not in stored}
    # The scales and blocks of a quantised weight go, since transformers has unpacked it.
    unpacked = {_owner_of(name) for name in weights} if is_quantised else set()
    usual = _usual_dtype(stored)

    def converted(name: str, tensor: Tensor) -> Tensor:
        before = stored.get(name, tensor).dtype
        if tensor.dtype not in _PLAIN_FLOATS:
            return tensor
        if name not in stored or before not in _PLAIN_FLOATS:
            before = usual
        is_kept_precise = before == torch.float32 != usual
        return tensor.to(before if is_kept_precise else DTYPES.get(dtype, before))

    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    for number, shard in enumerate([*shards[:-1], shards[-1] | added], 1):
        names = [name for name in shard if name in weights or _owner_of(name) not in unpacked]
        tensors = _unshared(((n, converted(n, weights.get(n, shard[n]))) for n in names), folder)
        part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        file = folder / f"model{part}.safetensors"
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
        index["weight_map"] |= dict.fromkeys(tensors, file.name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        _write_json(index, folder / "model.safetensors.index.json")

    config["dtype"] = None
    _describe_weights(config, str(DTYPES.get(dtype, usual)).removeprefix("torch."))
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        # Some families tie unless they are told not to.
        config["tie_word_embeddings"] = False
        config.get("text_config", config)["tie_word_embeddings"] = False
    _write_json(config, folder / CONFIG)


def _under_stored_names(model: Any, stored: Tensors, is_quantised: bool, folder: Path) -> Tensors:
    """transformers renames, stacks and transposes as it loads. This undoes all that."""
    state = model.state_dict()
    # A model that was not loaded has only its family's conversions, and none that quantises.
    layout = empty_model(model.config) if is_quantised else model
    weights = _reverted(layout, state, stored, folder)
    # A conversion may have applied to only a part of the file, such as a head that is not loaded.
    if unconverted := {n: state[n] for n in (state.keys() & stored.keys()) - weights.keys()}:
        state = {name: tensor for name, tensor in state.items() if name not in unconverted}
        weights = _reverted(layout, state, stored, folder) | unconverted
    repeated = set(dict(model.named_parameters(remove_duplicate=False)))
    repeated -= set(dict(model.named_parameters()))
    tied = _reverted(
        layout, {name: state[name] for name in repeated & state.keys()}, stored, folder
    )
    return {name: weight for name, weight in weights.items() if name in stored or name not in tied}


def _reverted(model: Any, state: Tensors, stored: Tensors, folder: Path) -> Tensors:
    """One layer at a time, since a conversion may copy every weight that it is given."""
    weights = {}
    for _, names in itertools.groupby(state, lambda name: re.findall(r"\.\d+\.", name)[:1]):
        for name, weight in revert_weight_conversion(model, {n: state[n] for n in names}).items():
            is_new = weight.ndim > 1 and not weight.untyped_storage().filename
            weights[name] = on_disk(folder, weight) if is_new else weight
    if sum(map(torch.numel, weights.values())) < sum(map(torch.numel, state.values())):
        raise CheckpointError(
            f"transformers cannot write all weights of {model.name_or_path!r} under their "
            "original names. The run's checkpoints hold them."
        )
    prefix = f"{model.base_model_prefix}."  # Old checkpoints leave it out.
    return {
        short if name not in stored and (short := name.removeprefix(prefix)) in stored else name: w
        for name, w in weights.items()
    }


def _owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def _usual_dtype(stored: Tensors) -> torch.dtype:
    sizes = Counter[torch.dtype]()
    for tensor in stored.values():
        sizes[tensor.dtype] += tensor.numel()
    return max(_PLAIN_FLOATS, key=lambda dtype: sizes[dtype])


def _unshared(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> Tensors:
    """safetensors refuses tensors that share memory. The copies go to the disk, one by one."""
    unshared, seen = {}, set()
    for name, tensor in tensors:
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
        is_ready = is_whole and storage.filename and storage.data_ptr() not in seen
        unshared[name] = tensor if is_ready else on_disk(folder, tensor)
        seen.add(unshared[name].data_ptr())
    return unshared


def _describe_weights(config: dict[str, Any], dtype: str) -> None:
    """In the config and in those inside it."""
    for key in ("quantization_config", "transformers_weights"):
        config.pop(key, None)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif isinstance(value, dict):
            _describe_weights(value, dtype)


def _write_json(content: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
