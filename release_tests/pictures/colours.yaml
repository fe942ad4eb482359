# GRPO on pictures. Blank ones show that the gain comes from looking.
pictures:
  run: GRPO
  stop: {training_iteration: 10}
  pass_criteria:
    # Half of these rows have shapes, so they start at 0.4 at most.
    evaluation/initial_score/mean: {max: 0.2}
    evaluation/source/shapes/score/mean: 0.8
    evaluation/source/blank/score/mean: {max: 0.3}
    rollout/logprob_gap: {max: 1e-3}
    hints/count: {max: 0}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: HuggingFaceTB/SmolVLM-256M-Instruct
    image_processor_kwargs:
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
    dataset: colours.py:training_rows
    eval_dataset: colours.py:held_out_rows
    reward: colours.py:first_colour
    evaluation_interval: 10
    export_at_end: false
    max_response_tokens: 3
    num_unique_prompts_per_iter: 8
    lr: 1e-5
