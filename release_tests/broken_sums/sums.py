"""Small sums, and the mistakes that people make with them."""

import random

NUM_ROWS = 200


def rows(largest: int = 30, seed: int = 0) -> list[dict[str, object]]:
    rng = random.Random(seed)
    pairs = [(rng.randint(2, largest), rng.randint(2, largest)) for _ in range(NUM_ROWS)]
    return [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]


def held_out_rows() -> list[dict[str, object]]:
    return rows(9, seed=1)[:48]


def small_rows() -> list[dict[str, object]]:
    return rows(9)


def rows_with_points() -> list[dict[str, object]]:
    return [
        {"question": row["question"], "total": row["answer"], "points": 100 + number}
        for number, row in enumerate(small_rows())
    ]


def story_rows() -> list[dict[str, object]]:
    opening = "Tell a short story about a farmer, and only then answer: "
    return [row | {"question": f"{opening}{row['question']}"} for row in small_rows()]


def trivial_rows() -> list[dict[str, object]]:
    return [{"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(1, 6)]


def long_division_rows() -> list[dict[str, object]]:
    rng = random.Random(0)
    pairs = [(rng.randint(300, 999), rng.randint(3000, 9999)) for _ in range(NUM_ROWS)]
    return [{"question": f"What is {a * b} / {a}?", "answer": b} for a, b in pairs]


def holds_sum(completions: list[str], answer: list[int], **_: object) -> list[float]:
    return [float(str(a) in text) for text, a in zip(completions, answer, strict=True)]


def brevity(completions: list[str], **_: object) -> list[float]:
    return [-len(text) / 20 for text in completions]


def has_no_digits(completions: list[str], **_: object) -> list[float]:
    """A style rule, whose author forgot that the answers are digits."""
    return [1 / (1 + sum(map(str.isdigit, text))) for text in completions]
