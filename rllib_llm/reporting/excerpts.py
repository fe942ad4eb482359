"""Long texts of several lines, as the page and the trackers show them."""

from rllib_llm.reporting.text import plain_lines


def visible(text: str) -> str:
    """`text` with its line breaks, but with other control characters spelled out."""
    return text if text.isprintable() else "\n".join(plain_lines(text))


def without_middle(text: str, limit: int) -> str:
    """A question and an answer both tend to come last, so the end is kept."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
