# GRPO on grade-school maths, sized for one GPU of 24 GB or more. It has not been run on a GPU.
# docs/experiments.md has the --set values that make it run on a laptop.
gsm8k-grpo:
  run: GRPO
  stop: {epochs: 2}
  config:
    model_id: Qwen/Qwen2.5-0.5B-Instruct
    dataset: openai/gsm8k:main:train
    eval_dataset: openai/gsm8k:main:test
    system_prompt: 'Think step by step, and end with "#### " and the number.'
    reward: math_answer
    max_prompt_tokens: 512
    max_response_tokens: 512
    num_unique_prompts_per_iter: 64
    generations_per_prompt: 8
    num_batches_per_update: 2
    max_tokens_per_micro_batch: 2048
    lr: 2e-6
