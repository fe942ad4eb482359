"""The algorithm's side of the LearnerGroup."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
import safetensors.torch
import torch

from rllib_llm.algorithms.learner import CHUNK_BYTES, StateKind, TextLearner
from rllib_llm.modeling.export import export_model
from rllib_llm.storage import Folder
from rllib_llm.training.balancing import balance
from rllib_llm.training.samples import Sample
from rllib_llm.training.update import UpdateReport, UpdateRequest

T = TypeVar("T")
KINDS: tuple[StateKind, ...] = ("weights", "optimizer")


class Learners:
    def __init__(self, group: Any):
        self._group = group
        self.count = max(group.config.num_learners, 1)
        self.local: TextLearner | None = self.each(lambda it: it)[0] if group.is_local else None
        self.info = self.each(lambda learner: learner.info())[0]

    def each(self, function: Callable[[TextLearner], T]) -> list[T]:
        """Results in the order of the learners' ranks."""
        results = list(self._group.foreach_learner(lambda it: (it.rank, function(it))))
        for result in results:
            if not result.ok:
                raise result.get()
        if len(results) < self.count:
            raise RuntimeError("A learner has failed. Resume from the last checkpoint.")
        return [value for _, value in sorted((r.get() for r in results), key=lambda pair: pair[0])]

    def annotate(
        self, samples: Sequence[Sample], names: Sequence[str], temperature: float, budget: int
    ) -> None:
        if self.local:
            self.local.annotate(samples, names, temperature, budget)
            return
        shards = balance(samples, self.count)
        references = [ray.put(shard) for shard in shards]
        results = self.each(
            lambda it: it.annotate(ray.get(references[it.rank]), names, temperature, budget)
        )
        for shard, annotations in zip(shards, results, strict=True):
            for sample, per_token in zip(shard, annotations, strict=True):
                sample.per_token = per_token

    def update(self, requests: list[UpdateRequest]) -> list[UpdateReport]:
        return list(self._group.update(batches=requests))

    def read_state(self, kind: StateKind) -> Iterator[bytes]:
        """Safetensors files of bounded size, one at a time."""
        for names in self.each(lambda it: it.chunk_names(kind))[0]:
            content = self.each(lambda it, names=names: it.read_chunk(kind, names))[0]  # type: ignore[misc]
            assert content is not None
            yield content

    def load(self, state: Mapping[StateKind, Iterable[bytes]]) -> None:
        self.each(lambda it: it.optimizer.clear())
        for kind in KINDS:
            for content in state[kind]:
                self._write(kind, content)

    def _write(self, kind: StateKind, content: bytes) -> None:
        if self.local:
            self.local.write_chunk(kind, content)
        else:
            reference = ray.put(content)
            self.each(lambda it: it.write_chunk(kind, ray.get(reference)))

    def share_weights(self, dtype: torch.dtype | None) -> list[ray.ObjectRef]:
        """Chunks in Ray's object store, which reach the runners without passing through here."""
        return self.each(lambda it: _put_weights(it, dtype))[0]

    def export(self, folder: Folder, merge_lora: bool) -> None:
        """The first learner does the work, since this process may be too small for the model."""
        if self.local and folder.is_local:
            chunks = map(safetensors.torch.load, self.read_state("weights"))
            export_model(self.local.policy.spec, chunks, Path(folder.path), merge_lora)
            return
        files = self.each(lambda it: _put_export(it, merge_lora))[0]
        folder.filesystem.create_dir(folder.path)
        for name, pieces in files.items():
            with folder.filesystem.open_output_stream(folder.path_of(name)) as stream:
                for piece in pieces:
                    stream.write(ray.get(piece))


def _put_weights(learner: TextLearner, dtype: torch.dtype | None) -> list[ray.ObjectRef]:
    chunks = (learner.read_chunk("weights", n, dtype) for n in learner.chunk_names("weights"))
    return [ray.put(chunk) for chunk in chunks if chunk is not None]


def _put_export(learner: TextLearner, merge_lora: bool) -> dict[str, list[ray.ObjectRef]]:
    references = _put_weights(learner, None)
    if learner.rank:
        return {}
    folder, files = Path(tempfile.mkdtemp()), {}
    try:
        chunks = (safetensors.torch.load(ray.get(reference)) for reference in references)
        export_model(learner.policy.spec, chunks, folder, merge_lora)
        for path in filter(Path.is_file, folder.iterdir()):
            with path.open("rb") as file:
                files[path.name] = list(map(ray.put, iter(lambda: file.read(CHUNK_BYTES), b"")))
    finally:
        shutil.rmtree(folder)
    return files
