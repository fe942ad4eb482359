"""Results in the shapes that the algorithms give them."""

import json
import math

HOSTILE = "[bold red]x[/] \x1b[2J\x1b]0;title\x07 <script>alert(1)</script>\r\n\u202eend $a^$"


def language_model_result(iteration=1, **changes):
    """A healthy iteration. In `changes`, a double underscore stands for a slash."""
    reward = 0.1 * iteration
    result = {
        "training_iteration": iteration,
        "time_total_s": 9.0 * iteration,
        "critic/score/mean": reward,
        "critic/score/min": 0.0,
        "critic/score/max": 1.0,
        "critic/advantages/max": 3.74999,
        "critic/vf_loss": math.nan,
        "rollout/unfiltered_score/mean": reward,
        "rollout/tied_group_ratio": 0.25,
        "rollout/logprob_gap": 1e-6,
        "rollout/staleness/max": 0,
        "rollout/reward_failure_ratio": 0.0,
        "rollout/reward_timeouts": 0,
        "rollout/env_failures": 0,
        "reward/correct/mean": reward,
        "evaluation/score/mean": 0.5,
        "evaluation/initial_score/mean": 0.125,
        "response_length/mean": 11.5,
        "response_length/clip_ratio": 0.1,
        "actor/entropy": 0.8,
        "actor/pg_loss": 0.2,
        "actor/loss": 0.2,
        "actor/grad_norm": 1.5,
        "actor/lr": 2e-5,
        "actor/ppo_kl": 0.0002,
        "actor/pg_clipfrac": 0.001,
        "actor/optimizer_steps": 2,
        "actor/skipped_updates": 0,
        "timing_s/gen": 3.0,
        "timing_s/dataloading": 3.0,
        "timing_s/update_actor": 6.0,
        "perf/time_per_step": 9.0,
        "num_prompts_lifetime": 8 * iteration,
        "num_episodes_lifetime": 64 * iteration,
        "num_sequences_trained_lifetime": 60 * iteration,
        "num_tokens_lifetime": 3840 * iteration,
        "num_optimizer_steps_lifetime": 2 * iteration,
        "epochs": iteration / 8,
        "setup": "135M parameters, torch engine, cpu, fp32, 8 prompts x 8",
        "sample": json.dumps({"prompt": "Who sent it?", "completion": HOSTILE, "score": 0.5}),
        "notes": "[]",
    }
    return result | {key.replace("__", "/"): value for key, value in changes.items()}


def old_stack_result():
    episodes = {
        "episode_reward_mean": 1.2105263157894737,
        "episode_reward_min": 0.0,
        "episode_len_mean": 717.4868,
        "policy_reward_mean": {},
        "custom_metrics": {"lives_mean": 3.0},
        "hist_stats": {"episode_reward": [0.0, 2.0, 6.0] * 50},
    }
    counters = {"num_env_steps_sampled": 25250, "num_env_steps_trained": 25250}
    learner = {"default_policy": {"learner_stats": {"total_loss": 27.17, "entropy": 0.6}}}
    return {
        "info": {"learner": learner, **counters},
        "sampler_results": episodes,
        "counters": counters,
        **episodes,
        **counters,
        "training_iteration": 1,
        "pid": 4242,
        "config": {"lr": 0.0005},
    }


def write_lines(file, results):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(result) + "\n" for result in results))
    return file
