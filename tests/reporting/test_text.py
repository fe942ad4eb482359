import math
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from rllib_llm.reporting.formats import format_setting, format_value, sparkline
from rllib_llm.reporting.text import plain


def test_control_characters_are_spelled_out():
    assert plain("a\nb\tc\x1b[2J\x9b\u202e\ud800") == r"a\nb\tc\x1b[2J\x9b\u202e\ud800"


@pytest.mark.parametrize("text", ["[bold]x[/]", "é 日本語", "👩\u200d🔬", r"\frac{1}{2}"])
def test_ordinary_text_is_unchanged(text):
    assert plain(text) == text


def test_width_counts_terminal_cells():
    assert plain("日本語です", 7) == "日本語…"
    assert plain("abcde", 5) == "abcde"


@given(st.text(st.characters()), st.integers(0, 30))
def test_any_text_becomes_one_printable_line_that_fits(text, width):
    shown = plain(text, width)
    assert cell_len(shown) <= width
    assert not any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in shown)


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (1.2105, "number", "1.21"),
        (-0.0977, "number", "-0.098"),
        (0.99996, "number", "1.00"),
        (2e-5, "number", "2e-5"),
        (2.5e-10, "number", "2.5e-10"),
        (717.49, "number", "717"),
        (999_600, "count", "1.0M"),
        (25_260, "count", "25.3k"),
        (10_001.0, "integer", "10001"),
        (0.244, "percent", "24%"),
        (0.0056, "percent", "0.6%"),
        (59.7, "seconds", "1m00s"),
        (278_227.5, "seconds", "3d05h"),
        (math.nan, "count", "-"),
        (-math.inf, "seconds", "-inf"),
    ],
)
def test_numbers(value, unit, text):
    assert format_value(value, unit) == text


def test_settings_keep_what_tells_trials_apart():
    assert [format_setting(v) for v in (10001, 3.14159e-5, len)] == ["10001", "3.14e-5", "len"]


def test_sparkline_spans_the_whole_series():
    assert sparkline([*range(800), math.nan], 8) == "▁▂▃▄▅▆▇█"
    assert sparkline([0.1] * 7, 3) == "▁▁▁"
