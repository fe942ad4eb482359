# An adapter at the default rate, which is meant for all weights.
rate-too-low:
  run: GRPO
  stop: {training_iteration: 8}
  pass_criteria: {hints/first/rate_too_low: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: ../../tune_configs/extraction.py:training_rows
    reward: ../../tune_configs/extraction.py:answer_share
    export_at_end: false
    max_response_tokens: 16
    num_unique_prompts_per_iter: 6
    lora_rank: 8
