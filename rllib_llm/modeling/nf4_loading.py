"""Loads a model into 4 bits one matrix at a time, so that it is never whole in more."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from rllib_llm.errors import ModelError
from rllib_llm.modeling.files import pretrained
from rllib_llm.modeling.lora import expert_stacks
from rllib_llm.modeling.low_bit import bitsandbytes, require_bitsandbytes
from rllib_llm.modeling.nf4 import BLOCK, Nf4Conv1D, Nf4Linear, Nf4Matrix, layers_to_pack

_METHOD = "rllib_llm_nf4"


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    """transformers' own has no setting for the size of a block."""

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        super()._process_model_before_weight_loading(model, **options)
        for weight in model.parameters():
            if isinstance(weight, bitsandbytes().nn.Params4bit):
                weight.blocksize = BLOCK


def load_in_nf4(model_id: str, empty: Any, **options: Any) -> Any:
    """Onto the CPU. `empty` is the model without weights, and `options` go to `from_pretrained`."""
    check_packable(model_id, empty)
    require_bitsandbytes("quantization: nf4")
    linear_4bit, layers = bitsandbytes().nn.Linear4bit, layers_to_pack(empty)
    others = [path for path, _ in empty.named_modules() if path and path not in layers]
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=[f"{re.escape(path)}$" for path in others],
    )
    packing.quant_method = _METHOD
    options |= {"config": empty.config, "device_map": {"": "cpu"}, "quantization_config": packing}
    with ExitStack() as files:
        if tensors := _unread_tensors(model_id, files):
            model = type(empty).from_pretrained(None, state_dict=tensors, **options)
        else:
            model = pretrained(type(empty).from_pretrained, model_id, **options)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, linear_4bit):
            model.set_submodule(path, _as_ours(path, layer, isinstance(layers[path], Conv1D)))
    # From here on transformers and peft are to treat it as any other model.
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False
    return model


def check_packable(model_id: str, empty: Any) -> None:
    configs = empty.config, empty.config.get_text_config()
    if any(getattr(config, "quantization_config", None) for config in configs):
        raise ModelError(
            f"{model_id!r} is quantised already, and quantization: nf4 packs a model as it loads. "
            "Give the model that it was made from."
        )
    if expert_stacks(empty):
        raise ModelError(
            f"quantization: nf4 cannot pack the stacked experts of {model_id!r}, which hold most "
            "of its weights. Remove it, or choose a dense model."
        )


def _unread_tensors(model_id: str, files: ExitStack) -> dict[str, Any]:
    """Empty unless the model is in safetensors files.

    transformers would map the files, and each page would stay resident until it had read them all.
    """
    tensors: dict[str, Any] = {}
    for path in _safetensors_files(model_id):
        file = files.enter_context(safetensors.safe_open(path, "pt", backend="pread"))
        tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return tensors


def _safetensors_files(model_id: str) -> list[str]:
    def fetched(name: str) -> list[str]:
        try:
            return [path] if (path := pretrained(cached_file, model_id, filename=name)) else []
        except OSError:
            return []

    if (single := fetched(SAFE_WEIGHTS_NAME)) or not (index := fetched(SAFE_WEIGHTS_INDEX_NAME)):
        return single
    shards = sorted(set(json.loads(Path(index[0]).read_bytes())["weight_map"].values()))
    return [pretrained(cached_file, model_id, filename=name) for name in shards]


def _as_ours(path: str, layer: Any, is_transposed: bool) -> Nf4Linear | Nf4Conv1D:
    state = getattr(layer.weight, "quant_state", None)
    shape = layer.out_features, layer.in_features
    if state is None or state.shape != shape:  # transformers checks no shape that it quantises.
        raise ValueError(f"Its files have no matrix of {shape[0]} x {shape[1]} for {path}.")
    matrix = Nf4Matrix(layer.weight.data, state.absmax, state.shape)
    return (Nf4Conv1D if is_transposed else Nf4Linear)(matrix, layer.bias)
