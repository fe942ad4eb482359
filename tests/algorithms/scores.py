"""Apart from the helpers, so that a grading process starts without importing Ray and torch."""


def share_of_x(completions, **_):
    return [completion.count("x") / 4 for completion in completions]


def varied_scores(completion_ids, **_):
    """Never ties, so that every group has a gradient."""
    return [sum(ids) / 100 + place / 1000 for place, ids in enumerate(completion_ids)]


def one_scored_in_the_fourth(completion_ids, trainer_state, **_):
    """In the fourth iteration, no reward applies to any but each group's first episode."""
    if trainer_state.global_step != 3:
        return varied_scores(completion_ids)
    return [1.0] + [None] * (len(completion_ids) - 1)


def ties_on_even_rows(prompts, completions, **_):
    return [1.0 if int(prompts[0][-1]) % 2 == 0 else n % 2 for n in range(len(completions))]


def pay_column(completions, pay, **_):
    return pay


def never_a_number(completions, **_):
    return [float("nan")] * len(completions)


def fails_on_the_first_two_rows(prompts, completions, **_):
    return [float("nan") if prompts[0][-1] in "01" else 1.0] * len(completions)


def one_score_in_all(completions, **_):
    return [1.0]
