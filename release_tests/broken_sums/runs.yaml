# The causes of ../broken again, on other data, with other rewards and algorithms.
sums-rate-too-high:
  run: GRPO
  stop: {training_iteration: 6}
  pass_criteria: {hints/first/rate_too_high: 1}
  checkpoint: &unsaved {at_end: false, keep_best: 0}
  config:
    <<: &common
      model_id: HuggingFaceTB/SmolLM2-135M-Instruct
      dataset: sums.py:rows
      reward: math_answer
      export_at_end: false
      max_response_tokens: 24
      num_unique_prompts_per_iter: 6
      lr: 2e-5
    lora_rank: 8
    lr: 3e-2

sums-rate-too-low:
  run: DAPO
  stop: {training_iteration: 7}
  pass_criteria: {hints/first/rate_too_low: 1}
  checkpoint: *unsaved
  config: {<<: *common, lr: 1e-8}

sums-grader-wants-another-format:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/grader_wants_another_format: 1}
  checkpoint: *unsaved
  config: {<<: *common, dataset: sums.py:small_rows, reward: exact_match}

sums-wrong-answer-column:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/wrong_answer_column: 1}
  checkpoint: *unsaved
  config: {<<: *common, dataset: sums.py:rows_with_points, answer_key: points}

sums-replies-cut-off:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/replies_cut_off: 1}
  checkpoint: *unsaved
  config: {<<: *common, dataset: sums.py:story_rows, max_response_tokens: 4}

sums-task-too-easy:
  run: GRPO
  stop: {training_iteration: 6}
  pass_criteria: {hints/first/task_too_easy: 1}
  checkpoint: *unsaved
  config: {<<: *common, dataset: sums.py:leaking_rows, temperature: 0.6}

sums-task-too-hard:
  run: TextPPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/task_too_hard: 1}
  checkpoint: *unsaved
  config: {<<: *common, dataset: sums.py:long_division_rows, max_response_tokens: 96}

sums-length-wins:
  run: GRPO
  stop: {training_iteration: 4}
  pass_criteria: {hints/first/length_wins: 1}
  checkpoint: *unsaved
  config: {<<: *common, reward: [math_answer, sums.py:brevity]}

sums-held-out-falls:
  run: GRPO
  stop: {training_iteration: 12}
  pass_criteria: {hints/first/held_out_falls: 1}
  checkpoint: *unsaved
  config:
    <<: *common
    reward: sums.py:has_no_digits
    eval_dataset: sums.py:held_out_rows
    eval_reward: math_answer
    evaluation_interval: 4
