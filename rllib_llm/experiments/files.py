"""Finds and reads experiment files, and applies `--set` to them."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rllib_llm.config.schema import takes_only_text
from rllib_llm.config.settings import SETTINGS
from rllib_llm.envs.mcp_secrets import withheld_servers
from rllib_llm.errors import ConfigError, did_you_mean
from rllib_llm.experiments.spec import EXPERIMENT_KEYS, NamedExperiment, parse_spec
from rllib_llm.experiments.stages import with_model_of_source
from rllib_llm.experiments.yaml_text import parse_yaml
from rllib_llm.rewards.judge_secrets import withheld

BUNDLED = (Path(__file__).parents[1] / "bundled").resolve()
MAX_FILE_BYTES = 2 * 2**20


def find_file(name: str) -> Path:
    path = Path(name).expanduser()
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("*.yaml"))}
    if path.is_file():
        return path.absolute()
    if (stem := name.removesuffix(".yaml")) in bundled:
        return bundled[stem]
    hint = did_you_mean(stem, bundled) or f" The bundled ones are {', '.join(bundled)}."
    raise ConfigError(f"There is no experiment file {name}.{hint}")


def load_experiments(name: str, overrides: Sequence[str] = ()) -> list[NamedExperiment]:
    file = find_file(name)
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{name} is over 2 MiB, too large for an experiment file.")
        content = parse_yaml(file.read_bytes(), name)
    except OSError as error:
        raise ConfigError(f"Cannot read {name}: {error.strerror}.") from error
    if isinstance(content, dict) and isinstance(content.get("run"), str):
        content = {file.stem: content}
    bodies = content.values() if isinstance(content, dict) else []
    if not bodies or not all(isinstance(body, dict) for body in bodies):
        raise ConfigError(
            f"{name} is not an experiment file. It should hold a name, and indented under it "
            "run, stop and config. `rllib-llm convert` makes one from a file of TRL's or verl's."
        )
    experiments: list[NamedExperiment] = []
    for title, body in content.items():
        body = copy.deepcopy(body)  # experiments may share parts through YAML aliases
        overridden = frozenset(_override(body, assignment) for assignment in overrides)
        try:
            spec = parse_spec(withheld_servers(withheld(body)))
            experiment = NamedExperiment(str(title), file, spec, overridden, "mode" in body)
            experiments.append(with_model_of_source(experiment, experiments))
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from error
    return experiments


def _override(body: dict[str, Any], assignment: str) -> str:
    """Returns the config key that it changed, or else its first part."""
    key, value = parse_assignment(assignment)
    first, _, rest = key.partition(".")
    if first in ("stop", "pass_criteria") and rest:  # a metric's name may hold dots
        path = [first, rest]
    else:
        is_section = first in EXPERIMENT_KEYS and first != "env"
        path = key.split(".") if is_section else ["config", *key.split(".")]
    section = body
    for part in path[:-1]:
        if not isinstance(section.get(part), dict):
            section[part] = {}
        section = section[part]
    section[path[-1]] = value
    if first in ("stop", "pass_criteria") and rest and section[rest] is None:
        del section[rest]
    return first


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """The value is YAML, except that a text setting such as a system prompt stays as typed."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set takes KEY=VALUE, such as lr=1e-5, not {assignment!r}.")
    key = key.strip().removeprefix("config.")
    is_text = key in SETTINGS and takes_only_text(SETTINGS[key])
    if is_text and text != "null" and not text.startswith(("{grid_search:", "{choice:")):
        return key, text
    return key, parse_yaml(text, f"The value of {key}")
