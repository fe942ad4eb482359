"""Why a run learns nothing, or the wrong thing. Each rule names one cause."""

import math
from collections.abc import Mapping
from typing import Any

from rllib_llm.reporting.facts import HISTORY, LIKELIER_ANSWER_KEY, Facts, Finding, mean
from rllib_llm.reporting.formats import format_setting, format_value
from rllib_llm.reporting.text import plain

TIED_SHARE = 0.85
CUT_OFF_SHARE = 0.5
BLOCKING_SHARE = 0.7
FOUND_SHARE, MOSTLY = 0.15, 0.8
USUAL_GROUP_SIZE = 8
LENGTH_PREFERENCE = 0.7
LENGTH_PREFERENCE_ALONE = 0.9  # Without references, right replies cannot be set apart.
ENTROPY_RISE = 1.5
ENTROPY_FLOOR = 0.01
STILL_ENTROPY = 0.01
ENTROPY_SHARE_OF_PEAK = 0.1
# These are shares of the highest score so far.
NOTHING, UNSOLVED, SOLVED = 0.15, 0.7, 0.9
# Published recipes use about 1e-6 for all weights, and ten times that or more for an adapter.
USUAL_RATE, USUAL_LORA_RATE = 1e-6, 1e-5
TOY_PARAMETERS = 20_000_000  # A smaller model may well need a rate of 1e-2.
FLAT_RESULTS_AT_A_LOW_RATE = 6
FLAT_RESULTS = 10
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
    span = f"Rates for {kind} run from {format_setting(usual)} to {format_setting(100 * usual)}."
    if 0 < rate < usual / 5:
        return f"{facts.setting('lr')} is likely too low to move the model. {span}"
    if rate > 500 * usual and num_parameters >= TOY_PARAMETERS:
        return f"{facts.setting('lr')} is likely to damage a pretrained model. {span}"
    return None


def rate_too_high(facts: Facts) -> Finding:
    damage = _entropy_has_jumped(facts) or _reward_has_collapsed(facts) or _has_seized_up(facts)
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
    if num_results < needed or mean(facts.recent("tied")) >= TIED_SHARE or _has_moved(facts):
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
    if not (has_shrunk and facts.start("tied") <= 0.5 and _earns_nothing(facts)):
        return None
    return (
        f"Replies shrank from {format_value(start)} to {format_value(length)} tokens and no longer "
        "score: the length penalty outweighed the reward.",
        f"Lower {facts.setting('overlong_buffer_tokens')}, raise max_response_tokens, or scale the "
        "reward up with reward_weights.",
    )


def wrong_answer_column(facts: Facts) -> Finding:
    column = facts.values.get(LIKELIER_ANSWER_KEY)
    if not (column and isinstance(column, str) and _earns_nothing(facts)):
        return None
    name = repr(plain(column, 40))
    return (
        f"{_nothing_earned(facts)} They do not hold the reference answer, but many hold the "
        f"column {name}.",
        f"The answer column looks wrong. Set {facts.setting('answer_key')} to {name}.",
    )


def grader_wants_another_format(facts: Facts) -> Finding:
    if not _earns_nothing(facts):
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
    is_obstacle = 1 - tied <= size * (1 - share) + 0.1 and not facts.lowest >= _full_marks(facts)
    is_stuck = is_obstacle and min(share, tied) >= BLOCKING_SHARE
    shares = facts.recent("cut_off")
    # A model often learns to end its replies in time, and that needs no advice.
    patience = FLAT_RESULTS * (1 if is_obstacle else 2)
    is_flat = len(shares) >= patience and not _has_moved(facts)
    is_lasting = is_obstacle and len(shares) == HISTORY and min(shares) > CUT_OFF_SHARE
    is_unknown = math.isnan(facts["tied"])  # Another trainer's log says no more than the share.
    if not (is_stuck or is_flat or is_lasting or is_unknown) or _has_learned(facts):
        return None
    if not is_stuck and facts.level("found") - facts.level("unpaid") >= 2 * FOUND_SHARE:
        return None  # They have answered by then.
    return (
        f"{share:.0%} of replies are cut off before they end.",
        f"Raise {facts.setting('max_response_tokens')}, or ask for shorter answers.",
    )


def task_too_hard(facts: Facts) -> Finding:
    # In small batches, a few results may earn nothing by chance.
    if not (_earns_nothing(facts) and mean(facts.recent("tied")) >= TIED_SHARE):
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
    was_solved = facts.start("reward") >= (SOLVED - 0.1) * facts.highest
    is_early = facts.count <= 2 * facts.window
    if not (is_early and was_solved and _is_solved(facts) and facts.level("tied") >= 0.5):
        return None
    return (
        f"The task is too easy: the reward starts at {format_value(facts.level('reward'))}, and "
        f"{facts.level('tied'):.0%} of groups tie, which teaches nothing.",
        "Use a harder dataset or a stricter reward. If only some prompts are hard, set "
        "curriculum: difficulty.",
    )


def groups_tie(facts: Facts) -> Finding:
    tied = facts.level("tied")
    if not tied >= 0.9 or _has_learned(facts) or not _is_graded(facts):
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
    if _has_learned(facts) or facts.has_risen("reward"):
        return None
    origin = f" from {format_value(peak)}" if peak > 2 * max(entropy, ENTROPY_FLOOR) else ""
    return (
        f"Entropy has collapsed{origin} to {format_value(entropy)}, so little is explored.",
        f"If reward is still low, lower {facts.setting('lr')} or raise entropy_coeff.",
    )


def _entropy_has_jumped(facts: Facts) -> str | None:
    start, last = facts.start("token_entropy"), facts.recent("token_entropy", 2)
    if len(last) < 2 or not min(last) >= max(start + ENTROPY_RISE, ENTROPY_RISE * start):
        return None
    if facts["teacher_kl"] < facts.start("teacher_kl"):
        return None  # It is taking on its teacher's entropy.
    # Replies that wander more, but also score more, are no damage.
    best = max(facts.start("reward"), facts.best_level)
    if facts["reward"] > facts.start("reward") and facts["reward"] >= UNSOLVED * best:
        return None
    return f"entropy went from {format_value(start)} to {format_value(last[-1])}"


def _reward_has_collapsed(facts: Facts) -> str | None:
    if facts.count <= facts.window or facts.config.get("curriculum"):
        return None  # A curriculum lowers the reward on purpose.
    best, now = max(facts.start("reward"), facts.best_level), facts.level("reward")
    if not best - now > 0.6 * (best - min(0.0, facts.worst_level)) > 0:
        return None
    least = max(5 * facts.noise("reward"), 0.2 * (facts.highest - facts.lowest))
    is_clear = facts.count > 3 * facts.window and best - now > least
    earlier_ties = mean(facts.recent("tied")[: -facts.window])
    start, entropy = facts.start("token_entropy"), facts.level("token_entropy")
    has_changed = entropy > 2 * start or entropy < start / 2
    if is_clear or (earlier_ties <= 0.5 and has_changed and _earns_nothing(facts)):
        return f"the reward fell from {format_value(best)} to {format_value(now)}"
    return None


def _has_seized_up(facts: Facts) -> str | None:
    """The model has settled on replies that earn no more than those it began with."""
    start, tied = facts.start("tied"), facts.level("tied")
    is_sudden = facts.count <= 2 * facts.window and start < 1
    if facts.is_resumed or not (tied >= 0.6 and (is_sudden or tied - start >= 0.4)):
        return None
    first = facts.start("token_entropy")
    entropy = max(facts.recent("token_entropy", 2), default=math.nan)
    gain = facts.level("reward") - facts.start("reward")
    has_fallen = entropy < min(first / 3, first - 0.5) and not _has_learned(facts)
    if has_fallen and gain <= 0.05 * (facts.highest - facts.lowest):
        return (
            f"entropy fell from {format_value(first)} to {format_value(entropy)} and "
            f"{tied:.0%} of groups now tie, with no gain in reward"
        )
    return None


def _has_moved(facts: Facts) -> bool:
    """Whether the reward has risen or the policy has sharpened, or else there is no telling."""
    if not facts.recent("reward"):
        return True
    rise = mean(facts.recent("reward", HISTORY // 2)) - facts.start("reward")
    has_risen = facts.has_risen("reward") or rise > 3 * facts.noise("reward")
    return has_risen or facts.level("token_entropy") < 0.5 * facts.start("token_entropy")


def _earns_nothing(facts: Facts) -> bool:
    if not (facts.level("tied") >= TIED_SHARE and _is_graded(facts)):
        return False
    # What every reply gets, as for its format, is a floor if most of them lack the answer.
    has_floor = facts.level("found") < MOSTLY and facts.lowest < _full_marks(facts)
    floor = max(facts.lowest, 0) if has_floor and not _is_solved(facts) else 0
    return facts.level("reward") - floor <= NOTHING * max(facts.highest - floor, 0) + 1e-9


def _is_graded(facts: Facts) -> bool:
    return not facts["failed"] >= 0.5


def _nothing_earned(facts: Facts) -> str:
    if facts["lowest"] == facts["highest"]:
        return f"All replies score {facts['lowest']:.3g}."
    return f"Replies almost never score, and {facts.level('tied'):.0%} of groups tie."


def _has_learned(facts: Facts) -> bool:
    floor = max(facts.lowest, 0)
    is_high = facts.level("reward") - floor >= UNSOLVED * (facts.highest - floor) > 0
    return is_high or _is_solved(facts)


def _is_solved(facts: Facts) -> bool:
    floor = max(facts.lowest, 0) if _scores_vary(facts) else 0
    if not facts.level("reward") - floor >= SOLVED * (facts.highest - floor) > 0:
        return False
    if _scores_vary(facts):
        return facts.highest >= min(_full_marks(facts), facts.number("eval_pass_threshold", 1.0))
    # A constant score may be any part of the scale, so the replies have a say.
    found = facts.level("found")
    return found >= MOSTLY or (facts.highest == _full_marks(facts) and not found < FOUND_SHARE)


def _full_marks(facts: Facts) -> float:
    """If every reward runs up to 1."""
    weights, rewards = facts.config.get("reward_weights"), facts.config.get("reward")
    if isinstance(weights, list | tuple):
        return sum(w for w in weights if isinstance(w, int | float) and w > 0)
    return len(rewards) if isinstance(rewards, list | tuple) else 1.0


def _scores_vary(facts: Facts) -> bool:
    return facts.lowest < facts.highest
