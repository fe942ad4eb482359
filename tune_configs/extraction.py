"""A generated task that a 135M model learns in minutes: copy one field out of a sentence."""

import random

NAMES = ("Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "Jill", "Kai", "Lena")
CITIES = ("Lima", "Oslo", "Paris", "Rome", "Cairo", "Delhi", "Tokyo", "Seoul", "Berlin", "Madrid")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
HELD_OUT_ORDERS = range(100, 1000, 7)


def training_rows() -> list[dict[str, str]]:
    return _rows(2000, [order for order in range(100, 1000) if order not in HELD_OUT_ORDERS])


def held_out_rows() -> list[dict[str, str]]:
    return _rows(64, list(HELD_OUT_ORDERS))


def answer_share(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """The answer's share of the reply. Unlike an exact match, it tells wordy replies apart."""
    replies = [completion.strip() for completion in completions]
    return [len(a) / len(r) if a in r else 0.0 for r, a in zip(replies, answer, strict=True)]


def _rows(count: int, orders: list[int]) -> list[dict[str, str]]:
    rng, rows = random.Random(count), []
    for number in range(count):
        name, order, city, day = (str(rng.choice(c)) for c in (NAMES, orders, CITIES, DAYS))
        fields = {"name": name, "order number": order, "city": city, "day": day}
        field = list(fields)[number % len(fields)]
        sentence = f"{name} sent order {order} to {city} on {day}."
        rows.append({"prompt": f"{sentence} Reply with the {field} only.", "answer": fields[field]})
    return rows
