# The grpo test, sampled through vLLM, which must be installed.
vllm:
  run: GRPO
  stop: {training_iteration: 15}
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
    evaluation_interval: 15
    eval_num_prompts: 40
    export_at_end: false
    max_response_tokens: 16
    num_unique_prompts_per_iter: 8
    lr: 2e-5
    engine: vllm
    precision: fp32
