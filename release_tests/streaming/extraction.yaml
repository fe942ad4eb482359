# A runner that streams its groups and samples ahead of the learner.
streaming:
  run: GRPO
  stop: {training_iteration: 24}
  pass_criteria:
    evaluation/initial_score/mean: {max: 0.2}
    evaluation/score/mean: 0.8
    rollout/staleness/max: {max: 1}
    rollout/logprob_gap: {max: 0.5}  # a stale sampler differs by design
    hints/count: {max: 0}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: ../../tune_configs/extraction.py:training_rows
    eval_dataset: ../../tune_configs/extraction.py:held_out_rows
    reward: ../../tune_configs/extraction.py:answer_share
    eval_reward: exact_match
    evaluation_interval: 24
    export_at_end: false
    max_response_tokens: 12
    overlong_buffer_tokens: 6  # without it, a stale sampler can settle on repeating the prompt
    num_unique_prompts_per_iter: 8
    lr: 1e-5  # at twice this, one update moves a log-prob by 0.2, so samples are far off-policy
    num_env_runners: 1
    max_staleness: 1
    streaming: true
