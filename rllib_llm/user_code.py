"""Loads the Python objects that a config names as `file.py:name` or `package.module:name`."""

import atexit
import hashlib
import importlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rllib_llm.errors import ConfigError, UserError, did_you_mean, first_line

_REFERENCE = re.compile(r"(?P<where>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_][\w.]*)")

# Where the copies of other machines' folders are. Grading processes inherit it.
_COPIES = "RLLIB_LLM_CODE_COPIES"
MAX_CARRIED_BYTES = 8 * 2**20

loaded_files: dict[Path, ModuleType] = {}
_added_folders: set[str] = set()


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


def sources_in(folder: Path) -> dict[str, bytes]:
    """Its modules, then its packages, for as long as they fit the limit."""
    sources, room = {}, MAX_CARRIED_BYTES
    for file in _modules_in(folder):
        room -= file.stat().st_size
        if room < 0:
            break
        sources[str(file.relative_to(folder))] = file.read_bytes()
    return sources


def stand_in_for(folder: Path, sources: Mapping[str, bytes]) -> None:
    """Makes references into `folder` work on a machine that lacks some of its files."""
    copies = json.loads(os.environ.get(_COPIES, "{}"))
    key = str(folder.resolve())
    if key in copies or all((folder / name).is_file() for name in sources):
        return
    copy = Path(tempfile.mkdtemp(prefix="rllib-llm-code-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for name, content in sources.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(content)
    os.environ[_COPIES] = json.dumps(copies | {key: str(copy)})


def _modules_in(folder: Path) -> Iterator[Path]:
    yield from (file for file in sorted(folder.glob("*.py")) if os.access(file, os.R_OK))
    for marker in sorted(folder.glob("*/__init__.py")):
        if not marker.parent.is_symlink():
            yield from _modules_in(marker.parent)


def _make_importable(folder: Path) -> None:
    """Puts it before other tasks' folders, and forgets their modules that share a name."""
    if str(folder) in _added_folders and str(folder) in sys.path:
        sys.path.remove(str(folder))
    if str(folder) not in sys.path:
        earlier = [place for place, entry in enumerate(sys.path) if entry in _added_folders]
        sys.path.insert(min(earlier, default=len(sys.path)), str(folder))
        _added_folders.add(str(folder))
    for file in folder.glob("*.py"):
        home = Path(getattr(sys.modules.get(file.stem), "__file__", None) or file).parent
        if home != folder and str(home) in _added_folders:
            del sys.modules[file.stem]


def _load_file(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    if path in loaded_files:
        return loaded_files[path]
    copies = json.loads(os.environ.get(_COPIES, "{}"))
    source = Path(copies.get(str(path.parent), path.parent), path.name)
    if not source.is_file():
        raise ConfigError(f"There is no file {path}. Check the path before the colon.")
    # The name is unique, so that two tasks can each have a rewards.py.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    _make_importable(source.parent)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    loaded_files[path] = module
    return module
