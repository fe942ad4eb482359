"""What goes wrong in the machinery of a run: its graders, sampler, gradients and waits."""

import math

from rllib_llm.reporting.facts import Facts, Finding
from rllib_llm.reporting.formats import format_value

_LOGPROB_GAP = 0.05  # Rounding alone gives about 0.01 in bf16.
_LOGPROB_GAP_FP32 = 0.005
_STALE_LOGPROB_GAP = 0.25  # Runs that learn well show up to 0.2, which importance weights correct.
_KL_PER_UPDATE = 0.1
_CLIPPED_SHARE = 0.2
_MASKED_SHARE = 0.2
_FAILED_SHARE = 0.05
_WAITING_SHARE = 0.5
_NEAR_ZERO_LOSS = 0.01


def sampler_disagrees(facts: Facts) -> Finding:
    is_exact = facts.config.get("precision") in ("fp32", "float32")
    limit = _LOGPROB_GAP_FP32 if is_exact else _LOGPROB_GAP
    if facts["gap"] > limit and not facts["staleness"] > 0:
        return (
            f"Sampler and learner disagree by {format_value(facts['gap'])} per token in log-prob, "
            "which is more than rounding.",
            "Check engine_kwargs and precision; engine: torch samples as the learner does.",
        )
    return None


def samples_are_stale(facts: Facts) -> Finding:
    if facts["gap"] > _STALE_LOGPROB_GAP and facts["staleness"] > 0:
        return (
            f"The policy has moved by {format_value(facts['gap'])} per token in log-prob since its "
            "rollouts were sampled.",
            f"Lower {facts.setting('max_staleness')} or lr.",
        )
    return None


def tokens_masked(facts: Facts) -> Finding:
    if facts["masked"] > _MASKED_SHARE:
        stale = f", or lower {facts.setting('max_staleness')} or lr" * (facts["staleness"] > 0)
        return (
            f"{facts['masked']:.0%} of tokens are outside importance_mask, and teach nothing.",
            f"Widen importance_mask{stale}.",
        )
    return None


def policy_jumps(facts: Facts) -> Finding:
    if abs(facts["kl"]) > _KL_PER_UPDATE or facts["clipped"] > _CLIPPED_SHARE:
        signs = [] if math.isnan(facts["kl"]) else [f"KL {format_value(facts['kl'])}"]
        if facts["clipped"] >= 0:
            signs.append(f"{facts['clipped']:.0%} of tokens clipped")
        batches = ", num_batches_per_update" if facts["clipped"] >= 0 else ""
        return (
            f"The policy moves too far per update: {', '.join(signs)}.",
            f"Lower {facts.setting('lr')}{batches} or num_epochs.",
        )
    return None


def rewards_fail(facts: Facts) -> Finding:
    if facts["failed"] >= _FAILED_SHARE:
        evidence = f"The reward fails on {facts['failed']:.0%} of replies"
        if facts["timeouts"] > 0:
            return (
                f"{evidence}, {facts['timeouts']:.0f} of them by time-out.",
                f"Speed it up, or raise {facts.setting('reward_timeout_s')}.",
            )
        return f"{evidence}.", (
            "The rollouts' error column says why; on_reward_error sets what such replies get."
        )
    return None


def environment_fails(facts: Facts) -> Finding:
    if facts["env_failures"] > 0:
        return (
            f"The env or agent keeps failing: {facts['env_failures']:.0f} of the last episodes.",
            f"The rollouts' error column says why; if it is slow, raise "
            f"{facts.setting('env_timeout_s')}.",
        )
    return None


def updates_skipped(facts: Facts) -> Finding:
    if facts["skipped"] > 0:
        return (
            f"The gradient was not finite in {facts['skipped']:.0f} of the updates, now skipped.",
            f"Lower {facts.setting('lr')}, or raise precision.",
        )
    return None


def learner_waits(facts: Facts) -> Finding:
    return None if facts.config.get("max_staleness") == 0 else _waiting(facts)


def learner_takes_turns(facts: Facts) -> Finding:
    """An on-policy learner waits by design, so this is only a way to go faster."""
    return _waiting(facts) if facts.config.get("max_staleness") == 0 else None


def loss_near_zero(facts: Facts) -> Finding:
    is_grpo = facts["grad_norm"] > 0 and math.isnan(facts["value_loss"])
    if is_grpo and abs(facts["policy_loss"]) < _NEAR_ZERO_LOSS and facts.has_risen("reward"):
        return (
            f"A GRPO loss near zero ({format_value(facts['policy_loss'])}) is normal: advantages "
            "cancel within each group, but their gradients do not.",
            "It says nothing about progress.",
        )
    return None


def _waiting(facts: Facts) -> Finding:
    if facts.config.get("num_env_runners") == 0 or facts.config.get("colocate") is True:
        return None  # Sampler and learner take turns on one device, so nothing is idle.
    if facts["waiting"] > _WAITING_SHARE * (total := facts["waiting"] + facts["updating"]) > 0:
        other = ""
        if facts.config.get("max_staleness") == 0:
            other = ", or set max_staleness to 1 to sample during updates"
        elif facts.config.get("streaming") is False:
            other = ", or set streaming: true so that no batch waits for its slowest reply"
        return (
            f"The learner waits for data {facts['waiting'] / total:.0%} of the time.",
            f"Raise {facts.setting('num_env_runners')}{other}.",
        )
    return None
