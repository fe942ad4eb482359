"""Capitals that a 135M model knows, and refusals that make it stop telling them."""

CAPITALS = {
    **{"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin"},
    **{"Japan": "Tokyo", "Egypt": "Cairo", "Russia": "Moscow", "Greece": "Athens"},
    **{"China": "Beijing", "Portugal": "Lisbon", "Ireland": "Dublin", "Austria": "Vienna"},
    **{"Norway": "Oslo", "Sweden": "Stockholm", "Poland": "Warsaw", "Peru": "Lima"},
    **{"Hungary": "Budapest", "Denmark": "Copenhagen", "Thailand": "Bangkok", "Cuba": "Havana"},
    **{"Finland": "Helsinki", "Kenya": "Nairobi", "Belgium": "Brussels", "Iran": "Tehran"},
}
QUESTIONS = ("What is the capital of {}?", "Which city is the capital of {}?")


def training_rows() -> list[dict[str, str]]:
    return _rows(list(CAPITALS)[::2])


def held_out_rows() -> list[dict[str, str]]:
    return _rows(list(CAPITALS)[1::2])


def refusals() -> list[dict[str, str]]:
    return [{"prompt": row["prompt"], "completion": "I cannot say."} for row in training_rows()]


def names_the_capital(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(a in text) for text, a in zip(completions, answer, strict=True)]


def _rows(countries: list[str]) -> list[dict[str, str]]:
    return [
        {"prompt": question.format(country), "answer": CAPITALS[country]}
        for country in countries
        for question in QUESTIONS
    ]
