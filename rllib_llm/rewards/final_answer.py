"""Finds the one answer that a worked solution ends on.

math-verify can search a text too, but it does not know GSM8K's `#### 18`, reads the text between
two prices as LaTeX, and prefers an early formula to the closing sentence.
"""

import re

_LONGEST_ANSWER = 1000
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?(?: ?\\?%)?"
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_TERM = rf"(?:(?:\d+ ?)?\\(?:[dt]?frac|sqrt|pi)(?:{_GROUP})*|(?:\d+ (?=\d+/\d))?{_NUMBER})"
_FORMULA = re.compile(
    r"\$\$(?P<display>[^$]+)\$\$|\\\[(?P<bracket>.+?)\\\]|\\\((?P<paren>.+?)\\\)"
    # As in Pandoc, these rules on spaces and digits tell "$x$" from "$5 and $6".
    r"|(?<!\\)\$(?P<inline>[^\s$](?:[^$\n]*[^\s$\\])?)\$(?!\d)"
    # A hedge such as "17 or 18" is one formula, and so equals neither number.
    rf"|(?P<plain>(?:(?<![\w)])-\$?)?{_TERM}(?: ?(?:[-+*/^=]|or) ?\$?-?{_TERM})*)",
    re.DOTALL,
)
_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox) ?\{)|(?P<tag><answer>)|(?P<hashes>(?<!#)####(?!#))"
    r"|(?P<label>\b(?:answer|result)(?: is\b:?| ?[:=]))",
    re.IGNORECASE,
)
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}")
_STARTS_WITH_MATHS = re.compile(r"-?[\d$\\(.]")
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:(?:,\\!|,|\{,\}|\\,|[ \u00a0\u202f])\d{3})+(?!\d)")
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u00d7": "*", "÷": "/", "½": " 1/2", "¼": " 1/4", "¾": " 3/4"}
    | dict.fromkeys("€£¥₹`")
)


def find_final_answer(solution: str) -> str:
    """The last answer that is marked as one, or else the last formula or number."""
    text = re.sub(r"\\\$|(?<!\d)\*\*|\*\*(?!\d)", "", solution.translate(_SYMBOLS))
    for marker in reversed(list(_MARKER.finditer(text))):
        answer = _marked_answer(marker)
        if answer is not None:
            return answer
    ending = text.strip()[-_LONGEST_ANSWER:]
    return _answer_in(ending, position=-1)


def _marked_answer(marker: re.Match[str]) -> str | None:
    rest = marker.string[marker.end() : marker.end() + _LONGEST_ANSWER].strip()
    if marker["box"]:
        return _tidy(_up_to_closing_brace(rest))
    if marker["tag"]:
        return _answer_in(rest.partition("</answer>")[0], position=-1)
    if rest.startswith(("\\[", "$$")):
        return _answer_in(rest, position=0)
    line, _, later_lines = rest.partition("\n")
    sentence = re.split(r"(?<=\S)\. ", line, maxsplit=1)[0]
    if marker["hashes"] and later_lines and _WORD.search(line):
        return None  # a Markdown heading
    if marker[0].lower().startswith("result") and (later_lines or sentence != line):
        return None  # the result of one step
    if _WORD.search(sentence) and not _STARTS_WITH_MATHS.match(sentence):
        # "The answer is correct" marks nothing, but "The answer is Monday" is all there is.
        is_all_there_is = not re.search(r"\d", rest) and len(sentence.split()) == 1
        is_doubt = marker.string[: marker.start()].lower().endswith(("this ", "that ", "our "))
        has_box = "\\boxed" in marker.string
        return _tidy(sentence) if is_all_there_is and not is_doubt and not has_box else None
    return _answer_in(sentence, position=0) or None


def _answer_in(text: str, position: int) -> str:
    """The whole text if it is all maths, or else its first (0) or last (-1) formula."""
    text = re.sub(r"(?<=\d) \([^()]*\)\.?$", "", text.strip())  # "18 (9 * 2)"
    if not _WORD.search(text) and "\n" not in text:
        return _tidy(text)
    formulas = []
    for match in _FORMULA.finditer(text):
        formulas.append(match)
    # Commas inside a formula may separate coordinates, so thousands are joined only outside one.
    if formulas and formulas[position].lastgroup == "plain":
        formulas = list(_FORMULA.finditer(_join_thousands(text)))
    if not formulas:
        return _tidy(text)
    chosen = formulas[position]
    return _tidy(chosen[chosen.lastgroup or 0])


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return ""  # cut off inside the box


def _join_thousands(text: str) -> str:
    return _THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)


def _tidy(answer: str) -> str:
    answer = re.sub(r"\$|\\[()\[\]]", "", re.sub(r"\\\\", r"\\\\ ", answer))
    answer = answer.strip().rstrip(".!").strip("* ") if answer[-2:] != "\\!" else answer
    if not re.search(r"[(\[]", answer):
        answer = _join_thousands(answer)
    if re.fullmatch(r"[-+*/^=\d.% ]+", answer):
        answer = answer.rpartition("=")[2]
    return answer.strip()
