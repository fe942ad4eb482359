import peft
import pytest
import torch
import transformers

from rllib_llm.errors import ConfigError
from tests.algorithms.helpers import running, tensors_of, train
from tests.algorithms.scores import varied_scores
from tests.plain import branching_sequences, plain_outputs, stock_model

pytestmark = pytest.mark.usefixtures("ray_cluster")
SEQUENCES = branching_sequences()


def logprobs_of(algorithm):
    policy = algorithm.env_runner.module.policy
    return policy(policy.pack(SEQUENCES), 1.0).logprobs


@pytest.mark.parametrize("rank", [0, 4])
def test_the_export_gives_the_logits_of_the_trained_policy(tiny_model, tmp_path, rank):
    with running(tiny_model, lora_rank=rank, reward=varied_scores) as algorithm:
        initial = logprobs_of(algorithm)
        train(algorithm, 3)
        trained, folder = logprobs_of(algorithm), algorithm.export_pretrained(tmp_path)
        if not rank:
            with pytest.raises(ConfigError, match="no adapter"):
                algorithm.export_pretrained(tmp_path, merge_lora=False)
    assert (trained - initial).abs().max() > 0.05
    exported = plain_outputs(stock_model(folder), SEQUENCES)[0]
    torch.testing.assert_close(exported, trained, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert not (tmp_path / "adapter_config.json").exists()


def test_an_adapter_is_exported_and_trained_further_against_itself(tiny_model, tmp_path):
    with running(tiny_model, lora_rank=4, reward=varied_scores) as algorithm:
        train(algorithm, 3)
        trained = logprobs_of(algorithm)
        adapter = algorithm.export_pretrained(tmp_path, merge_lora=False)
    reloaded = peft.PeftModel.from_pretrained(stock_model(tiny_model), adapter)
    torch.testing.assert_close(plain_outputs(reloaded, SEQUENCES)[0], trained, atol=1e-4, rtol=0)
    with running(adapter, kl_coeff=0.1, reward=varied_scores) as algorithm:
        torch.testing.assert_close(logprobs_of(algorithm), trained, atol=1e-5, rtol=0)
        first, second = (result["actor/reference_kl"] for result in train(algorithm, 2))
    assert first < 1e-8 and second > 1e-4


def test_base_weights_stay_bit_identical_through_syncs_updates_and_exports(tiny_model, tmp_path):
    with running(tiny_model, lora_rank=4, kl_coeff=0.1, reward=varied_scores) as algorithm:
        for _ in range(100):
            algorithm.set_weights(algorithm.get_weights())
        train(algorithm, 2)
        algorithm.export_pretrained(tmp_path)
        assert all("lora_" in name for name in tensors_of(algorithm))
        now = algorithm.env_runner.module.policy.model.state_dict()
    base = {name.replace(".base_layer", ""): w for name, w in now.items() if "lora_" not in name}
    torch.testing.assert_close(base, stock_model(tiny_model).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "loads"), [({}, 1), ({"kl_coeff": 0.1}, 2), ({"kl_coeff": 0.1, "lora_rank": 4}, 1)]
)
def test_a_second_model_is_loaded_only_for_a_kl_without_lora(
    tiny_model, monkeypatch, settings, loads
):
    calls, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda *args, **kwargs: calls.append(args) or load(*args, **kwargs),
    )
    with running(tiny_model, **settings) as algorithm:
        algorithm.train()
    assert len(calls) == loads
