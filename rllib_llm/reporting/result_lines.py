"""Tune's result.json: a result on each line, of which a kill may have cut off the last."""

import json
from typing import Any

from rllib_llm.storage import Folder

RESULTS = "result.json"


def read_results(folder: Folder) -> list[dict[str, Any]]:
    content = folder.read(RESULTS) if folder.has(RESULTS) else b""
    return [json.loads(line) for line in whole_lines(content)]


def whole_lines(content: bytes) -> list[str]:
    return content.decode(errors="replace").split("\n")[:-1]
