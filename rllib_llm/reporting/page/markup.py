"""Builds HTML in which every `str` is escaped, so that no caller can forget to."""

import html

from rllib_llm.reporting.text import plain_lines


class Html(str):
    """Text that is markup already."""


def tag(name: str, *children: str, **attributes: str) -> Html:
    """An underscore at the end of an attribute's name is dropped, as in `class_`."""
    opening = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    return Html(f"<{name}{opening}>{join(*children)}</{name}>")


def join(*children: str) -> Html:
    return Html("".join(child if isinstance(child, Html) else _escape(child) for child in children))


def _escape(text: str) -> str:
    return html.escape("\n".join(plain_lines(text)))
