# One node of eight 80 GB GPUs, each with a shard of the learner and a whole vLLM. It has not been
# run on a GPU. docs/memory.md has the memory arithmetic.
gpu-node:
  run: GRPO
  stop: {epochs: 2}
  config:
    model_id: Qwen/Qwen2.5-7B-Instruct
    dataset: openai/gsm8k:main:train
    eval_dataset: openai/gsm8k:main:test
    reward: math_answer
    max_prompt_tokens: 512
    max_response_tokens: 1024
    num_unique_prompts_per_iter: 256
    num_batches_per_update: 4
    engine: vllm
    colocate: true
    num_learners: 8
    sharding: fsdp
    activation_checkpointing: true
    max_tokens_per_micro_batch: 16384
