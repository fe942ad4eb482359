"""The names that verl's dashboards use."""

_SPREADS = (
    "critic/advantages",
    "critic/returns",
    "critic/rewards",
    "critic/score",
    "global_seqlen",
    "prompt_length",
    "response_length",
)
_OTHERS = {
    "actor": "entropy grad_norm lr pg_clipfrac pg_clipfrac_lower pg_loss ppo_kl",
    "global_seqlen": "balanced_max balanced_min minmax_diff",
    "perf": "cpu_memory_used_gb max_memory_allocated_gb max_memory_reserved_gb mfu/actor "
    "throughput time_per_step total_num_tokens",
    "prompt_length": "clip_ratio",
    "response_length": "clip_ratio",
    "timing_per_token_ms": "adv gen update_actor",
}
VERL_METRICS = [
    "relative_seconds",
    *(f"{name}/{kind}" for name in _SPREADS for kind in ("max", "mean", "min")),
    *(f"{group}/{name}" for group, names in _OTHERS.items() for name in names.split()),
]
