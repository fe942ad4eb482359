# All training rows ask for the name, so the model learns to give nothing else.
held-out-falls:
  run: GRPO
  stop: {training_iteration: 15}
  pass_criteria: {hints/first/held_out_falls: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: tasks.py:name_rows
    reward: ../../tune_configs/extraction.py:answer_share
    export_at_end: false
    max_response_tokens: 16
    num_unique_prompts_per_iter: 6
    lr: 2e-5
    eval_dataset: ../../tune_configs/extraction.py:held_out_rows
    eval_reward: tasks.py:holds_answer
    evaluation_interval: 5
