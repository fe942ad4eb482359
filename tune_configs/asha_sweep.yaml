# Tries eight rates. At iterations 5 and 10 it stops a trial whose held-out score is below the median
# of the trials so far. A tie goes on, and at iteration 5 several trials may still score 0.
asha-sweep:
  run: GRPO
  num_samples: 8
  stop: {training_iteration: 20}
  scheduler: {type: asha, grace_period: 5, reduction_factor: 2}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: extraction.py:training_rows
    eval_dataset: extraction.py:held_out_rows
    reward: extraction.py:answer_share
    eval_reward: exact_match
    evaluation_interval: 5
    max_response_tokens: 16
    num_unique_prompts_per_iter: 8
    lr: {loguniform: [1e-6, 1e-4]}
