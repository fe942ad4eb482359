"""`quantization: nf4` and `optimizer: adamw_8bit`, through the public API."""

import pickle
import sys

import pytest
import torch

from rllib_llm import GRPOConfig, TextPPOConfig
from rllib_llm.cli.main import main
from rllib_llm.config import resolved
from rllib_llm.errors import CheckpointError, ConfigError
from tests.algorithms.helpers import running, tensors_of, tiny_config, train
from tests.algorithms.scores import varied_scores
from tests.plain import branching_sequences, plain_outputs, stock_model
from tests.tiny import save_tiny_model

NF4, EIGHT_BIT = {"quantization": "nf4", "lora_rank": 64}, {"optimizer": "adamw_8bit"}
TASK = {"reward": varied_scores, "lr": 1e-3, "kl_coeff": 0.1}
KINDS = ("weights", "optimizer")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Wide enough for 8-bit moments. Two learners cannot share its 71 embeddings evenly."""
    sizes = {"hidden_size": 64, "intermediate_size": 300, "vocab_size": 71}
    return save_tiny_model(tmp_path_factory.mktemp("model"), **sizes)


def state_of(algorithm):
    return [tensors_of(algorithm, kind) for kind in KINDS]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@torch.no_grad()
def logprobs_of(algorithm, sequences):
    policy = algorithm.get_module().policy
    return policy(policy.pack(sequences), 1.0).logprobs


@pytest.mark.parametrize("settings", [EIGHT_BIT | {"offload": True}, EIGHT_BIT | NF4])
def test_a_resume_is_exact(model, tmp_path, settings):
    with running(model, TextPPOConfig, **TASK, **settings) as first:
        train(first, 2)
        first.save_to_path(tmp_path)
        result, expected = first.train(), state_of(first)
    assert result["rollout/logprob_gap"] < 1e-5 < result["actor/reference_kl"]
    assert any(tensor.dtype == torch.uint8 for tensor in expected[1].values())
    with running(model, TextPPOConfig, **TASK, **settings) as second:
        second.restore_from_path(tmp_path)
        second.train()
        assert_identical(state_of(second), expected)


def test_another_optimiser_starts_afresh_from_a_checkpoint(model, tmp_path):
    with running(model, **TASK) as plain, running(model, **TASK, **EIGHT_BIT) as small:
        assert not small.config.fits_actors_of(plain.config)
        for source, target in ((plain, small), (small, plain)):
            source.train()
            with pytest.raises(CheckpointError, match="another optimiser's"):
                target.set_state(source.get_state())
            target.restore_from_path(source.save_to_path(tmp_path))
            assert_identical(state_of(target), [tensors_of(source), {}])
            assert target.train()["actor/grad_norm"] > 0


def test_both_exports_give_the_trained_policy(model, tmp_path):
    sequences, merged, adapter = branching_sequences(), tmp_path / "merged", tmp_path / "adapter"
    with running(model, **TASK, **NF4) as algorithm:
        before = logprobs_of(algorithm, sequences)
        algorithm.train()
        expected = logprobs_of(algorithm, sequences)
        algorithm.export_pretrained(adapter, merge_lora=False)
        assert main(["export", algorithm.save_to_path(tmp_path / "saved"), str(merged)]) == 0
    assert (expected - before).abs().mean() > 0.01
    found = plain_outputs(stock_model(merged), sequences)[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with running(str(adapter), quantization="nf4") as again:
        assert_identical(logprobs_of(again, sequences), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    "settings",
    [{"sharding": "fsdp", "offload": True}, pytest.param(NF4, marks=pytest.mark.thorough)],
)
def test_two_learners_act_as_one_and_share_its_checkpoints(model, tmp_path, settings):
    alone = TASK | EIGHT_BIT | {key: settings[key] for key in settings.keys() - {"sharding"}}
    with (
        running(model, TextPPOConfig, **alone) as one,
        running(model, TextPPOConfig, **alone | settings, num_learners=2) as two,
    ):
        for source, target in ((two, one), (one, two)):
            source.train()
            target.restore_from_path(source.save_to_path(tmp_path))
            assert_identical(state_of(target), state_of(source))
            before = tensors_of(one)
            train(one, 1), train(two, 1)
            found, expected = tensors_of(two), tensors_of(one)
            for name, weight in expected.items():
                assert (found[name] - weight).norm() <= 0.01 * (weight - before[name]).norm()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "nf4"}, "only an adapter can learn. Set lora_rank"),
        (NF4 | {"num_learners": 2, "sharding": "fsdp"}, "Use sharding: ddp"),
        (NF4 | {"engine": "vllm"}, "Use engine: torch"),
        ({"optimizer": {"type": "SGD"}}, "must be adamw or adamw_8bit"),
        ({"sequence_parallel_size": 2}, r"which is 1\..* one of: 1\.$"),
        ({"sequence_parallel_size": 4, "num_learners": 6}, r"one of: 1, 2, 3, 6\.$"),
    ],
)
def test_refusals(model, settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config(model, **settings).validate()


def test_the_automatic_engine_is_one_that_can_sample_from_packed_weights(model, monkeypatch):
    monkeypatch.setattr(resolved, "has_vllm", lambda: True)
    configs = (tiny_config(model, num_gpus_per_env_runner=1, **each) for each in ({}, NF4))
    assert [config.resolved.engine for config in configs] == ["vllm", "torch"]


@pytest.mark.parametrize("settings", [NF4, EIGHT_BIT])
def test_a_missing_library_names_the_extra(model, monkeypatch, settings):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ConfigError, match=r"needs bitsandbytes.*rllib-llm\[low-bit\]"):
        tiny_config(model, **settings).build_algo()


def test_a_pickled_config_of_the_first_release_gets_adamw():
    config = GRPOConfig()
    vars(config)["optimizer"] = {}  # It was RLlib's attribute then.
    assert pickle.loads(pickle.dumps(config)).to_dict() == GRPOConfig().to_dict()
