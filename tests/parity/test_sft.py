"""SFT's loss and gradient, against transformers' own with `labels`.

The labels come from transformers too: from a copy of the template with `{% generation %}` marks,
which the run does not get, and for pictures from the model's processor.
"""

import io
from dataclasses import dataclass, field

import PIL.Image
import pytest
import torch
import transformers
from torch.testing import assert_close

from rllib_llm import SFTConfig
from tests.algorithms.helpers import tensors_of
from tests.architectures import save_architecture
from tests.families import family_folder
from tests.parity import reference
from tests.pictures import png, stock_inputs

MARKED = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role[0] + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
    "+{{ call.function.name }}:{{ call.function.arguments.values() | join(',') }}{% endfor %}"
    "<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{{ 'a\\n' }}{% endif %}"
)
UNMARKED = MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
SYSTEM = {"role": "system", "content": "you answer in a few words, and you are never wrong. " * 2}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


ROWS = [
    {"messages": [SYSTEM, *turns("one?", "1")]},
    {"messages": [SYSTEM, *turns("two?", "a cab, or two", "sure?", "yes", "and?", "no more")]},
    {"messages": [SYSTEM, *turns("two?", "a cab")]},
    {"messages": turns("alone", "so it is", "and no reply to this")},
    {
        "messages": [
            *turns("1 + 2?"),
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "it is 3"},
        ],
        "tools": [ADD],
    },
]
PICTURED_ROWS = [
    {
        "messages": turns("<image>what?", "a cat", "<image>now?", "a dog"),
        "images": [png(0), png(1)],
    },
    {"messages": turns("<image>what?", "a cow"), "images": [png(2)]},
    {"messages": turns("<image>who?", "tom"), "images": [png(0)]},
]


@dataclass(frozen=True)
class Case:
    architecture: str = "llama"
    settings: dict = field(default_factory=dict)
    has_pictures: bool = False


TRUNKS = {"max_tokens_per_micro_batch": 40}
CASES = {
    "one tree": Case(),
    "trunks": Case("gemma2", TRUNKS),
    "LoRA": Case("qwen3", TRUNKS | {"lora_rank": 2}),
    "CPU kernels": Case("wide_llama"),
    "plain path": Case("bloom"),
    "pictures": Case("qwen3_vl", has_pictures=True),
    "two learners": Case("llama", TRUNKS | {"num_learners": 2}),
    "two learners, FSDP": Case("llama", TRUNKS | {"num_learners": 2, "sharding": "fsdp"}),
}
MARKS = {
    "two learners": [pytest.mark.slow],
    "two learners, FSDP": [pytest.mark.slow, pytest.mark.thorough],
}


def text_inputs(tokenizer, model, row):
    given = {"chat_template": MARKED, "tools": row.get("tools"), "return_tensors": "pt"}
    made = tokenizer.apply_chat_template(
        row["messages"], return_assistant_tokens_mask=True, **given
    )
    labels = made["input_ids"].masked_fill(made["assistant_masks"] == 0, -100)
    return {"input_ids": made["input_ids"], "labels": labels}


def pictured_inputs(tokenizer, model, row):
    """A character is a token, and a picture takes a token for every four of its patches."""
    processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path)
    pictures = (PIL.Image.open(io.BytesIO(file)) for file in row["images"])
    ids, labels = [tokenizer.bos_token_id], [-100]
    for message in row["messages"]:
        content = message["content"]
        if "<image>" in content:
            count = int(processor(next(pictures))["image_grid_thw"][0].prod()) // 4
            content = content.replace("<image>", f"<|boi|>{'<|image|>' * count}<|eoi|>")
        pieces = f"<|start|>{message['role'][0]}\n", f"{content}<|end|>", "\n"
        for number, piece in enumerate(pieces):
            is_learnt = number == 1 and message["role"] == "assistant"
            ids += (own := tokenizer.encode(piece, add_special_tokens=False))
            labels += own if is_learnt else [-100] * len(own)
    return stock_inputs(model, ids, row["images"]) | {"labels": torch.tensor([labels])}


def loss_of(model, inputs):
    """As transformers' Trainer sums it over micro-batches."""
    counts = [(each["labels"] != -100).sum() for each in inputs]
    return sum(
        model(**each).loss * count for each, count in zip(inputs, counts, strict=True)
    ) / sum(counts)


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in CASES])
def test_loss_and_gradient_are_those_of_transformers(name, tmp_path_factory, request):
    case = CASES[name]
    if case.settings.get("num_learners"):
        request.getfixturevalue("ray_cluster")
    save = family_folder if case.has_pictures else save_architecture
    folder, rows = save(case.architecture, tmp_path_factory), ROWS
    settings = {"chat_template": UNMARKED, **case.settings}
    if case.has_pictures:
        rows, settings = PICTURED_ROWS, case.settings
    config = SFTConfig().policy(folder).task(dataset=rows, eval_dataset=rows)
    config.training(global_train_batch_size=len(rows), lr=1e-2, grad_clip=1e9)
    algorithm = config.evaluation(evaluation_interval=1).update_from_dict(settings).build_algo()
    try:
        plain = reference.Reference(config, tensors_of(algorithm), {})
        # The first step gives no gradient to half of a new adapter.
        steps = [(algorithm.train(), tensors_of(algorithm, "optimizer")) for _ in range(2)]
    finally:
        algorithm.stop()

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs_of = pictured_inputs if case.has_pictures else text_inputs
    inputs = [inputs_of(tokenizer, plain.model, row) for row in rows]
    beta, weights = config.adam_betas[0], plain.trained_weights()
    before, held_out = dict.fromkeys(weights, 0), steps[0][0]["evaluation/initial_loss"]
    for result, optimizer in steps:
        plain.zero_grad()
        (loss := loss_of(plain.model, inputs)).backward()
        assert result["actor/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert held_out == pytest.approx(loss.item(), rel=1e-5)
        # Adam's first moment is the gradient's moving average.
        moments = {key: optimizer[f"{key}/exp_avg"] for key in weights}
        found = {key: (moments[key] - beta * before[key]) / (1 - beta) for key in weights}
        expected = {key: weight.grad for key, weight in weights.items()}
        largest = max(gradient.abs().max().item() for gradient in expected.values())
        assert largest > 0.01
        assert_close(found, expected, atol=1e-4 * largest, rtol=0)
        plain.step(found)
        before, held_out = moments, result["evaluation/loss"]
