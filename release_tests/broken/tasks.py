"""Datasets and rewards with the mistakes that people make."""

import random

NAMES = ("Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "Jill", "Kai", "Lena")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
CAPITALS = {
    **{"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin"},
    **{"Japan": "Tokyo", "Egypt": "Cairo", "Russia": "Moscow", "Greece": "Athens"},
}
NUM_ROWS = 200


def name_rows() -> list[dict[str, str]]:
    return [
        {"prompt": f"{sentence} Reply with the name only.", "answer": sentence.split()[0]}
        for sentence in _sentences()
    ]


def numbered_rows() -> list[dict[str, str]]:
    return [
        {"id": f"row-{number}", "prompt": row["prompt"], "label": row["answer"]}
        for number, row in enumerate(name_rows())
    ]


def sentence_rows() -> list[dict[str, str]]:
    return [
        {"prompt": f"Repeat this sentence: {sentence}", "answer": sentence}
        for sentence in _sentences()
    ]


def capital_rows() -> list[dict[str, str]]:
    return [
        {"prompt": f"What is the capital of {country}?", "answer": capital}
        for country, capital in CAPITALS.items()
    ]


def product_rows() -> list[dict[str, object]]:
    rng = random.Random(0)
    pairs = [(rng.randint(1000, 9999), rng.randint(1000, 9999)) for _ in range(NUM_ROWS)]
    return [
        {"prompt": f"What is {a} times {b}? Be brief.", "answer": str(a * b), "a": a, "b": b}
        for a, b in pairs
    ]


def holds_answer(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(a in text) for text, a in zip(completions, answer, strict=True)]


def tagged_answer(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return holds_answer(completions, [f"<answer>{a}</answer>" for a in answer])


def thorough_answer(completions: list[str], answer: list[str], **_: object) -> list[float]:
    right = holds_answer(completions, answer)
    return [0.1 * r + len(text) / 100 for r, text in zip(right, completions, strict=True)]


def _sentences() -> list[str]:
    rng, cities = random.Random(0), list(CAPITALS.values())
    return [
        f"{rng.choice(NAMES)} sent order {rng.randint(100, 999)} to {rng.choice(cities)} on "
        f"{rng.choice(DAYS)}."
        for _ in range(NUM_ROWS)
    ]
