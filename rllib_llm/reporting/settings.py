"""Config values as they are compared between runs, and as short texts that tell them apart."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from rllib_llm.reporting.flatten import flatten
from rllib_llm.reporting.formats import MISSING, format_setting
from rllib_llm.reporting.text import plain

# Tune's mark for an object in a search space. The hash beside it says which of the choices it is.
PLACEHOLDER = "__ref_ph"
# These say where a run writes and when it ends, and nothing about how it learns.
_BOOKKEEPING = re.compile(
    r"(user_code|rollout_dir|eval_on_reaching|export_at_end|logger_config|__\w+__)(/.*)?"
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_NAMED_OBJECT = re.compile(r"<(?:function |class ')?(?:\S*\.)?([\w<>]+)(?:'| object)?>")
_WIDTH = 24


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v for key, v in flatten(config).items() if not _BOOKKEEPING.fullmatch(key)}


def is_placeholder(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and str(value[0]) == PLACEHOLDER


def identity(value: Any) -> Hashable:
    """Equal for values that mean the same, in whichever process or file they are."""
    if value is None or isinstance(value, int | float):
        return value if value == value else "nan"
    if isinstance(value, list | tuple):
        return tuple(map(identity, value))
    if isinstance(value, Mapping):
        return frozenset((str(key), identity(item)) for key, item in value.items())
    text = _ADDRESS.sub("", str(value))
    return os.path.normpath(text) if text.startswith("/") else text


def short_texts(values: Sequence[Any], identities: Sequence[Hashable] | None = None) -> list[str]:
    """A text for each value, as short as it can be while different values still read different."""
    identities = list(map(identity, values)) if identities is None else identities
    distinct: dict[Hashable, Any] = {}
    for each, value in zip(identities, values, strict=True):
        distinct.setdefault(each, value)
    words = [identity(value) for value in distinct.values() if isinstance(value, str)]
    shared = os.path.commonprefix(list(map(str, words))) if len(words) > 1 else ""  # noqa: RUF071
    for detail in range(8):
        texts = [_text(value, detail, shared) for value in distinct.values()]
        if len(set(texts)) == len(texts):
            break
    else:
        texts = [_text(value, 0, "") for value in distinct.values()]
        texts = [f"{t}#{n}" if texts.count(t) > 1 else t for n, t in enumerate(texts, start=1)]
    by_identity = dict(zip(distinct, texts, strict=True))
    return [by_identity[each] for each in identities]


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[str]]:
    old, new = settings_of(old), settings_of(new)
    pairs = {key: [old.get(key), new.get(key)] for key in {**old, **new}}
    return {k: short_texts(v) for k, v in pairs.items() if identity(v[0]) != identity(v[1])}


def _text(value: Any, detail: int, shared_start: str) -> str:
    if value is None:
        return "None"
    if isinstance(value, float):
        return f"{value:.{3 + detail}g}" if detail else format_setting(value)
    if is_placeholder(value):
        return MISSING
    text = str(identity(value)) if isinstance(value, str) else _ADDRESS.sub("", str(value))
    if named := _NAMED_OBJECT.fullmatch(text):
        text = named[1]
    elif isinstance(value, list | tuple):
        text = f"[{','.join(_text(item, detail, '') for item in value)}]"
    elif "/" in text and (" " not in text or text.startswith("/")):
        parts = text.split("/")[-1 - detail :]
        text = "/".join(parts if len(parts) < 3 else [parts[0], "…", parts[-1]])
        if len(text) > _WIDTH and not detail:  # Of a file and a function, the function says more.
            text = text.rpartition(":")[2]
    elif detail and len(text) > _WIDTH and shared_start:
        text = "…" + text[shared_start.rfind(" ") + 1 if detail == 1 else len(shared_start) :]
    return plain(text, _WIDTH)
