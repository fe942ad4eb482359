# Teaches a 135M model, from examples, to put its answer in a tag. Runs on a laptop.
sft:
  run: SFT
  stop: {epochs: 1}
  checkpoint: {keep_best: 0}  # only the last one: each takes 1.6 GB
  config:
    model_id: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: tagged.py:demonstrations
    eval_dataset: tagged.py:held_out_demonstrations
    evaluation_interval: 4
    global_train_batch_size: 16
    lr: 1e-4
