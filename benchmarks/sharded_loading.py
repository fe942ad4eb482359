"""Each process's private memory while four FSDP learners load, save, resume and export a model.

Private memory is what Linux cannot take back: mapped files and Ray's object store are left out.
"""

import argparse
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import torch
from measure import keep_ray_local

from rllib_llm import GRPOConfig
from rllib_llm.algorithms.learner import TextLearner
from rllib_llm.modeling.loading import decoder_layers, empty_model
from rllib_llm.modeling.source import inspect_model
from tests.tiny import save_tiny_model

LEARNERS, MIB = 4, 2**20
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
SHAPE |= {"vocab_size": 16_000, "num_attention_heads": 16, "initializer_range": 0.02}


class Watch:
    """Follows this process's private memory from a thread."""

    def __init__(self) -> None:
        self.restart()
        threading.Thread(target=self._follow, daemon=True).start()

    def restart(self) -> None:
        self.before = self.peak = self.now()

    @staticmethod
    def now() -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) / 1024

    def _follow(self) -> None:
        while True:
            self.peak = max(self.now(), self.peak)
            time.sleep(0.001)


@contextmanager
def phase(name: str, algorithm: Any, driver: Watch) -> Iterator[None]:
    algorithm.learners.each(lambda it: it.watch.restart())
    driver.restart()
    start = time.perf_counter()
    yield
    added = algorithm.learners.each(lambda it: it.watch.peak - it.watch.before)
    print(
        f"{name}: a learner adds at most {max(added):.0f} MiB, and the driver "
        f"{driver.peak - driver.before:.0f}; {time.perf_counter() - start:.0f} s",
        flush=True,
    )


def measure(folder: Path, sharding: str) -> None:
    model = save_tiny_model(folder / "model", **SHAPE)
    empty = empty_model(inspect_model(model).config)
    parts = [*decoder_layers(empty), empty.get_input_embeddings()]
    size, *sizes = (sum(w.nbytes for w in part.parameters()) / MIB for part in [empty, *parts])

    class Watched(TextLearner):
        def build(self) -> None:
            empty_model(inspect_model(model).config)  # The model's code counts as a library.
            self.watch = Watch()
            super().build()

    algorithm = (
        GRPOConfig()
        .policy(model)
        .task(dataset=[{"prompt": "a", "answer": "b"}], reward="exact_match")
        .scale(num_learners=LEARNERS, sharding=sharding, num_env_runners=1)
        .learners(learner_class=Watched)
        .build_algo()
    )
    print(f"The model is {size:.0f} MiB, and its largest layer {max(sizes):.0f}.")
    print(f"A shard and twice that layer are {size / LEARNERS + 2 * max(sizes):.0f} MiB.")
    for libraries, peak in algorithm.learners.each(lambda it: (it.watch.before, it.watch.peak)):
        print(f"loading: {peak - libraries:.0f} MiB above {libraries:.0f} of libraries")
    driver = Watch()
    with phase("saving", algorithm, driver):
        checkpoint = algorithm.save_to_path(folder / "checkpoint")
    with phase("resuming, with a weight sync", algorithm, driver):
        algorithm.restore_from_path(checkpoint)
    with phase("exporting", algorithm, driver):
        algorithm.export_pretrained(folder / "export")
    algorithm.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharding", default="fsdp", help="ddp shows whole models, to compare")
    arguments = parser.parse_args()
    keep_ray_local()
    torch.set_num_threads(1)
    ray.init(num_cpus=8, include_dashboard=False)
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name), arguments.sharding)
