# Products of four-digit numbers.
task-too-hard:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/task_too_hard: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: tasks.py:product_rows
    reward: math_answer
    export_at_end: false
    max_response_tokens: 64
    num_unique_prompts_per_iter: 6
    lr: 2e-5
