"""Carries a user's function or class to another process."""

import io
import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from rllib_llm import user_code
from rllib_llm.errors import ConfigError, first_line


class Portable:
    """An object, or a `file.py:name` reference to one, that any process can `load`.

    Unpickling this imports none of the user's code, so only a process that needs it pays for it.
    """

    def __init__(self, source: Any) -> None:
        self._reference: str | None = None
        self._pickled = b""
        self._object = source
        if isinstance(source, str):
            self._object = user_code.load_object(source)
            where, _, name = source.rpartition(":")
            if where.endswith(".py"):
                where = str(Path(where).expanduser().resolve())
            self._reference = f"{where}:{name}"
        else:
            self._pickled = _pickle(source)
        self._search_path = [str(Path(folder).absolute()) for folder in sys.path]
        self._files = {module.__name__: file for file, module in user_code.loaded_files.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_object": None}

    def load(self) -> Any:
        if self._object is None:
            sys.path.extend([folder for folder in self._search_path if folder not in sys.path])
            if self._reference is None:
                self._object = _Unpickler(self._pickled, self._files).load()
            else:
                self._object = user_code.load_object(self._reference)
        return self._object


class _Unpickler(pickle.Unpickler):
    """Also finds modules that were loaded from a file, whose names no import would find."""

    def __init__(self, pickled: bytes, files: dict[str, Path]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._files = files

    def find_class(self, module: str, name: str) -> Any:
        if module in self._files:
            return user_code.load_object(f"{self._files[module]}:{name}")
        return super().find_class(module, name)


def _pickle(source: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(source))
    except Exception as error:
        raise ConfigError(
            f"{getattr(source, '__name__', source)!r} cannot be sent to a worker process: "
            f"{first_line(error)}. Create locks, connections and clients inside it, or put it in a "
            "file and name it as file.py:name."
        ) from error
