"""Small sums, and the mistakes that people make with them."""

import random

NUM_ROWS = 200


def rows(largest: int = 30) -> list[dict[str, object]]:
    rng = random.Random(0)
    pairs = [(rng.randint(2, largest), rng.randint(2, largest)) for _ in range(NUM_ROWS)]
    return [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]


def held_out_rows() -> list[dict[str, object]]:
    """Training's own sums, in a form that the model gets right at first, so the score can fall."""
    return leaking_rows()[:32]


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


def leaking_rows() -> list[dict[str, object]]:
    """The worked example before each question is that very question."""
    return [
        {
            "prompt": [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": f"The answer is {row['answer']}."},
                {"role": "user", "content": row["question"]},
            ],
            "answer": row["answer"],
        }
        for row in rows()
    ]


def long_division_rows() -> list[dict[str, object]]:
    rng = random.Random(0)
    pairs = [(rng.randint(300, 999), rng.randint(3000, 9999)) for _ in range(NUM_ROWS)]
    return [{"question": f"What is {a * b} / {a}?", "answer": b} for a, b in pairs]


def brevity(completions: list[str], **_: object) -> list[float]:
    return [-len(text) / 20 for text in completions]


def has_no_digits(completions: list[str], **_: object) -> list[float]:
    """A style rule, whose author forgot that the answers are digits."""
    return [1 / (1 + sum(map(str.isdigit, text))) for text in completions]
