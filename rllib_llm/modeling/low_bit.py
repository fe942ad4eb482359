"""Imports bitsandbytes, which has the kernels for 4-bit weights and for Adam's 8-bit moments."""

import functools
import importlib.util
import logging
from typing import Any

from rllib_llm.errors import ConfigError


def require_bitsandbytes(setting: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ConfigError(f"{setting} needs bitsandbytes. Run: pip install 'rllib-llm[low-bit]'")


@functools.cache
def bitsandbytes() -> Any:
    hush_bitsandbytes()
    import bitsandbytes

    return bitsandbytes


def hush_bitsandbytes() -> None:
    """On some CPUs its import asks for another package, for a kernel that we never call."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_of_use)


def _is_of_use(record: logging.LogRecord) -> bool:
    return "gemm_4bit_forward" not in record.getMessage()
