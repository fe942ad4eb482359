# The rows' ids are taken for their answers.
wrong-answer-column:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/wrong_answer_column: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: tasks.py:numbered_rows
    reward: ../../tune_configs/extraction.py:answer_share
    export_at_end: false
    max_response_tokens: 16
    num_unique_prompts_per_iter: 6
    lr: 2e-5
    answer_key: id
