"""Loads the Python objects that a config names as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rllib_llm.errors import ConfigError, UserError, did_you_mean, first_line

_REFERENCE = re.compile(r"(?P<where>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_][\w.]*)")

loaded_files: dict[Path, ModuleType] = {}


def is_reference(value: object) -> bool:
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def load_object(reference: str) -> Any:
    if not is_reference(reference):
        raise ConfigError(f"{reference!r} should read file.py:name or package.module:name.")
    where, _, name = reference.rpartition(":")
    try:
        found: Any = _load_file(where) if where.endswith(".py") else importlib.import_module(where)
    except UserError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Importing {where} failed with {type(error).__name__}: {first_line(error)}. "
            "Import it in Python to see the traceback."
        ) from error
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigError(f"{where} does not define {name!r}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    return found


def _load_file(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    if path in loaded_files:
        return loaded_files[path]
    if not path.is_file():
        raise ConfigError(f"There is no file {path}. Check the path before the colon.")
    # The name is unique, so that two tasks can each have a rewards.py.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import the modules beside it
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    loaded_files[path] = module
    return module
