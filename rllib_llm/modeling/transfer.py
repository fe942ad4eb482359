from typing import Any

import numpy.typing as npt
import torch


def on_device(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """A blocking copy would make the host wait for all the work queued on a GPU."""
    return torch.from_numpy(array).to(device, non_blocking=True)
