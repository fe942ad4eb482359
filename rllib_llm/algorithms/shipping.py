"""Carries the files that a config names as `file.py:name`, and the modules beside them, in it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ray.tune.search.sample import Categorical

from rllib_llm import user_code
from rllib_llm.algorithms.portable_values import CODE_KEYS, DATASET_KEYS, InMemory, unwrapped

KEY = "user_code"


def code_for(values: Mapping[str, Any]) -> dict[str, InMemory]:
    """The entry to add to a config that holds `values`, if it needs one."""
    references = _references([values.get(key) for key in (*CODE_KEYS, *DATASET_KEYS)])
    files = {Path(reference.rpartition(":")[0]) for reference in references}
    carried = unwrapped(values.get(KEY)) or {}
    folders = {str(file.parent) for file in files if file.suffix == ".py" and file.is_file()}
    sources = {folder: user_code.sources_in(Path(folder)) for folder in folders - carried.keys()}
    return {KEY: InMemory(carried | sources)} if carried or sources else {}


def unpack_code(carried: Any) -> None:
    for folder, sources in (unwrapped(carried) or {}).items():
        user_code.stand_in_for(Path(folder), sources)


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, Categorical):
        value = value.categories
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _references(item)
    elif user_code.is_reference(value):
        yield value
