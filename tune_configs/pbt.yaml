# Every five iterations the weakest of four trials takes over the strongest one's weights, with
# mutated settings. Trials take turns where the machine has room for only one.
pbt:
  run: GRPO
  num_samples: 4
  stop: {training_iteration: 20}
  scheduler:
    type: pbt
    perturbation_interval: 5
    synch: true
    hyperparam_mutations:
      lr: {loguniform: [2e-6, 5e-5]}
      temperature: {uniform: [0.7, 1.2]}
      clip_high: {uniform: [0.2, 0.3]}
      kl_coeff: {loguniform: [1e-4, 1e-2]}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: extraction.py:training_rows
    eval_dataset: extraction.py:held_out_rows
    reward: extraction.py:answer_share
    eval_reward: exact_match
    evaluation_interval: 5
    max_response_tokens: 16
    num_unique_prompts_per_iter: 8
    num_batches_per_update: 2  # the clip binds only from an iteration's second step
    lr: {loguniform: [2e-6, 5e-5]}
    kl_coeff: 1e-3
