# NOT YET RUN. verl publishes 56.7% for this model and method. The floor is that figure less two
# standard errors over 1,319 problems, and has not been set from seeds of ours.
gsm8k-ppo:
  run: TextPPO
  stop: {training_iteration: 400}
  pass_criteria:
    evaluation/score/mean: 0.54
    rollout/logprob_gap: {max: 0.05}
  config:
    model_id: Qwen/Qwen2.5-0.5B-Instruct
    dataset: openai/gsm8k:main:train
    eval_dataset: openai/gsm8k:main:test
    system_prompt: 'Think step by step, and end with "#### " and the number.'
    reward: math_answer
    evaluation_interval: 50
    max_prompt_tokens: 512
    max_response_tokens: 512
    num_gpus_per_learner: 1
    num_unique_prompts_per_iter: 256
    generations_per_prompt: 1
    num_batches_per_update: 4
    lr: 1e-6
