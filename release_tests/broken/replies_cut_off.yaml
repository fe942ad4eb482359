# The answer comes at the end of a sentence that has no room.
replies-cut-off:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/replies_cut_off: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: tasks.py:sentence_rows
    reward: tasks.py:holds_answer
    export_at_end: false
    max_response_tokens: 5
    num_unique_prompts_per_iter: 6
    lr: 2e-5
