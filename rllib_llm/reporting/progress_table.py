"""Reads and rewrites Tune's progress.csv."""

import csv
import io
from collections.abc import Sequence


def parse(content: bytes) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    return list(csv.reader(io.StringIO(content.decode(errors="replace"), newline=""))) or [[]]


def encode(rows: Sequence[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def widened(rows: Sequence[list[str]], columns: Sequence[str]) -> bytes:
    """The rows under a header that has gained columns at its end."""
    return encode([columns, *(row + [""] * (len(columns) - len(row)) for row in rows)])
