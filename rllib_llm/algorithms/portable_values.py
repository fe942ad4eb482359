"""Makes config values safe to hand to Tune, which copies them, reads them and changes directory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray.tune.search.sample import Categorical, Domain

from rllib_llm.data.locations import (
    anchor_dataset,
    anchor_mcp_server,
    is_list_of_datasets,
    is_mcp_server,
)
from rllib_llm.envs.mcp_secrets import withheld_servers
from rllib_llm.rewards.judge_secrets import withheld
from rllib_llm.storage import is_uri
from rllib_llm.user_code import is_reference

DATASET_KEYS = ("dataset", "eval_dataset")
CODE_KEYS = (
    *("reward", "eval_reward", "env", "tools", "agent"),
    *("advantage", "policy_loss", "curriculum"),
)
MODEL_KEYS = ("model_id", "lora_adapter", "teacher_model_id")


class InMemory:
    """Hides a user's value from Tune, which would copy it into results and search it for code."""

    def __init__(self, value: Any):
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "InMemory":
        return self

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} in memory>"


def unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, InMemory) else value


def shielded(value: Any) -> Any:
    """Behind a handle if it holds a mapping with the one key "eval", which Tune runs as Python."""
    return InMemory(value) if _looks_like_code(value) else value


def _looks_like_code(value: Any) -> bool:
    if isinstance(value, Mapping):
        return list(value) == ["eval"] or any(map(_looks_like_code, value.values()))
    return isinstance(value, list | tuple) and any(map(_looks_like_code, value))


def launch_directory() -> Path:
    """Where the user started, also inside a trial."""
    return Path(os.environ.get("TUNE_ORIG_WORKING_DIR") or Path.cwd())


def portable(key: str, value: Any, base: Path) -> Any:
    """`value` with its paths made absolute against `base`, and any rows behind a handle."""
    if isinstance(value, Mapping) and list(value) == ["grid_search"]:
        return {"grid_search": [portable(key, option, base) for option in value["grid_search"]]}
    if isinstance(value, Categorical):
        return Categorical([portable(key, option, base) for option in value.categories]).uniform()
    if key not in DATASET_KEYS:
        value = unwrapped(value)
    if value is None or isinstance(value, Domain | InMemory):
        return value
    if key == "tools" or (key in DATASET_KEYS and isinstance(value, dict)):
        value = withheld_servers(value)
    if key in DATASET_KEYS:
        value = anchor_dataset(withheld(value) if isinstance(value, dict) else value, base)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value if _names_only(value) else InMemory(value)
    if key in CODE_KEYS:
        return _anchor_code(withheld(value) if key.endswith("reward") else value, base)
    if key == "env_config" and isinstance(value, Mapping) and "environment" in value:
        return {**value, "environment": portable("env", value["environment"], base)}
    if isinstance(value, str | os.PathLike) and key in (*MODEL_KEYS, "rollout_dir"):
        text = os.fspath(value)
        path = base / Path(text).expanduser()
        is_path = key == "rollout_dir" or path.exists() or text.startswith((".", "~"))
        return os.path.normpath(path) if text and is_path and not is_uri(text) else text
    return value


def _names_only(dataset: Any) -> bool:
    if is_list_of_datasets(dataset):
        return all(map(_names_only, dataset))
    if isinstance(dataset, Mapping) and list(dataset) == ["mix"]:
        parts = dataset["mix"] if isinstance(dataset["mix"], list) else []
        return all(_names_only(p.get("dataset") if isinstance(p, Mapping) else p) for p in parts)
    return isinstance(dataset, str)


def _anchor_code(value: Any, base: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_anchor_code(item, base) for item in value]
    if is_mcp_server(value):
        return anchor_mcp_server(value, base)
    if isinstance(value, Mapping) and "name" in value:
        anchored = {**value, "name": _anchor_code(value["name"], base)}
        if "model_id" in value:  # a reward model's
            anchored["model_id"] = portable("model_id", value["model_id"], base)
        return anchored
    return anchor_dataset(value, base) if is_reference(value) else value
