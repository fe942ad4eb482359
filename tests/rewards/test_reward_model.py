import pytest
import torch
import transformers

from rllib_llm.errors import ModelError
from rllib_llm.rewards import RewardModel
from rllib_llm.rewards.resolve import resolve_rewards
from tests.rewards.helpers import QUESTION, grade, scores
from tests.tiny import tiny_tokenizer

REPLIES = ["yes", "a much longer reply", "no"]


def save_classifier(tiny_model, folder, tokenizer, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny_model, num_labels=1, **settings
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def plain_scores(model, tokenizer, keep_last=1000):
    chats = [[*QUESTION, {"role": "assistant", "content": reply}] for reply in REPLIES]
    ids = [tokenizer.apply_chat_template(chat)["input_ids"][-keep_last:] for chat in chats]
    return pytest.approx([model(torch.tensor([i])).logits.item() for i in ids], abs=1e-5)


@pytest.mark.parametrize("pad_token_id", [None, 0, 2])
def test_batches_score_as_single_conversations_do(tiny_model, tmp_path, pad_token_id):
    tokenizer = tiny_tokenizer()
    model = save_classifier(tiny_model, tmp_path, tokenizer, pad_token_id=pad_token_id)
    for limit in (None, 12):
        reward = RewardModel(str(tmp_path), batch_size=2, max_tokens=limit)
        assert reward(["q"] * 3, REPLIES) == plain_scores(model, tokenizer, limit or 1000)


def test_without_a_chat_template_it_reads_a_pair(tiny_model, tmp_path):
    tokenizer = tiny_tokenizer(chat_template=None)
    model = save_classifier(tiny_model, tmp_path, tokenizer)
    expected = model(**tokenizer("q", "yes", return_tensors="pt")).logits.item()
    assert RewardModel(str(tmp_path))([QUESTION], ["yes"]) == pytest.approx([expected], abs=1e-5)


def test_only_the_graders_worker_loads_weights_and_it_is_not_timed(tiny_model, tmp_path):
    tokenizer = tiny_tokenizer()
    model = save_classifier(tiny_model, tmp_path, tokenizer)
    reward = {"name": "reward_model", "model_id": str(tmp_path)}
    assert scores(grade(reward, REPLIES, timeout_s=2)) == plain_scores(model, tokenizer)
    (tmp_path / "model.safetensors").unlink()
    assert resolve_rewards(reward)[0].name == "reward_model"


def test_other_models_are_refused(tiny_model, tmp_path):
    with pytest.raises(ModelError, match=r"LlamaForCausalLM.*sequence classifier"):
        RewardModel(tiny_model)
    with pytest.raises(ModelError, match="cannot be read"):
        RewardModel(str(tmp_path))
