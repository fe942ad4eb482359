"""The states that a run can be in, from which the rules tell a cause. A text is the evidence."""

import math

from rllib_llm.reporting.facts import HISTORY, Facts, mean
from rllib_llm.reporting.formats import format_value

TIED_SHARE = 0.85
FOUND_SHARE, MOSTLY = 0.15, 0.8
ENTROPY_RISE = 1.5
# These are shares of the highest score so far.
NOTHING, UNSOLVED, SOLVED = 0.15, 0.7, 0.9


def entropy_has_jumped(facts: Facts) -> str | None:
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


def reward_has_collapsed(facts: Facts) -> str | None:
    if facts.count <= facts.window or facts.config.get("curriculum"):
        return None  # A curriculum lowers the reward on purpose.
    best, now = max(facts.start("reward"), facts.best_level), facts.level("reward")
    if not best - now > 0.6 * (best - min(0.0, facts.worst_level)) > 0:
        return None
    least = max(5 * facts.noise("reward"), 0.2 * (facts.highest - facts.lowest))
    # The best of hundreds of levels is partly luck, so a long run must have kept it for a while.
    kept = facts.best_stretch if facts.count > HISTORY else best
    is_clear = facts.count > 3 * facts.window and kept - now > least
    earlier_ties = mean(facts.recent("tied")[: -facts.window])
    if is_clear or (earlier_ties <= 0.5 and _replies_have_changed(facts) and earns_nothing(facts)):
        return f"the reward fell from {format_value(best)} to {format_value(now)}"
    return None


def _replies_have_changed(facts: Facts) -> bool:
    """Their entropy has doubled or halved, or they have all at once stopped ending."""
    start, entropies = facts.start("token_entropy"), facts.recent("token_entropy", facts.window)
    if max(entropies, default=math.nan) > 2 * start or mean(entropies) < start / 2:
        return True
    before, *since = facts.recent("cut_off", facts.window + 1) or [math.nan]
    return before < 0.5 and min(since, default=0) >= 0.9


def has_stopped_earning(facts: Facts) -> str | None:
    """Weak evidence by itself, since a hard task has empty batches too."""
    start, last = facts.start("reward"), facts.recent("reward", 2)
    is_early = facts.window <= facts.count <= HISTORY and not facts.config.get("curriculum")
    has_earned = start > 0 and facts.start("tied") < 1
    if is_early and has_earned and len(last) == 2 and max(last) <= 0 and is_graded(facts):
        return f"the reward fell from {format_value(start)} to {format_value(last[-1])}"
    return None


def has_seized_up(facts: Facts) -> str | None:
    """The model has settled on replies that earn no more than those it began with."""
    start, tied = facts.start("tied"), facts.level("tied")
    is_sudden = facts.count <= 2 * facts.window and start < 1
    is_early = facts.count <= HISTORY and not facts.is_resumed
    if not (is_early and tied >= 0.6 and (is_sudden or tied - start >= 0.4)):
        return None
    first = facts.start("token_entropy")
    entropy = max(facts.recent("token_entropy", 2), default=math.nan)
    gain = facts.level("reward") - facts.start("reward")
    has_fallen = entropy < min(first / 3, first - 0.5) and not has_learned(facts)
    if has_fallen and gain <= 0.05 * (facts.highest - facts.lowest):
        return (
            f"entropy fell from {format_value(first)} to {format_value(entropy)} and "
            f"{tied:.0%} of groups now tie, with no gain in reward"
        )
    return None


def has_moved(facts: Facts) -> bool:
    """Whether the reward has risen or the policy has sharpened, or else there is no telling."""
    if not facts.recent("reward"):
        return True
    rise = mean(facts.recent("reward", HISTORY // 2)) - facts.start("reward")
    has_risen = facts.has_risen("reward") or rise > 3 * facts.noise("reward")
    return has_risen or facts.level("token_entropy") < 0.5 * facts.start("token_entropy")


def earns_nothing(facts: Facts) -> bool:
    if not (facts.level("tied") >= TIED_SHARE and is_graded(facts)):
        return False
    # What every reply gets, as for its format, is a floor if most of them lack the answer.
    has_floor = facts.level("found") < MOSTLY and facts.lowest < full_marks(facts)
    floor = max(facts.lowest, 0) if has_floor and not is_solved(facts) else 0
    return facts.level("reward") - floor <= NOTHING * max(facts.highest - floor, 0) + 1e-9


def ties_are_no_chance(facts: Facts, num_results: int) -> bool:
    """A few small batches can tie throughout, although one group in four would not."""
    shares = facts.recent("tied", num_results)
    num_groups = len(shares) * facts.groups_per_result
    # That is 2.3 standard errors. A single result is all that a preview has to go by.
    return facts.window == 1 or (bool(shares) and mean(shares) - num_groups**-0.5 >= 0.75)


def is_graded(facts: Facts) -> bool:
    return not facts["failed"] >= 0.5


def has_learned(facts: Facts) -> bool:
    floor = max(facts.lowest, 0)
    is_high = facts.level("reward") - floor >= UNSOLVED * (facts.highest - floor) > 0
    return is_high or is_solved(facts)


def is_solved(facts: Facts) -> bool:
    floor = max(facts.lowest, 0) if _scores_vary(facts) else 0
    if not facts.level("reward") - floor >= SOLVED * (facts.highest - floor) > 0:
        return False
    if _scores_vary(facts):
        return facts.highest >= min(full_marks(facts), facts.number("eval_pass_threshold", 1.0))
    # A constant score may be any part of the scale, so the replies have a say.
    found = facts.level("found")
    return found >= MOSTLY or (facts.highest == full_marks(facts) and not found < FOUND_SHARE)


def full_marks(facts: Facts) -> float:
    """If every reward runs up to 1."""
    weights, rewards = facts.config.get("reward_weights"), facts.config.get("reward")
    if isinstance(weights, list | tuple):
        return sum(w for w in weights if isinstance(w, int | float) and w > 0)
    return len(rewards) if isinstance(rewards, list | tuple) else 1.0


def _scores_vary(facts: Facts) -> bool:
    return facts.lowest < facts.highest
