from rllib_llm.rewards import math_answer


def signed_math(completions: list[object], answer: list[str], **_: object) -> list[float | None]:
    """DAPO's reward: +1 for the right answer and -1 for any other."""
    scores = math_answer(completions=completions, answer=answer)
    return [None if score is None else 2 * score - 1 for score in scores]
