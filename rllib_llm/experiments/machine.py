"""The machine that `check` judges a run for: this one, or one that the user describes."""

import re
from dataclasses import dataclass
from typing import Self

import torch

from rllib_llm.errors import ConfigError, did_you_mean

# In GB, from the makers' data sheets. Some cards have a few per cent more than that says.
GPU_SIZES = {
    **{"T4": 16, "L4": 24, "A10": 24, "A10G": 24, "L40": 48, "L40S": 48, "A6000": 48},
    **{"RTX3090": 24, "RTX4090": 24, "RTX5090": 32, "A100-40GB": 40, "A100-80GB": 80},
    **{"H100": 80, "H800": 80, "H20": 96, "H200": 141, "B200": 180, "MI300X": 192},
}
USUAL_GPU, USUAL_GPUS_PER_NODE = "H100", 8
_UNITS = {"MB": 10**6, "GB": 10**9, "TB": 10**12, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}


@dataclass(frozen=True)
class Machine:
    """One node. A cluster is taken to be several alike."""

    gpu_name: str
    gpu_bytes: float
    gpus_per_node: int
    host_bytes: float | None = None
    """None unless the user has named it."""

    @classmethod
    def described(
        cls, device: str | None = None, gpus_per_node: int | None = None, host: str | None = None
    ) -> Self:
        """What is not given is this machine's. Without a GPU here, it is a usual node's."""
        if gpus_per_node is not None and gpus_per_node < 1:
            raise ConfigError(f"--gpus-per-node is {gpus_per_node}, but must be at least 1.")
        host_bytes = None if host is None else _size_of(host)
        if host is not None and not host_bytes:
            raise ConfigError(f"--host-memory is {host!r}, but must be a size such as 512GB.")
        if device is None and torch.cuda.is_available():
            here = torch.cuda.get_device_properties(0)
            count = gpus_per_node or torch.cuda.device_count()
            return cls(here.name, here.total_memory, count, host_bytes)
        name = USUAL_GPU if device is None else device
        return cls(name, _gpu_bytes(name), gpus_per_node or USUAL_GPUS_PER_NODE, host_bytes)


def _gpu_bytes(device: str) -> float:
    name = device.upper().replace(" ", "")
    if size := GPU_SIZES.get(name, 0) * _UNITS["GB"] or _size_of(name):
        return size
    raise ConfigError(
        f"--device is {device!r}.{did_you_mean(name, GPU_SIZES)} Give a GPU's memory, such as "
        f"80GB or 22.5GiB, or one of {', '.join(GPU_SIZES)}."
    )


def _size_of(text: str) -> float:
    """0 if it is none."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([A-Z]+)", text.strip().upper())
    return float(found[1]) * _UNITS.get(found[2], 0) if found else 0
