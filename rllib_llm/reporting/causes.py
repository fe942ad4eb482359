"""Why a run learns nothing, or the wrong thing. Each rule names one cause."""

import math
from collections.abc import Mapping
from typing import Any

from rllib_llm.reporting import signs
from rllib_llm.reporting.facts import HISTORY, LIKELIER_ANSWER_KEY, Facts, Finding, mean
from rllib_llm.reporting.formats import format_setting, format_value
from rllib_llm.reporting.signs import FOUND_SHARE, SOLVED, TIED_SHARE
from rllib_llm.reporting.text import plain

CUT_OFF_SHARE = 0.5
BLOCKING_SHARE = 0.7
USUAL_GROUP_SIZE = 8
LENGTH_PREFERENCE = 0.7
LENGTH_PREFERENCE_ALONE = 0.9  # Without references, right replies cannot be set apart.
ENTROPY_FLOOR = 0.01
STILL_ENTROPY = 0.01
ENTROPY_SHARE_OF_PEAK = 0.1
# Published recipes use about 1e-6 for all weights, and ten times that or more for an adapter.
USUAL_RATE, USUAL_LORA_RATE = 1e-6, 1e-5
RATE_SPAN = 100  # The highest of them use so many times that.
TOY_PARAMETERS = 20_000_000  # A smaller model may well need a rate of 1e-2.
FLAT_RESULTS_AT_A_LOW_RATE = 6
FLAT_RESULTS = 10
GROUPS_IN_A_STALL = 48
SEE_REPLIES = "`rllib-llm check --sample 4` shows replies beside their references."


def usual_rate(facts: Facts) -> float:
    has_adapter = facts.config.get("lora_rank") or facts.config.get("lora_adapter")
    return USUAL_LORA_RATE if has_adapter else USUAL_RATE


def unusual_rate(config: Mapping[str, Any], num_parameters: int) -> str | None:
    """What can be said of the rate before any training."""
    facts = Facts()
    facts.config = config
    rate, usual = facts.number("lr"), usual_rate(facts)
    kind = "an adapter" if usual == USUAL_LORA_RATE else "all weights"
    highest = format_setting(RATE_SPAN * usual)
    span = f"Rates for {kind} run from {format_setting(usual)} to {highest}."
    if 0 < rate < usual / 5:
        return f"{facts.setting('lr')} is likely too low to move the model. {span}"
    if rate > 500 * usual and num_parameters >= TOY_PARAMETERS:
        return f"{facts.setting('lr')} is likely to damage a pretrained model. {span}"
    return None


def rate_too_high(facts: Facts) -> Finding:
    is_steep = facts.number("lr", facts["rate"]) > RATE_SPAN * usual_rate(facts)
    damage = (
        signs.entropy_has_jumped(facts)
        or signs.reward_has_collapsed(facts)
        or signs.has_seized_up(facts)
        or (is_steep and signs.has_stopped_earning(facts))
    )
    if not damage:
        return None
    bonus = f", or {facts.setting('entropy_coeff')}" * (facts.number("entropy_coeff") > 0)
    return (
        f"The updates are damaging the model: {damage}.",
        f"Lower {facts.setting('lr')} tenfold{bonus}, and start from before the damage.",
    )


def rate_too_low(facts: Facts) -> Finding:
    rate, usual = facts.number("lr", facts["rate"]), usual_rate(facts)
    entropies = facts.recent("token_entropy")
    if facts.is_resumed or facts.count > 10 * HISTORY or not entropies:
        return None
    if rate < usual / 2:
        needed = FLAT_RESULTS_AT_A_LOW_RATE
    elif 0 < max(entropies) - min(entropies) < STILL_ENTROPY * min(entropies):
        needed = FLAT_RESULTS
    elif rate <= 2 * usual:
        needed = HISTORY
    else:
        return None
    # Results during a warm-up do not count.
    num_results = sum(used >= rate / 2 for used in facts.recent("rate"))
    if num_results < needed or mean(facts.recent("tied")) >= TIED_SHARE or signs.has_moved(facts):
        return None
    adapter = ": an adapter needs ten times the rate of full training, or more"
    return (
        f"Nothing has moved in {facts.count} iterations, although groups differ: the reward is "
        f"still about {format_value(facts.level('reward'))}.",
        f"Raise {facts.setting('lr')} to {format_setting(10 * max(rate, usual))}"
        f"{adapter * (usual == USUAL_LORA_RATE)}.",
    )


def held_out_falls(facts: Facts) -> Finding:
    best, now = facts.best_held_out, facts["held_out"]
    margin = 0.75 * (facts["held_out_high"] - facts["held_out_low"])
    if not best.score - now > max(margin, 0.05 * abs(best.score)):
        return None
    reward = facts.level("reward")
    if not reward - best.reward > max(1.5 * facts.noise("reward"), 0.05 * abs(best.reward)):
        return None
    return (
        f"The training reward rose from {format_value(best.reward)} to {format_value(reward)} "
        f"while the held-out score fell from {format_value(best.score)} to {format_value(now)}.",
        "The model exploits the reward, or overfits the dataset; `rllib-llm explain` shows what it "
        f"was paid for. Mend reward or dataset, or raise {facts.setting('kl_coeff')}.",
    )


def length_wins(facts: Facts) -> Finding:
    known = facts.recent("length_preference", facts.window)
    if len(known) < min(2, facts.window) or not abs(lean := mean(known)) >= LENGTH_PREFERENCE:
        return None
    whatever = ", right or wrong" * (facts["found"] >= 0)
    if not whatever and abs(lean) < LENGTH_PREFERENCE_ALONE:
        return None
    return (
        f"Length alone can win the reward: the {'longer' if lean > 0 else 'shorter'} of two "
        f"replies scores more in {(1 + abs(lean)) / 2:.0%} of cases{whatever}.",
        "Unless that is the aim, make reward pay for the answer, or lower the length's share in "
        "reward_weights.",
    )


def length_penalty_wins(facts: Facts) -> Finding:
    start, length = facts.start("length"), facts.level("length")
    has_shrunk = facts.config.get("overlong_buffer_tokens") and length < start / 2
    if not (has_shrunk and facts.start("tied") <= 0.5 and signs.earns_nothing(facts)):
        return None
    return (
        f"Replies shrank from {format_value(start)} to {format_value(length)} tokens and no longer "
        "score: the length penalty outweighed the reward.",
        f"Lower {facts.setting('overlong_buffer_tokens')}, raise max_response_tokens, or scale the "
        "reward up with reward_weights.",
    )


def wrong_answer_column(facts: Facts) -> Finding:
    column = facts.values.get(LIKELIER_ANSWER_KEY)
    if not (column and isinstance(column, str) and signs.earns_nothing(facts)):
        return None
    name = repr(plain(column, 40))
    return (
        f"{_nothing_earned(facts)} They do not hold the reference answer, but many hold the "
        f"column {name}.",
        f"The answer column looks wrong. Set {facts.setting('answer_key')} to {name}.",
    )


def grader_wants_another_format(facts: Facts) -> Finding:
    if not signs.earns_nothing(facts):
        return None
    if not (unpaid := facts.level("unpaid")) >= max(FOUND_SHARE, 0.8 * facts.level("found")):
        return None
    return (
        f"{unpaid:.0%} of replies hold the reference answer, yet score nothing: the grader wants "
        "another format.",
        f"Loosen reward, or show the format in system_prompt. {SEE_REPLIES}",
    )


def replies_cut_off(facts: Facts) -> Finding:
    if not (share := facts.level("cut_off")) > CUT_OFF_SHARE:
        return None
    # If more groups differ than the finished replies can account for, the others score too.
    size, tied = facts.number("generations_per_prompt", USUAL_GROUP_SIZE), facts.level("tied")
    is_obstacle = 1 - tied <= size * (1 - share) + 0.1 and not facts.lowest >= signs.full_marks(
        facts
    )
    # A model that ended or scored a moment ago may be damaged, which takes a result or two to show.
    fewest_cut_off = min(facts.recent("cut_off", facts.window))
    fewest_tied = min(facts.recent("tied", facts.window), default=math.nan)
    is_steady = fewest_cut_off > CUT_OFF_SHARE and fewest_tied >= BLOCKING_SHARE
    is_stuck = is_obstacle and is_steady and share >= BLOCKING_SHARE
    shares = facts.recent("cut_off")
    # A model often learns to end its replies in time, and that needs no advice.
    patience = FLAT_RESULTS * (1 if is_obstacle else 2)
    is_flat = len(shares) >= patience and not signs.has_moved(facts)
    is_lasting = is_obstacle and len(shares) == HISTORY and min(shares) > CUT_OFF_SHARE
    is_unknown = math.isnan(facts["tied"])  # Another trainer's log says no more than the share.
    if not (is_stuck or is_flat or is_lasting or is_unknown) or signs.has_learned(facts):
        return None
    if not is_stuck and facts.level("found") - facts.level("unpaid") >= 2 * FOUND_SHARE:
        return None  # They have answered by then.
    return (
        f"{share:.0%} of replies are cut off before they end.",
        f"Raise {facts.setting('max_response_tokens')}, or ask for shorter answers.",
    )


def task_too_hard(facts: Facts) -> Finding:
    has_always_tied = mean(facts.recent("tied")) >= TIED_SHARE
    if not (has_always_tied and signs.earns_nothing(facts)):
        return None
    if facts.level("cut_off") >= BLOCKING_SHARE or not signs.ties_are_no_chance(facts, HISTORY):
        return None
    if math.isnan(facts.level("found")):
        cause = "The task is too hard for this model, or the reward cannot be won."
    else:
        cause = "They rarely hold the reference answer, so the task is too hard for this model."
    return (
        f"{_nothing_earned(facts)} {cause}",
        "Add easier prompts to dataset, give partial credit, or start from a stronger model_id "
        f"or from SFT. {SEE_REPLIES}",
    )


def task_too_easy(facts: Facts) -> Finding:
    # What a single update brings about, the model knew already.
    was_solved = max(facts.recent("reward")[:2], default=math.nan) >= (SOLVED - 0.1) * facts.highest
    is_early = facts.count <= 2 * facts.window
    if not (is_early and was_solved and signs.is_solved(facts) and facts.level("tied") >= 0.5):
        return None
    return (
        f"The task is too easy: the reward is already {format_value(facts.level('reward'))}, and "
        f"{facts.level('tied'):.0%} of groups tie, which teaches nothing.",
        "Use a harder dataset or a stricter reward. If only some prompts are hard, set "
        "curriculum: difficulty.",
    )


def groups_tie(facts: Facts) -> Finding:
    tied = facts.level("tied")
    if not tied >= 0.9 or signs.has_learned(facts) or not signs.is_graded(facts):
        return None
    num_results = max(facts.window, math.ceil(GROUPS_IN_A_STALL / facts.groups_per_result))
    if not signs.ties_are_no_chance(facts, num_results):
        return None
    evidence = f"{tied:.0%} of groups tie, and a tied group teaches nothing."
    if facts["lowest"] == facts["highest"]:
        return f"{evidence} Every reply scores {facts['lowest']:.3g}.", (
            f"Check that reward tells replies apart. {SEE_REPLIES}"
        )
    drawn = "Set curriculum: difficulty, give" if not facts.config.get("curriculum") else "Give"
    return evidence, (
        f"{drawn} partial credit, or raise {facts.setting('generations_per_prompt')}."
    )


def entropy_collapses(facts: Facts) -> Finding:
    entropy, peak = facts["entropy"], facts.peak_entropy
    # The entropy of continuous actions may fall below zero, and that is no collapse.
    if not (0 <= entropy < ENTROPY_FLOOR or facts["token_entropy"] < ENTROPY_SHARE_OF_PEAK * peak):
        return None
    # A model that has learned its task is rightly sure of its replies.
    if signs.has_learned(facts) or facts.has_risen("reward"):
        return None
    origin = f" from {format_value(peak)}" if peak > 2 * max(entropy, ENTROPY_FLOOR) else ""
    return (
        f"Entropy has collapsed{origin} to {format_value(entropy)}, so little is explored.",
        f"If reward is still low, lower {facts.setting('lr')} or raise entropy_coeff.",
    )


def _nothing_earned(facts: Facts) -> str:
    if facts["lowest"] == facts["highest"]:
        return f"All replies score {facts['lowest']:.3g}."
    return f"Replies almost never score, and {facts.level('tied'):.0%} of groups tie."
