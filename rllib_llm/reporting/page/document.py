"""Puts the page together."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from rllib_llm.errors import UserError
from rllib_llm.reporting.comparison import compare
from rllib_llm.reporting.logs.run import Run
from rllib_llm.reporting.page.embedding import embedded
from rllib_llm.reporting.page.overview import overview_data
from rllib_llm.reporting.page.rollouts import rollout_data

# With the script and the style, a page stays under 10 MB, which can still be mailed.
OVERVIEW_BYTES = 2_400_000
ROLLOUT_BYTES = 7_500_000
_SCRIPTS = ("common.js", "charts.js", "rollouts.js", "report.js")


def write_page(runs: Sequence[Run], file: Path) -> None:
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    style = _asset("page.css")
    # The policy is a second guard: were text ever taken for markup, it could run and fetch nothing.
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    comparisons = compare(runs)
    names = {
        run: name for each in comparisons for run, name in zip(each.runs, each.names, strict=True)
    }
    page = Template(_asset("page.html")).substitute(
        policy=policy,
        style=style,
        script=script,
        report=embedded(overview_data(comparisons, OVERVIEW_BYTES)),
        rollouts=embedded(rollout_data(runs, [names[run] for run in runs], ROLLOUT_BYTES)),
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(page.encode())
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from error


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _hash(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
