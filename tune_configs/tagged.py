"""The quickstart's task, with answers in a tag that no prompt mentions. Only SFT can teach it."""

from extraction import held_out_rows, training_rows


def demonstrations() -> list[dict[str, str]]:
    return [_shown(row, row["answer"]) for row in training_rows()[:256]]


def held_out_demonstrations() -> list[dict[str, str]]:
    return [_shown(row, row["answer"]) for row in held_out_rows()[:16]]


def wordy_demonstrations() -> list[dict[str, str]]:
    """Four in five say more than the answer, which leaves something for RL to mend."""
    rows = enumerate(training_rows()[:256])
    return [_shown(row, f"It is {row['answer']}" if n % 5 else row["answer"]) for n, row in rows]


def answer_in_tags(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(c.strip() == _tagged(a)) for c, a in zip(completions, answer, strict=True)]


def _shown(row: dict[str, str], reply: str) -> dict[str, str]:
    return {"prompt": row["prompt"], "completion": _tagged(reply)}


def _tagged(text: str) -> str:
    return f"<answer>{text}</answer>"
