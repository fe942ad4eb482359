# On-policy distillation: a larger model scores each token that the smaller one samples. There is
# no reward: the measure is actor/teacher_kl.
distillation:
  run: GRPO
  stop: {training_iteration: 20}
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    teacher_model_id: HuggingFaceTB/SmolLM2-360M-Instruct
    advantage: distillation
    dataset: extraction.py:training_rows
    max_response_tokens: 16
    num_unique_prompts_per_iter: 8
    generations_per_prompt: 2
    lr: 5e-6
