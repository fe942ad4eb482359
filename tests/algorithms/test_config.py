import dataclasses
import pickle
import re
from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_llm import GRPO, DAPOConfig, GRPOConfig
from rllib_llm.algorithms.env_runner import TextEnvRunner
from rllib_llm.config import resolved
from rllib_llm.config.batch_sizes import derive_batch_sizes
from rllib_llm.errors import ConfigError, DataError
from rllib_llm.task.task import Task
from tests.algorithms.helpers import ROWS, running, tiny_config

NATIVE = {"weight_transfer": "native", "engine": "vllm"}
NATIVE |= {"num_gpus_per_learner": 1, "num_gpus_per_env_runner": 1}
STREAMING = {"streaming": True, "num_env_runners": 1, "max_staleness": 1}


class OwnSampler(TextEnvRunner):
    def sample(self, request):
        return super().sample(request)[::-1]


@pytest.mark.parametrize(
    ("given", "derived"),
    [
        ((None, None, None, None), (16, 8, 128, 1)),
        ((16, 8, 64, None), (16, 8, 64, 2)),
        ((None, 16, 512, 16), (512, 16, 512, 16)),
        ((4, None, 32, 2), (4, 16, 32, 2)),
        ((None, None, 64, None), (8, 8, 64, 1)),
        ((6, None, None, 3), (6, 8, 16, 3)),
    ],
)
def test_batch_sizes_are_derived_from_any_consistent_subset(given, derived):
    assert derive_batch_sizes(*given) == derived


def test_a_contradiction_shows_both_products_and_values_that_work():
    with pytest.raises(ConfigError, match=r"16 x 8 = 128.* 64 x 3 = 192.*per_iter=24.*update=2"):
        derive_batch_sizes(16, 8, 64, 3)


def test_the_defaults_suit_language_models():
    config = GRPOConfig()
    assert isinstance(config, AlgorithmConfig)
    assert (config.lr, config.grad_clip, config.gamma, config.seed) == (1e-6, 1, 1, 0)
    assert config.kl_coeff == config.weight_decay == config.eval_temperature == 0
    dapo = DAPOConfig()
    assert (dapo.clip_low, dapo.clip_high, dapo.clip_dual, dapo.kl_coeff) == (0.2, 0.28, 10, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperatur": 1}, "Did you mean 'temperature'"),
        ({"train_batch_size": 4}, "num_unique_prompts_per_iter"),
        ({"minibatch_size": 4}, "global_train_batch_size"),
        ({"clip_param": 0.1}, "clip_low"),
        ({"model": {}}, "model_id"),
        ({"rollout_fragment_length": 5}, "would be ignored"),
        ({"lr": "fast"}, "lr is 'fast', but must be a number"),
        ({"lr": float("nan")}, "must be a number"),
        ({"temperature": 0}, "above 0"),
        ({"loss_aggregation": "token"}, "Did you mean 'token_mean'"),
        ({"advantage": "rlo"}, "Did you mean 'rloo'"),
        ({"generations_per_prompt": 1}, "compares the samples of a prompt"),
        ({"kl_coeff": 0.1, "kl_estimator": "k1"}, "no expected gradient"),
        ({"importance_mask": [2, 0.5]}, "must be [low, high]"),
        ({"importance_mask": [0.5]}, "must be [low, high]"),
        ({"advantage": "distillation"}, "needs a teacher"),
        ({"overlong_buffer_tokens": 5}, "must not exceed"),
        ({"lr_warmup_steps": 10, "lr_decay_steps": 10}, "must exceed"),
        ({"eval_generations_per_prompt": 4}, "eval_temperature"),
        ({"max_staleness": 1}, "num_env_runners"),
        ({"streaming": True, "num_env_runners": 1}, "Set max_staleness and num_env_runners"),
        (STREAMING | {"colocate": True}, "Under colocate"),
        (STREAMING | {"env_runner_cls": OwnSampler}, "overrides sample"),
        ({"sharding": "fsdp"}, "num_learners"),
        ({"engine": "vllm", "top_p": 0.9, "temperature": 0.7}, "top_p"),
        ({"engine": "vllm", "top_k": 9, "temperature": 0.7}, "top_k"),
        ({"lr_warmup_ratio": 0.1}, "need the run's length"),
        ({"lr_decay_steps": "auto", "eval_on_reaching": {"time_total_s": 9}}, "the run's length"),
        ({"lr_warmup_ratio": 0.1, "lr_warmup_steps": 2}, "Remove one"),
        ({"lr_decay": "linear"}, "Set lr_decay_steps"),
        ({"tensor_parallel_size": 2}, "Only vLLM"),
        ({"colocate": True, "num_env_runners": 3}, "pairs each learner"),
        ({"colocate": True, "num_learners": 3, "tensor_parallel_size": 2}, "a multiple of"),
        ({"weight_transfer": "native"}, "the engine is torch"),
        (NATIVE | {"lora_rank": 4}, "cannot carry a LoRA adapter"),
        (NATIVE | {"num_env_runners": 1, "max_staleness": 1}, "needs idle runners"),
        (NATIVE | {"num_gpus_per_env_runner": 0}, "needs a whole GPU"),
        (NATIVE | {"num_env_runners": 1}, "needs colocate or num_learners"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        tiny_config("model", **settings).validate()


def test_a_key_set_in_any_other_way_is_not_ignored_either():
    by_attribute = tiny_config("model")
    by_attribute.learning_rate = 1
    for config in (by_attribute, tiny_config("model").env_runners(num_envs_per_env_runner=4)):
        with pytest.raises(ConfigError):
            config.validate()
    with pytest.raises(ConfigError, match=r"belongs in .generation\(\)"):
        GRPOConfig().training(temperature=0.5)


def test_rllibs_own_builders_set_the_keys_that_we_share():
    config = tiny_config("model").env_runners(num_env_runners=2).learners(num_learners=2)
    config.debugging(seed=3).framework("torch").validate()
    copy = GRPOConfig().update_from_dict(pickle.loads(pickle.dumps(config.to_dict())))
    assert (copy.num_env_runners, copy.num_learners, copy.seed) == (2, 2, 3)


def test_a_run_resolves_its_config_once_into_a_frozen_object(tiny_model, monkeypatch):
    calls, resolve = [], resolved.resolve
    monkeypatch.setattr(
        "rllib_llm.algorithms.config.resolve", lambda *a, **k: calls.append(1) or resolve(*a, **k)
    )
    with running(tiny_model, eval_dataset=ROWS[:1], cpu_kernels=False) as algorithm:
        algorithm.train()
        assert len(calls) == 1 and algorithm.env_runner.resolved is algorithm.resolved
        assert algorithm.env_runner.module.policy.kernels is None
        with pytest.raises(dataclasses.FrozenInstanceError):
            algorithm.resolved.lr = 1
        changed = algorithm.config.copy(copy_frozen=False).training(lr=0.5)
    assert (changed.resolved.lr, changed.resolved.precision) == (0.5, "fp32")


def test_rllibs_compile_key_reaches_the_model_and_says_what_it_leaves_out(tiny_model):
    config = tiny_config(tiny_model, prefix_tree=False).framework(torch_compile_learner=True)
    algorithm = config.build_algo()
    assert algorithm.env_runner.module.policy.spec.compile_layers
    assert "uncompiled" in algorithm.learners.info.notes[0]
    algorithm.stop()


def test_relative_paths_are_resolved_where_they_are_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = GRPOConfig().task(dataset="a.jsonl", reward=["r.py:f"]).run(rollout_dir="out")
    assert (config.dataset, config.reward) == (f"{tmp_path}/a.jsonl", [f"{tmp_path}/r.py:f"])
    assert Path(config.rollout_dir) == tmp_path / "out"


@pytest.mark.parametrize(
    ("gpus", "installed", "expected"),
    [(1, True, ("vllm", 1, True)), (1, False, ("torch", 0, False)), (0, True, ("torch", 0, False))],
)
def test_auto_picks_vllm_where_it_is_installed_and_a_gpu_exists(
    monkeypatch, gpus, installed, expected
):
    monkeypatch.setattr(resolved, "has_vllm", lambda: installed)
    chosen = tiny_config("model", num_gpus_per_learner=gpus, num_gpus_per_env_runner=gpus).resolved
    assert (chosen.engine, chosen.num_env_runners, chosen.colocate) == expected


def test_a_missing_vllm_is_named_before_anything_starts(tiny_model):
    with pytest.raises(ConfigError, match="vLLM is not installed"):
        tiny_config(tiny_model, engine="vllm").build_algo()


def test_more_gpus_than_the_cluster_has_is_an_error_and_not_a_wait(ray_cluster):
    with pytest.raises(ConfigError, match="needs 1 GPU, but the cluster has 0"):
        GRPO.default_resource_request(tiny_config("model", num_gpus_per_learner=1))


def test_a_long_prompt_is_found_before_training_with_its_row(tiny_model):
    settings = {"dataset": [*ROWS, {"prompt": "x" * 600, "answer": "1"}]}
    task = Task(tiny_config(tiny_model, **settings).resolved)
    assert re.match(
        r"1 of 11 prompts are too long and are dropped: .*11 has 609 tokens", task.notes[0]
    )
    assert [task.training_row(position) for position in range(11)].count(None) == 1
    with pytest.raises(DataError, match="11 has 609 tokens, and the limit is 508"):
        Task(tiny_config(tiny_model, **settings, on_long_prompt="error").resolved)
