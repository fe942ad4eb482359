# Capitals that the model knows already.
task-too-easy:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/task_too_easy: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: tasks.py:capital_rows
    reward: tasks.py:holds_answer
    export_at_end: false
    max_response_tokens: 16
    num_unique_prompts_per_iter: 6
    lr: 2e-5
    temperature: 0.7
