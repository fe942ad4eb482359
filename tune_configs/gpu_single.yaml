# One GPU of 80 GB, on which vLLM and the learner take turns. It has not been run on a GPU.
# docs/memory.md has the memory arithmetic.
gpu-single:
  run: GRPO
  stop: {epochs: 2}
  config:
    model_id: Qwen/Qwen2.5-1.5B-Instruct
    dataset: openai/gsm8k:main:train
    eval_dataset: openai/gsm8k:main:test
    reward: math_answer
    max_prompt_tokens: 512
    max_response_tokens: 1024
    num_unique_prompts_per_iter: 64
    engine: vllm
    colocate: true
