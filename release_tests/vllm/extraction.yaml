# Sampling through vLLM, which must be installed.
vllm:
  run: GRPO
  stop: {training_iteration: 20}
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
    reward_weights: [5]  # at 1, the length penalty can teach replies that are short and wrong
    eval_reward: exact_match
    evaluation_interval: 20
    eval_num_prompts: 40
    export_at_end: false
    max_response_tokens: 12
    overlong_buffer_tokens: 6
    num_unique_prompts_per_iter: 8
    lr: 2e-5
    engine: vllm
    precision: fp32
