"""Apart from the helpers, so that a grading process starts without importing Ray and torch."""


def share_of_x(completions, **_):
    return [completion.count("x") / 4 for completion in completions]


def varied_scores(completion_ids, **_):
    """Never ties, so that every group has a gradient."""
    return [sum(ids) / 100 + place / 1000 for place, ids in enumerate(completion_ids)]
