"""Counts the posing device's memory."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from tests.posing.device import PosingTensor


@contextmanager
def device_memory():
    """Its `peak` is the most bytes held at once by the storages that tensors were made on."""
    live, memory, make = weakref.WeakSet(), SimpleNamespace(peak=0), PosingTensor.__new__

    def counted(cls, held):
        live.add(held.untyped_storage())
        memory.peak = max(memory.peak, sum(storage.nbytes() for storage in live))
        return make(cls, held)

    with patch.object(PosingTensor, "__new__", counted):
        yield memory
