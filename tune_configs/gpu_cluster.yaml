# Four nodes of eight 80 GB GPUs: two generate while two train. Give --output a shared folder or a
# URI. It has not been run on a GPU. docs/memory.md has the memory arithmetic.
gpu-cluster:
  run: GRPO
  stop: {epochs: 2}
  config:
    model_id: Qwen/Qwen2.5-14B-Instruct
    dataset: openai/gsm8k:main:train
    eval_dataset: openai/gsm8k:main:test
    reward: math_answer
    max_prompt_tokens: 512
    max_response_tokens: 1024
    num_unique_prompts_per_iter: 512
    num_batches_per_update: 4
    engine: vllm
    num_env_runners: 8
    tensor_parallel_size: 2
    max_staleness: 1
    num_learners: 16
    sharding: fsdp
    activation_checkpointing: true
    max_tokens_per_micro_batch: 16384
