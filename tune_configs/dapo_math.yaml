# The published DAPO recipe (Yu et al., 2025, arXiv:2503.14476), laid out for 16 nodes of 8 GPUs.
# It has not been run at this scale: the tests run a scaled-down copy on a tiny model.
# `run: DAPO` brings clips of 0.2 and 0.28, a dual clip of 10, dynamic sampling and no KL term.
dapo-math:
  run: DAPO
  stop: {training_iteration: 400}
  config:
    model_id: Qwen/Qwen2.5-32B
    dataset: BytedTsinghua-SIA/DAPO-Math-17k
    eval_dataset: HuggingFaceH4/aime_2024
    reward: signed_math.py:signed_math
    eval_reward: math_answer
    max_prompt_tokens: 2048
    max_response_tokens: 20480
    overlong_buffer_tokens: 4096

    num_unique_prompts_per_iter: 512
    generations_per_prompt: 16
    num_batches_per_update: 16
    lr: 1e-6
    lr_warmup_steps: 10  # optimiser steps; to warm up over ten rollouts, set 160
    weight_decay: 0.1
    grad_clip: 1.0

    evaluation_interval: 5
    eval_generations_per_prompt: 32
    eval_temperature: 1.0
    eval_top_p: 0.7

    engine: vllm
    num_env_runners: 16
    tensor_parallel_size: 4
    num_learners: 64
    sharding: fsdp
    activation_checkpointing: true
    max_tokens_per_micro_batch: 22528
    rollout_keep_ratio: 0.05
