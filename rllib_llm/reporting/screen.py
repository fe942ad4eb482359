"""Where lines go: styled, above a live area, on a terminal; plain in a pipe or a file."""

import atexit
import contextlib
import os
import sys
import textwrap
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from rllib_llm.reporting.text import plain, plain_lines

MAX_WIDTH = 100
_MIN_WIDTH = 40


class Screen:
    """It takes `Text` and never `str`, which rich would read as markup."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._console = Console(force_terminal=True) if self.is_terminal else None
        self._live: Live | None = None

    @property
    def full_width(self) -> int:
        return max(_MIN_WIDTH, self._console.width) if self._console else MAX_WIDTH

    @property
    def width(self) -> int:
        return min(MAX_WIDTH, self.full_width)

    @property
    def height(self) -> int:
        return self._console.height if self._console else sys.maxsize

    def show(self, lines: Iterable[Text]) -> None:
        lines = list(lines)
        if self._console and lines:
            self._console.print(Text("\n").join(lines), soft_wrap=True)
        else:
            _write(sys.stdout, [line.plain.rstrip() for line in lines])

    def show_error(self, message: str) -> None:
        first, *rest = plain_lines(message)
        if self._console and sys.stderr.isatty():
            self.show([Text(first, "red"), *map(Text, rest)])
        else:
            _write(sys.stderr, [first, *rest])

    def set_live(self, content: RenderableType) -> None:
        """Replaces the area below the lines. Only for a terminal."""
        if self._live is None:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stderr=sys.stderr.isatty(),
            )
            self._live.start()
            atexit.register(self.close_live)  # a second Ctrl-C skips the callbacks' last call
        self._live.update(content, refresh=True)

    def close_live(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None
            atexit.unregister(self.close_live)


def paragraph(tag: str, message: str, width: int, style: str) -> list[Text]:
    """A tagged message. A sentence is wrapped; a text of several lines keeps its own breaks."""
    indent = " " * (len(tag) + 1)
    lines = plain_lines(message.strip())
    if len(lines) == 1:
        lines = textwrap.wrap(
            lines[0], max(20, width - len(indent)), break_long_words=False, break_on_hyphens=False
        )
    first, *rest = lines or [""]
    return [Text.assemble((plain(tag), style), " ", first), *(Text(indent + r) for r in rest)]


def _write(stream: TextIO, lines: list[str]) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = "".join(f"{line}\n" for line in lines).encode(encoding, "replace").decode(encoding)
    with contextlib.suppress(BrokenPipeError):  # `| head` must not end a training run
        stream.write(text)
        stream.flush()
