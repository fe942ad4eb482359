# Two learners under DDP.
two-learners:
  run: GRPO
  stop: {training_iteration: 14}
  pass_criteria:
    evaluation/initial_score/mean: {max: 0.2}
    evaluation/score/mean: 0.8
    rollout/logprob_gap: {max: 1e-3}
    hints/count: {max: 0}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: ../../tune_configs/extraction.py:training_rows
    eval_dataset: ../../tune_configs/extraction.py:held_out_rows
    reward: ../../tune_configs/extraction.py:answer_share
    eval_reward: exact_match
    evaluation_interval: 14
    eval_num_prompts: 40
    export_at_end: false
    max_response_tokens: 12
    overlong_buffer_tokens: 6  # a length penalty makes a smaller batch do
    num_unique_prompts_per_iter: 4
    lr: 2e-5
    num_learners: 2
    num_cpus_per_learner: 0.9  # so that it fits on two cores
