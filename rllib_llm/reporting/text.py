"""Text from models and users, made safe to print."""

import unicodedata

from rich.cells import cell_len, set_cell_size

# These are controls, format characters (such as the bidirectional overrides), lone surrogates,
# and line and paragraph separators.
_INVISIBLE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_JOINERS = "\u200c\u200d"  # Ordinary Persian, Hindi and emoji need these format characters.


def plain(text: str, width: int | None = None) -> str:
    """`text` on one line with its control characters spelled out, cut to `width` cells."""
    if not text.isprintable():
        text = "".join(_visible(character) for character in text)
    if width is None or cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def abridged(text: str, limit: int) -> str:
    """`text` on one line. If it is long it loses its middle, since an answer comes last."""
    half = limit // 2
    return plain(text if len(text) <= limit else f"{text[: half - 1]}…{text[-half:]}")


def plain_lines(text: str) -> list[str]:
    """The lines of a text that is meant to have several, such as a traceback."""
    return [plain(line.removesuffix("\r").expandtabs(4)) for line in text.split("\n")]


def _visible(character: str) -> str:
    if character in _JOINERS or unicodedata.category(character) not in _INVISIBLE:
        return character
    return character.encode("unicode_escape").decode("ascii")
