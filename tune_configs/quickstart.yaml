# Teaches a 135M model to reply with one field of a sentence and nothing else. Runs on a laptop.
quickstart:
  run: GRPO
  stop: {training_iteration: 20}
  show_replies: 4
  checkpoint: {keep_best: 0}  # only the last one: each takes 1.6 GB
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
