# The quickstart with a LoRA adapter, which needs a higher rate. The export has it merged.
lora:
  run: GRPO
  stop: {training_iteration: 20}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: extraction.py:training_rows
    eval_dataset: extraction.py:held_out_rows
    reward: extraction.py:answer_share
    eval_reward: exact_match
    evaluation_interval: 5
    max_response_tokens: 16
    num_unique_prompts_per_iter: 8
    generations_per_prompt: 8
    lora_rank: 8
    lr: 5e-4
