"""Ways to see what SFT makes of rows, without loading a model."""

import numpy as np

from rllib_llm import SFTConfig
from rllib_llm.task.supervised import SupervisedTask


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


def sft_config(model, dataset, **settings):
    return SFTConfig().update_from_dict({"model_id": model, "dataset": dataset} | settings)


def task_for(model, dataset, **settings):
    return SupervisedTask(sft_config(model, dataset, **settings).resolved)


def sequences_of(task):
    rows = task.usable("train", range(len(task.prompts["train"])))
    return [sequence for group in rows for sequence in group.episodes[0].sequences]


def marked(task):
    """Every sequence as text, with each stretch that is trained on in « and »."""

    def text_of(sequence):
        stretches = np.split(sequence.token_ids, np.flatnonzero(np.diff(sequence.loss_mask)) + 1)
        texts = (task.chat.decode(ids.tolist()) for ids in stretches)
        return "".join(f"«{text}»" if number % 2 else text for number, text in enumerate(texts))

    return list(map(text_of, sequences_of(task)))
