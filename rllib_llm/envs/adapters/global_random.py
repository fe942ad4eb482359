"""Keeps episodes reproducible when their library draws from Python's global generator."""

import contextlib
import random
import threading
from collections.abc import Iterator

_LOCK = threading.Lock()


@contextlib.contextmanager
def as_global_generator(generator: random.Random) -> Iterator[None]:
    """Inside it, `random.*` continues `generator`, and episodes in other threads wait."""
    with _LOCK:
        outside = random.getstate()
        random.setstate(generator.getstate())
        try:
            yield
        finally:
            generator.setstate(random.getstate())
            random.setstate(outside)
