# SFT teaches the model to refuse. Its former self, as the teacher, then brings its answers back.
refusing:
  run: SFT
  stop: {training_iteration: 4}
  pass_criteria:
    actor/loss: {max: 1}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    model_id: &model HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: capitals.py:refusals
    global_train_batch_size: 8
    lr: 4e-5

distillation:
  run: GRPO
  start_from: refusing
  stop: {training_iteration: 18}
  pass_criteria:
    evaluation/initial_score/mean: {max: 0.2}
    evaluation/score/mean: 0.8
    rollout/logprob_gap: {max: 1e-3}
    hints/count: {max: 0}
  checkpoint: {at_end: false, keep_best: 0}
  config:
    teacher_model_id: *model
    advantage: distillation
    dataset: capitals.py:training_rows
    eval_dataset: capitals.py:held_out_rows
    eval_reward: capitals.py:names_the_capital  # no reward is trained on
    evaluation_interval: 18
    export_at_end: false
    max_response_tokens: 10
    num_unique_prompts_per_iter: 8
    generations_per_prompt: 4
    lr: 3e-5
    lr_decay_steps: auto
