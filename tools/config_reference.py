"""Rewrites the tables of docs/configuration.md from the settings' declarations."""

import itertools
import json
from pathlib import Path

from rllib_llm.algorithms.config import CALLBACK_KEYS, INHERITED
from rllib_llm.algorithms.hooks import FIRED_CALLBACKS
from rllib_llm.config.settings import SETTINGS

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- tools/config_reference.py writes the rest of this page. -->\n"


def current_page() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for group, fields in itertools.groupby(SETTINGS.values(), lambda f: f.metadata["group"]):
        lines += [f"## {group.capitalize()}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for field in fields:
            text = field.default if isinstance(field.default, str) else json.dumps(field.default)
            is_unset = text in ("", "null") or field.name == "activation_checkpointing"
            default = "" if is_unset else f"`{text}`"
            lines.append(f"| `{field.name}` | {default} | {field.metadata['doc']} |")
        lines.append("")
    unfired = {*CALLBACK_KEYS} - {f"callbacks_{name}" for name in FIRED_CALLBACKS}
    inherited = ", ".join(f"`{key.lstrip('_')}`" for key in INHERITED if key not in unfired)
    return "\n".join([*lines, "## RLlib's own keys\n", f"These work as in RLlib: {inherited}.\n"])


if __name__ == "__main__":
    PAGE.write_text(current_page())
