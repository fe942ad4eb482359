# Two turns: the model reads a note, and is asked about it only after it has replied. The env
# gives the reward, and the dataset gives it its rows.
multi-turn:
  run: GRPO
  stop: {training_iteration: 20}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    env: recall.py:Recall
    dataset: extraction.py:training_rows
    eval_dataset: extraction.py:held_out_rows
    evaluation_interval: 5
    max_turns: 2
    max_response_tokens: 16
    num_unique_prompts_per_iter: 8
    generations_per_prompt: 8
    lr: 2e-5
