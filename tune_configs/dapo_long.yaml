# DAPO with replies of up to 28,672 tokens, in the shape of public verl runs: 512 prompts x 16 in
# each iteration, on four nodes of eight 80 GB GPUs. Each GPU holds a shard of the learner and a
# quarter of a vLLM. Give --output a shared folder or a URI. It has not been run on a GPU.
dapo-long:
  run: DAPO
  stop: {training_iteration: 400}
  config:
    model_id: Qwen/Qwen2.5-32B
    dataset: BytedTsinghua-SIA/DAPO-Math-17k
    eval_dataset: HuggingFaceH4/aime_2024
    reward: signed_math.py:signed_math
    eval_reward: math_answer
    max_prompt_tokens: 2048
    max_response_tokens: 28672
    overlong_buffer_tokens: 4096

    num_unique_prompts_per_iter: 512
    generations_per_prompt: 16
    num_batches_per_update: 16
    lr: 1e-6
    lr_warmup_steps: 10
    weight_decay: 0.1

    evaluation_interval: 5
    eval_generations_per_prompt: 32
    eval_temperature: 1.0
    eval_top_p: 0.7

    engine: vllm
    tensor_parallel_size: 4
    num_learners: 32
    sharding: fsdp
    activation_checkpointing: true
    rollout_keep_ratio: 0.05
