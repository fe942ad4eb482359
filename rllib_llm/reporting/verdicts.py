"""Says in sentences what a comparison of settings shows, and what it cannot show."""

from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean

from rllib_llm.reporting.formats import counted, format_value, listed
from rllib_llm.reporting.intervals import lead
from rllib_llm.reporting.logs.held_out import SCORE, prompt_scores
from rllib_llm.reporting.naming import Naming
from rllib_llm.reporting.profile import Column
from rllib_llm.reporting.rows import Row

_MAX_RIVALS = 4
_Scores = dict[Hashable, dict[Hashable, float]]


def ranked(rows: Sequence[Row], metric: Column, mode: str) -> list[Row]:
    """The best comes first, and of equals the earlier one."""
    values = {row: row.values(metric).values() for row in rows if row.is_ranked}
    means = {row: fmean(found) for row, found in values.items() if found}
    return sorted(means, key=lambda row: means[row], reverse=mode == "max")


def on_differences(order: Sequence[Row], metric: Column, mode: str, tried: int) -> Iterator[str]:
    """`tried` counts the settings that the best was picked from, stopped ones included."""
    best, *rivals = order
    sentences = [_against(best, rival, metric, mode, tried) for rival in rivals[:_MAX_RIVALS]]
    sentences = list(filter(None, sentences))
    yield from sentences
    if sentences and (rest := len(rivals) - len(sentences)):
        yield f"The table has {counted(rest, 'more setting')}."
    if tried > 2 and any("±" in sentence for sentence in sentences):
        yield f"These margins are 95% intervals, widened for picking the best of {tried}."
    populations = {run.sweep for row in order for run in row.runs if run.shares_weights}
    if any(sweep and sweep.early_ends is not None and not sweep.copies for sweep in populations):
        yield (
            "PBT made no copy. It needs several trials alive at once, which max_concurrent_trials "
            "can prevent, and a perturbation_interval that ends before they do."
        )
    elif populations:
        yield (
            "PBT's trials share weights, so they are not independent seeds. A score belongs to a "
            "trial's whole history, and not to the settings that it ended with."
        )
    elif rivals and any(row.num_seeds == 1 for row in order[: _MAX_RIVALS + 1]):
        yield (
            "One seed can show which trained model scored better, but not which setting is "
            "better: another seed may reverse the order. To find out, run three seeds or more."
        )


def on_fairness(rows: Sequence[Row], metric: Column, unit: str) -> Iterator[str]:
    """Whatever could make the rows' means mislead."""
    contenders = [row for row in rows if row.is_ranked]
    runs = [run for row in contenders for run in row.counted_runs]
    ends = sorted({run.measured_steps(metric)[-1] for run in runs})
    if contenders and (step := contenders[0].step) is not None:
        yield f"All are read at {unit} {step:.0f}, the last at which every run has a score."
    elif len(ends) > 1:
        yield (
            f"Each run is read at its last score, between {unit}s {ends[0]:.0f} and "
            f"{ends[-1]:.0f}, so the length of training is part of any difference."
        )
    if stopped := [row for row in rows if row.seeds and not row.is_ranked]:
        seeds = any(row.step is not None for row in stopped)
        yield (
            f"Not ranked: {counted(len(stopped), 'setting')} stopped early, which might have "
            "caught up later."
            + (" The seeds of each are all read where the first was stopped." if seeds else "")
        )
    if partial := [row for row in rows if row.seeds and row.left_out]:
        cases = [f"{row.absences}{f' of {row.label}' * (len(rows) > 1)}" for row in partial]
        has_failed = any(set(row.left_out) != {"unfinished"} for row in partial)
        yield f"Left out of the mean: {listed(cases, _MAX_RIVALS)}." + (
            " If training made them fail, the mean of the rest is too good." if has_failed else ""
        )
    if absent := [f"{row.label} ({row.remark})" for row in rows if not row.seeds]:
        yield f"Not ranked: {listed(absent, _MAX_RIVALS)}."
    if any(row.num_repeats for row in rows):
        yield "Runs with the same settings and the same seed count as one. Vary seed instead."
    if any(row.cell(metric).endswith("?") for row in rows if row.num_seeds > 1):
        yield "±? means that all seeds scored the same, which does not show that the next one will."


def on_grading(rows: Sequence[Row], metric: Column, naming: Naming) -> Iterator[str]:
    runs = [run for row in rows for run in row.counted_runs]
    rewards = ["reward", "reward_weights"]
    graders = ["dataset", *rewards, "overlong_buffer_tokens"]
    if metric.keys[0].startswith("evaluation/"):
        has_own = all(naming.values[run].get("eval_reward") for run in runs)
        graders = ["eval_dataset", "eval_reward", *([] if has_own else rewards)]
    graders += ["answer_key", "env", "env_config"]
    known = [run for run in runs if naming.values[run]]
    keys = {k.split("/")[0] for k in naming.keys if len({naming.identity(r, k) for r in known}) > 1}
    if varied := [key for key in graders if key in keys]:
        yield f"The runs differ in {listed(varied)}, so their scores may not be comparable."


def _against(best: Row, rival: Row, metric: Column, mode: str, tried: int) -> str:
    ours, theirs = best.values(metric), rival.values(metric)
    shared = [seed for seed in ours if seed in theirs]
    are_paired = len(shared) == min(len(ours), len(theirs)) > 1
    if are_paired:
        ours, theirs = ({seed: side[seed] for seed in shared} for side in (ours, theirs))
    basis, by_prompt = [], []
    if min(len(ours), len(theirs)) > 1:
        unpaired = f"{len(ours)} and {len(theirs)} unpaired seeds"
        basis.append(f"{len(ours)} paired seeds" if are_paired else unpaired)
    has_seeds = bool(basis)

    a, b = _scores(best, ours, metric), _scores(rival, theirs, metric)
    if a and b:
        tables = [*a.values(), *b.values()]
        prompts = [prompt for prompt in tables[0] if all(prompt in table for table in tables)]
        # An env may draw its held-out problems from the seed, and then pairs of seeds share them.
        by_seed = a.keys() == b.keys() and all(a[seed].keys() == b[seed].keys() for seed in a)
        is_whole = all(len(table) == len(prompts) for table in tables)
        if len(prompts) > 1 and (is_whole or not by_seed):
            ours, theirs = ({s: fmean(t[s][p] for p in prompts) for s in t} for t in (a, b))
            by_prompt = [
                fmean(t[p] for t in a.values()) - fmean(t[p] for t in b.values()) for p in prompts
            ]
            basis.append(f"{len(prompts)} {'paired prompts' if is_whole else 'prompts in common'}")
        elif not by_seed:
            return f"{rival.label} was scored on other prompts, so the scores cannot be compared."
    if not basis:
        return ""

    found = lead(
        list(ours.values()),
        list(theirs.values()),
        are_paired=are_paired,
        by_prompt=by_prompt,
        num_settings=tried,
    )
    size = abs(found.mean) if abs(found.mean) > 1e-12 else 0.0
    side = "behind" if (found.mean > 0) == (mode == "max") else "ahead"
    gap = f"is {side} by {format_value(size, metric.unit)}" if size else "is level"
    on = f"on {listed(basis)}"
    if found.margin is None:
        return f"{rival.label} {gap} {on}, with no spread to measure the noise by."
    gap += f" ±{format_value(found.margin, metric.unit)}"
    if size <= found.margin:
        return f"{rival.label} {gap} {on}: within the noise."
    beyond = "more than the noise" if has_seeds else "more than the luck of the prompts"
    return f"{rival.label} {gap} {on}: {beyond}."


def _scores(row: Row, seeds: dict[Hashable, float], metric: Column) -> _Scores:
    """By seed and prompt. Empty unless every run has them."""
    scores: _Scores = {}
    for seed in seeds if metric.keys == SCORE.keys else ():
        first, *repeats = (prompt_scores(run, row.step) for run in row.seeds[seed])
        if not first or any(repeat.keys() != first.keys() for repeat in repeats):
            return {}
        scores[seed] = {p: fmean(table[p] for table in (first, *repeats)) for p in first}
    return scores
