"""A table whose cells are all known, for sweeps and for runs side by side."""

from collections.abc import Collection, Mapping, Sequence

from rich.cells import cell_len
from rich.text import Text

_GAP = "  "


def grid(
    columns: Sequence[Sequence[str]],
    width: int,
    *,
    left_aligned: Collection[int] = (0,),
    expendable: Sequence[int] = (),
    row_styles: Mapping[int, str] | None = None,
) -> list[Text]:
    """Each column starts with its heading. Those in `expendable` go in turn until it fits."""
    widths = {index: max(map(cell_len, column)) for index, column in enumerate(columns)}
    for index in expendable:
        if sum(widths.values()) + len(_GAP) * (len(widths) - 1) > width:
            del widths[index]
    lines = []
    for number, row in enumerate(zip(*columns, strict=True)):
        cells = []
        for index, column_width in widths.items():
            padding = " " * (column_width - cell_len(row[index]))
            cells.append(row[index] + padding if index in left_aligned else padding + row[index])
        style = (row_styles or {}).get(number - 1, "") if number else "dim"
        lines.append(Text(_GAP.join(cells).rstrip(), style))
    return lines
