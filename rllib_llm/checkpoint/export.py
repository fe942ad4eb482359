"""Writes trained weights as a folder that `from_pretrained` and vLLM load."""

import errno
import functools
import json
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rllib_llm.checkpoint.format import Checkpoint
from rllib_llm.checkpoint.model_folder import LABEL, MODEL_MARKERS, label_for
from rllib_llm.checkpoint.original_layout import DTYPES, save_like_original
from rllib_llm.checkpoint.renaming import named_for
from rllib_llm.config.settings import DEFAULTS
from rllib_llm.errors import CheckpointError, ConfigError, ModelError, first_line
from rllib_llm.modeling.files import (
    TEMPLATES,
    copy_files,
    files_in_force,
    folder_of,
    is_template,
    split_revision,
)
from rllib_llm.modeling.loading import load_in_pieces
from rllib_llm.modeling.lora import add_lora, base_weights_in
from rllib_llm.modeling.nf4 import round_to_nf4
from rllib_llm.modeling.piecewise import on_disk
from rllib_llm.modeling.source import ModelSpec, inspect_model
from rllib_llm.modeling.text_names import path_of
from rllib_llm.storage import Folder

PIECE_BYTES = 64 * 2**20
_WEIGHTS_FILE = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

Files = Mapping[str, Iterable[bytes]]


def export_checkpoint(
    checkpoint: Checkpoint, folder: Folder, merge_lora: bool, dtype: str | None = None
) -> None:
    """By default in the run's own `export_dtype`."""
    spec = ModelSpec(**checkpoint.manifest["model"])
    dtype = dtype or checkpoint.manifest["config"].get("export_dtype", DEFAULTS["export_dtype"])
    checkpoint = named_for(inspect_model(spec.model_id).config, checkpoint)
    chunks = map(safetensors.torch.load, checkpoint.chunks("weights"))
    with exported_files(spec, chunks, merge_lora, dtype) as files:
        publish_files(files, folder, checkpoint.manifest["counters"])


@contextmanager
def exported_files(
    spec: ModelSpec, weights: Iterable[Mapping[str, Tensor]], merge_lora: bool, dtype: str
) -> Iterator[Files]:
    """Applies chunks of a policy's trainable weights to a fresh copy of the model.

    The copy keeps merging away from the model in training, whose base weights must not drift.
    It lies on the disk, so that the process which exports need not have the memory for it.
    """
    if not merge_lora and not spec.uses_lora:
        raise ConfigError("There is no adapter to export: this run trains all weights.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        try:
            _write_model(spec, weights, merge_lora, dtype, scratch)
        except (OSError, ModelError, safetensors.SafetensorError) as error:
            if os.strerror(errno.ENOSPC) not in str(error):
                raise
            raise CheckpointError(
                f"An export is put together in {scratch.parent}, which is full. "
                "Set TMPDIR to a folder with room for three copies of the model in fp32."
            ) from error
        paths = filter(Path.is_file, scratch.rglob("*"))
        yield {path.relative_to(scratch).as_posix(): _pieces(path) for path in paths}


def publish_files(files: Files, folder: Folder, counters: Mapping[str, Any] | None = None) -> None:
    """Replaces an earlier model in `folder`, and leaves other files alone.

    `counters` are the run's totals at these weights, as a checkpoint's manifest has them.
    """
    try:
        folder.filesystem.create_dir(folder.path)
        for inner in {name.rpartition("/")[0] for name in files} - {""}:
            folder.filesystem.create_dir(folder.path_of(inner))
        for name in sorted(folder.names(), key=lambda name: name not in MODEL_MARKERS):
            # A template that stayed behind would win over one inside tokenizer_config.json.
            if name in (*MODEL_MARKERS, LABEL, *TEMPLATES) or _WEIGHTS_FILE.fullmatch(name):
                folder.delete(name)
        for name in files.keys() - MODEL_MARKERS:
            with folder.filesystem.open_output_stream(folder.path_of(name), None) as stream:
                for piece in files[name]:
                    stream.write(piece)
        if counters:
            folder.write(LABEL, json.dumps(label_for(counters)).encode())
        for name in files.keys() & MODEL_MARKERS:
            folder.write(name, b"".join(files[name]))
    except OSError as error:
        raise CheckpointError(f"Cannot write the model to {folder}: {first_line(error)}") from error


def _write_model(
    spec: ModelSpec,
    weights: Iterable[Mapping[str, Tensor]],
    merge_lora: bool,
    dtype: str,
    folder: Path,
) -> None:
    model = load_in_pieces(spec.model_id, functools.partial(on_disk, folder))
    if spec.quantization and merge_lora:  # The adapter has learned on the rounded weights.
        round_to_nf4(model)
    wrapper = add_lora(model, spec) if spec.uses_lora else None
    parameters = dict(model.named_parameters(prefix="model"))
    with torch.no_grad():
        for chunk in weights:
            for name, weight in chunk.items():
                if not name.startswith("value_head."):
                    parameters[name].copy_(weight)
    _copy_companions(spec, folder)
    if not merge_lora:
        _save_adapter(wrapper, spec, dtype, folder)
    else:
        save_like_original(_merged(wrapper) if wrapper else model, spec.model_id, dtype, folder)


def _copy_companions(spec: ModelSpec, folder: Path) -> None:
    files = files_in_force(spec.model_id, spec.lora_adapter)
    copy_files(
        {n: f for n, f in files.items() if not (spec.chat_template and is_template(n))}, folder
    )
    if spec.chat_template:
        (folder / "chat_template.jinja").write_text(spec.chat_template, encoding="utf-8")


def _save_adapter(wrapper: Any, spec: ModelSpec, dtype: str, folder: Path) -> None:
    carried = base_weights_in(spec.lora_adapter) if spec.lora_adapter else {}
    model = wrapper.get_base_model()
    # peft would drop embeddings that the adapter came with, unless it has wrapped them.
    has_embeddings = any(
        f"{path_of(layer, model)}.weight" in carried and not list(layer.children())
        for layer in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    if split_revision(spec.model_id)[1]:
        wrapper.active_peft_config.revision = folder_of(spec.model_id).name
    wrapper.to(DTYPES.get(dtype, torch.float32))
    wrapper.save_pretrained(folder, save_embedding_layers=has_embeddings or "auto")


def _merged(wrapper: Any) -> Any:
    """A tied head is merged apart from the embeddings, and stays tied only if they still agree."""
    model = wrapper.get_base_model()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    shared = {*head.parameters()} & {*embeddings.parameters()}
    for module in head.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in shared and name == "weight":
                module.weight = torch.nn.Parameter(weight.detach().clone())
    owners = Counter(weight for m in model.modules() for weight in m.parameters(recurse=False))
    try:
        for name, weight in model.named_parameters():
            if owners[weight] > 1 and name.endswith(".base_layer.weight"):
                raise ValueError(f"Several layers share {name.replace('.base_layer', '')}.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
            model = wrapper.merge_and_unload()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise ConfigError(
            f"This adapter cannot be merged: {first_line(error)} "
            "Export it alone, with merge_lora=False or --adapter."
        ) from error
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if shared and torch.equal(head.weight, embeddings.weight):
        head.weight = embeddings.weight
    return model


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")
