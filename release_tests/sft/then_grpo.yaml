# SFT teaches a tag that GRPO alone never finds, and GRPO then mends the examples' wordiness.
grpo-alone:
  run: GRPO
  stop: {training_iteration: 1}
  pass_criteria:
    critic/score/max: {max: 0}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: &model HuggingFaceTB/SmolLM2-135M-Instruct
    <<: &task
      dataset: ../../tune_configs/extraction.py:training_rows
      reward: ../../tune_configs/tagged.py:answer_in_tags
      export_at_end: false
      max_response_tokens: 16
      num_unique_prompts_per_iter: 4
      lr: 2e-5

sft:
  run: SFT
  stop: {training_iteration: 12}
  pass_criteria:
    actor/loss: {max: 0.4, last: 3}
    hints/count: {max: 0}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: *model
    dataset: ../../tune_configs/tagged.py:wordy_demonstrations
    global_train_batch_size: 8
    lr: 1e-4
    lr_decay_steps: auto

grpo-after-sft:
  run: GRPO
  start_from: sft
  stop: {training_iteration: 8}
  pass_criteria:
    evaluation/initial_score/mean: {max: 0.5}
    evaluation/score/mean: 0.8
    hints/count: {max: 0}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    <<: *task
    eval_dataset: ../../tune_configs/extraction.py:held_out_rows
    evaluation_interval: 8
    num_unique_prompts_per_iter: 8
    lr_decay_steps: auto  # At a constant rate, momentum goes on to spoil what has been learnt.
