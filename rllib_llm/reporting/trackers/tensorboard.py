"""Replies in TensorBoard's Text tab."""

import html
import textwrap
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback

from rllib_llm.reporting.formats import format_value
from rllib_llm.reporting.trackers.replies import Reply, replies_due
from rllib_llm.reporting.tune_internals import event_writer_of

_WIDTH = 100  # TensorBoard does not wrap preformatted text.


class TensorBoardLogger(TBXLoggerCallback):
    """Tune's TensorBoard logger, which now and then adds a few replies.

    Pass it in `callbacks`, and Tune leaves its own out.
    """

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        super().log_trial_result(iteration, trial, result)
        for key, replies in replies_due(trial, result).items():
            writer = event_writer_of(self, trial)
            writer.add_text(key, "".join(map(_markup, replies)), replies[0].iteration)
            writer.flush()


def _markup(reply: Reply) -> str:
    """One line of HTML. TensorBoard reads tags even where its Markdown is switched off."""
    parts = {
        "Prompt": reply.prompt,
        f"Reply, with score {format_value(reply.score)}": reply.reply,
        **({"Reference": reply.reference} if reply.reference else {}),
    }
    blocks = (f"<h4>{title}</h4><pre>{_escaped(text)}</pre>" for title, text in parts.items())
    return f"<blockquote>{''.join(blocks)}</blockquote>"


def _escaped(text: str) -> str:
    lines = (textwrap.wrap(line, _WIDTH, drop_whitespace=False) for line in text.split("\n"))
    # After a real line break, Markdown would find a code fence even inside of HTML.
    return "&#10;".join(html.escape(piece) for pieces in lines for piece in pieces or [""])
