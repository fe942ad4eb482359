# The grader looks for tags that the prompt never mentions.
grader-wants-another-format:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/grader_wants_another_format: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: ../../tune_configs/extraction.py:training_rows
    reward: tasks.py:tagged_answer
    export_at_end: false
    max_response_tokens: 16
    num_unique_prompts_per_iter: 6
    lr: 2e-5
