"""A TRL or open-r1 file's settings, in our terms."""

import json

import pytest
import torch
import transformers

from rllib_llm.experiments.files import load_experiments
from rllib_llm.experiments.prepared import prepare
from rllib_llm.rewards.resolve import resolve_rewards
from tests.algorithms.helpers import ROWS

RECIPE = {"model_name_or_path": "some/model", "dataset_name": "a/b", "reward_funcs": ["my.own.f"]}
SIZES = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_processes": 2}


def test_a_mask_without_an_upper_bound_is_said_to_differ(convert):
    mask = {"mode": "token_mask", "clip_min": 0.5, "clip_max": None}
    keys = {f"vllm_importance_sampling_{key}": value for key, value in mask.items()}
    assert "clip_max" in convert(RECIPE | keys | {"use_vllm": True}).under("DIFFERS")


def test_trls_defaults_are_written_out(convert):
    converted = convert(RECIPE)
    assert (converted.spec.stop, converted.spec.checkpoint) == ({"epochs": 3}, {"frequency": 500})
    assert converted.spec.config == {
        "model_id": "some/model",
        "activation_checkpointing": True,
        "dataset": "a/b",
        "prompt_key": "prompt",
        "prompt_format": "raw",
        "reward": ["my.own:f"],
        "strip_special_tokens": True,
        "engine": "torch",
        "num_unique_prompts_per_iter": 1,
        "generations_per_prompt": 8,
        "global_train_batch_size": 8,
        "lr_decay_steps": "auto",
        "lr_decay": "linear",
        "seed": 42,
    }
    assert "num_processes" in converted.under("UNKNOWN")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (SIZES, {"batch_sizes": (2, 8, 16, 1), "num_learners": 2}),
        (SIZES | {"steps_per_generation": 8}, {"batch_sizes": (8, 8, 16, 4)}),
        (SIZES | {"steps_per_generation": 1}, {"batch_sizes": (2, 8, 16, 1)}),
        (SIZES | {"generation_batch_size": 32}, {"batch_sizes": (4, 8, 16, 2)}),
        ({"num_generations": 14}, {"batch_sizes": (4, 14, 56, 1), "num_learners": 7}),
        (
            {"reward_funcs": ["format"]},
            {"kl_coeff": 0.04, "kl_estimator": "k3", "max_response_tokens": 256},
        ),
        (
            {"max_completion_length": "64", "beta": "1e-2"},
            {"max_response_tokens": 64, "kl_coeff": 0.01},
        ),
        ({"lr_scheduler_type": "polynomial"}, {"lr_min": 1e-7}),
        ({"beta": 0.1}, {"kl_coeff": 0.1, "kl_estimator": "k2"}),
        ({"epsilon": 0.1, "delta": 2}, {"clip_low": 0.1, "clip_high": 0.1, "clip_dual": 2}),
        ({"loss_type": "cispo", "epsilon_high": 5}, {"policy_loss": "cispo", "clip_high": 4}),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "scale_rewards": False},
            {"loss_aggregation": "sequence_mean", "policy_loss": "gspo", "advantage": "dr_grpo"},
        ),
        (
            {"use_peft": True, "use_rslora": True},
            {"lora_rank": 16, "lora_alpha": 128, "lora_target_modules": ["q_proj", "v_proj"]},
        ),
        ({"lora_r": 8, "max_grad_norm": 0}, {"lora_rank": 0, "grad_clip": None}),
        (
            {"eval_strategy": "steps", "dataset_config": "c", "temperature": 0.7, "top_k": 5},
            {"eval_dataset": "a/b:c:test", "eval_temperature": 0.7, "eval_top_k": 5},
        ),
        ({"eval_strategy": False}, {"eval_dataset": None}),
        ({"use_vllm": True}, {"engine": "vllm", "colocate": True, "importance_cap": 3}),
        (
            {"use_vllm": True, "vllm_importance_sampling_mode": "token_mask"},
            {"importance_cap": 3, "importance_mask": [0, 3]},
        ),
        (
            SIZES | {"use_vllm": True, "vllm_mode": "server", "accelerate_config": "zero3"},
            {"colocate": False, "num_env_runners": 1, "sharding": "fsdp"},
        ),
    ],
)
def test_settings_keep_their_meaning(convert, keys, expected):
    resolved = convert(RECIPE | keys).resolved
    assert {key: getattr(resolved, key) for key in expected} == expected


def test_optimiser_steps_become_iterations(convert):
    steps = {"max_steps": 120, "save_steps": 0.5, "eval_strategy": "steps", "eval_steps": 24}
    converted = convert(RECIPE | steps, "steps_per_generation=3", "num_iterations=2")
    assert converted.spec.stop == {"training_iteration": 20}
    assert (converted.spec.checkpoint, converted.resolved.evaluation_interval) == (
        {"frequency": 10},
        4,
    )
    assert converted.resolved.planned_steps(num_rows=None) == 120


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in ("linear", "cosine", "constant", "constant_with_warmup")],
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("polynomial", {"lr_end": 0.2}),
    ],
)
def test_the_rate_is_that_of_transformers(convert, kind, options):
    schedule = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": options, "warmup_ratio": 0.11}
    resolved = convert(RECIPE | schedule | {"max_steps": 50, "learning_rate": 1.0}).resolved
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_scheduler(kind, optimizer, 6, 50, options).lr_lambdas
    ours = [resolved.step_settings(step, 0, 50).lr_scale for step in range(50)]
    assert ours[6:] == pytest.approx([theirs(step) for step in range(6, 50)])
    assert (ours[5] < 1) == (theirs(5) < 1)


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("<think>\na\n</think>\n<answer>\nb\n</answer>", 2 + 1),
        ("<think>\na\n</think>\n<answer>\nb\n</answer> and", 0 + 1),
        ("<think>\n<think>\na\n</think>\nb", 0 + 0.25),
    ],
)
def test_open_r1s_format_rewards_need_no_installation(convert, reply, score):
    keys = {"reward_funcs": ["format", "tag_count"], "reward_weights": [2, 1]}
    rewards = resolve_rewards(convert(RECIPE | keys).resolved.reward)
    assert sum(each.weight * each.load()(completions=[reply])[0] for each in rewards) == score


@pytest.mark.parametrize(
    "text", ["a\nrun: PPO # b", "1e5", "null", "\x1b[2J\u2028x: 1\x85\u202e", "é \"'\\ {a: b}", ""]
)
def test_their_text_stays_text(convert, text):
    converted = convert(RECIPE | {"system_prompt": text, f"x{text}": 1, "loss_type": text})
    assert converted.spec.config["system_prompt"] == text
    assert converted.spec.config.keys() - convert(RECIPE).spec.config.keys() <= {
        "system_prompt",
        "loss_aggregation",
    }
    assert converted.text.replace("\n", "").isprintable()


def test_a_converted_file_trains(convert, tiny_model, tmp_path, ray_cluster):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    keys = {"model_name_or_path": tiny_model, "dataset_name": "rows.jsonl", "max_steps": 2}
    keys |= {"reward_funcs": ["tests.algorithms.scores.share_of_x"], "max_completion_length": 16}
    converted = convert(keys | {"steps_per_generation": 2, "learning_rate": 0.01})
    (config,) = prepare(*load_experiments(converted.file)).variants
    algorithm = config.build_algo()
    result = algorithm.train()
    algorithm.stop()
    assert result["actor/lr"] == pytest.approx((0.01 + 0.005) / 2)  # two steps of a linear decay
    assert result["actor/grad_norm"] > 0
