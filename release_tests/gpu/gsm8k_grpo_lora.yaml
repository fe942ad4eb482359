# NOT YET RUN. verl publishes 54.3% for this model and method. The floor is that figure less two
# standard errors over 1,319 problems, and has not been set from seeds of ours.
gsm8k-grpo-lora:
  run: GRPO
  stop: {training_iteration: 400}
  pass_criteria:
    evaluation/score/mean: 0.515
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
    num_unique_prompts_per_iter: 16
    generations_per_prompt: 8
    lora_rank: 32
    lr: 3e-5
