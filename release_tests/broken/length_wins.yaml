# A bonus for detail that outweighs the answer.
length-wins:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/length_wins: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: ../../tune_configs/extraction.py:training_rows
    reward: tasks.py:thorough_answer
    export_at_end: false
    max_response_tokens: 16
    num_unique_prompts_per_iter: 6
    lr: 2e-5
