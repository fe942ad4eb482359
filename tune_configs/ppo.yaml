# PPO with a value head on the quickstart's task. A critic needs no groups, but a few samples of
# each prompt cost little, since they share its tokens.
ppo:
  run: TextPPO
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
    lr: 2e-5
    vf_lr: 1e-4
