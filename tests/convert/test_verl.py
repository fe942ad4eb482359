"""A verl script's settings, in our terms."""

import pytest

from rllib_llm.cli.main import main

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
CORRECTION = "algorithm.rollout_correction.rollout"
SCRIPT = f"""#!/bin/bash
set -x
python3 -m verl.trainer.main_ppo \\
    algorithm.adv_estimator=grpo \\
    actor_rollout_ref.model.path=some/model \\
    data.train_files="['$HOME/a.parquet', 'b.parquet']" \\
    data.val_files=c.parquet \\
    data.train_batch_size=64 \\
    {ACTOR}.ppo_mini_batch_size=16 \\
    {ROLLOUT}.n=5 "$@"
"""


def test_verls_defaults_are_written_out(convert):
    converted = convert(SCRIPT)
    assert (converted.spec.run, converted.spec.stop) == ("GRPO", {"epochs": 30})
    assert converted.spec.config == {
        "model_id": "some/model",
        "activation_checkpointing": True,
        "dataset": ["~/a.parquet", "b.parquet"],
        "eval_dataset": "c.parquet",
        "reward": "math_answer",
        "strip_special_tokens": True,
        "engine": "vllm",
        "max_prompt_tokens": 512,
        "on_long_prompt": "error",
        "evaluation_interval": None,
        "num_unique_prompts_per_iter": 64,
        "generations_per_prompt": 5,
        "global_train_batch_size": 80,
        "weight_decay": 0.01,
        "advantage": "grpo",
        "clip_dual": 3.0,
        "num_learners": 8,
        "sharding": "fsdp",
        "colocate": True,
        "tensor_parallel_size": 2,
    }
    assert converted.resolved.num_batches_per_update == 4
    assert "math_answer stands in" in converted.under("DIFFERS")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            f"{ACTOR}.ppo_epochs=2 {ACTOR}.optim.lr_warmup_steps=10",
            {"num_epochs": 2, "lr_warmup_steps": 80, "lr_decay_steps": None},
        ),
        (
            f"{ACTOR}.optim.warmup_style=cosine {ACTOR}.optim.min_lr_ratio=0.1 "
            f"{ACTOR}.optim.lr_warmup_steps_ratio=0.05 trainer.total_training_steps=100",
            {"lr_decay": "cosine_after_warmup", "lr_min": 1e-7, "total_steps": 400},
        ),
        (f"{ACTOR}.kl_loss_coef=0.5", {"kl_coeff": 0}),
        (f"{ACTOR}.use_kl_loss=True", {"kl_coeff": 0.001, "kl_estimator": "k3"}),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k3+", {"kl_estimator": "k2"}),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.02",
            {"kl_coeff": 0.02, "kl_in_reward": True, "kl_estimator": "k1"},
        ),
        (
            "algorithm.norm_adv_by_std_in_grpo=False algorithm.gamma=0.9 "
            f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
            {"advantage": "dr_grpo", "loss_aggregation": "constant", "gamma": 1},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.loss_agg_mode=token-mean",
            {"policy_loss": "gspo", "loss_aggregation": "sequence_mean", "clip_dual": None},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            {"policy_loss": "cispo", "clip_low": 1, "clip_dual": None},
        ),
        (
            f"{ACTOR}.clip_ratio=0.3 {ACTOR}.clip_ratio_high=null",
            {"clip_low": 0.2, "clip_high": 0.3},
        ),
        (
            f"algorithm.adv_estimator=gae algorithm.lam=0.9 {ROLLOUT}.n=1",
            {"has_critic": True, "lambda_": 0.9, "global_train_batch_size": 16},
        ),
        (
            "+algorithm.filter_groups.enable=True reward.reward_manager.name=dapo "
            "+reward.reward_kwargs.overlong_buffer_cfg={enable:True,len:128}",
            {"dynamic_sampling": True, "overlong_buffer_tokens": 128},
        ),
        ("actor_rollout_ref.model.lora_rank=64", {"lora_rank": 64, "lora_alpha": 16}),
        ("actor_rollout_ref.model.lora.rank=8", {"lora_rank": 8, "lora_alpha": 32}),
        (
            f"{CORRECTION}_is=token {CORRECTION}_is_threshold=0.5_5.0",
            {"importance_cap": 5, "importance_mask": [0.5, 5]},
        ),
        (
            f"{CORRECTION}_rs=token_k1 {CORRECTION}_rs_threshold=0.25_2.0",
            {"importance_cap": None, "importance_mask": [0.5, 4]},
        ),
        (
            f"{CORRECTION}_is=token {CORRECTION}_rs=seq_mean_k1 {CORRECTION}_rs_threshold=2",
            {"importance_cap": 2, "importance_mask": None},
        ),
        ("trainer.nnodes=2 trainer.n_gpus_per_node=4", {"num_learners": 8, "num_env_runners": 4}),
        ("trainer.n_gpus_per_node=1", {"num_learners": 0, "tensor_parallel_size": 1}),
        (f"{ROLLOUT}.top_k=20", {"top_k": 20, "engine": "vllm"}),
        (
            f"{ROLLOUT}.top_k=20 {ROLLOUT}.temperature=0.6",
            {"engine": "torch", "num_env_runners": 8},
        ),
        (
            f"trainer.test_freq=5 {ROLLOUT}.val_kwargs.n=4 {ROLLOUT}.val_kwargs.temperature=0.7",
            {"evaluation_interval": 5, "eval_generations_per_prompt": 4, "eval_temperature": 0.7},
        ),
        (
            f"{ACTOR}.optim.lr_warmup_steps=0 {ACTOR}.optim.lr_warmup_steps_ratio=0.1",
            {"lr_warmup_ratio": 0.1},
        ),
        (f"{ROLLOUT}.val_kwargs.n=4", {"eval_generations_per_prompt": 1}),
        ("data.max_response_length=${data.train_batch_size}", {"max_response_tokens": 64}),
        (
            "+data.apply_chat_template_kwargs.enable_thinking=False",
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "custom_reward_function.path=/a/b.py +custom_reward_function.reward_kwargs.scale=2",
            {"reward": {"name": "/a/b.py:compute_score", "scale": 2}},
        ),
    ],
)
def test_settings_keep_their_meaning(convert, overrides, expected):
    resolved = convert(SCRIPT, *overrides.split()).resolved
    assert {key: getattr(resolved, key) for key in expected} == expected


def test_every_key_is_named_and_what_matters_stands_apart(convert):
    differs = ["algorithm.use_pf_ppo=True", "made.up=1", "algorithm.adv_estimator=remax"]
    differs += [f"{ACTOR}.ppo_mini_batch_size=24", "data.truncation=left"]
    harmless = ["trainer.logger=[console]", "trainer.critic_warmup=0", f"{ACTOR}.kl_loss_coef=1"]
    converted = convert(SCRIPT, *differs, *harmless)
    for topic, other, overrides in (
        ("DIFFERS", "HARMLESS", differs),
        ("HARMLESS", "DIFFERS", harmless),
    ):
        for key in (override.partition("=")[0] for override in overrides):
            assert key in converted.under(topic) and key not in converted.under(other)
    assert converted.resolved.global_train_batch_size == 80


def test_distillation_keeps_its_teacher_and_names_another_loss(convert):
    keys = [f"{ROLLOUT}.n=1", "distillation.enabled=True"]
    assert "Distillation is left out" in convert(SCRIPT, *keys).under("DIFFERS")
    keys += ["distillation.teacher_models.teacher_model.model_path=big/model"]
    assert "k1, as a policy gradient" in convert(SCRIPT, *keys).under("DIFFERS")
    ours = "loss_mode=k1", "use_policy_gradient=True", "use_task_rewards=False"
    same = convert(SCRIPT, *keys, *(f"distillation.distillation_loss.{key}" for key in ours))
    assert (same.resolved.advantage, same.resolved.teacher_model_id) == (
        "distillation",
        "big/model",
    )
    assert "distillation" not in same.under("DIFFERS").lower()


def test_an_unknown_value_is_named_and_can_be_given(convert):
    script = SCRIPT.replace('"$@"', "trainer.nnodes=$NODES data.val_files=$(ls *.parquet) $MORE")
    converted = convert(script)
    for name in ("trainer.nnodes: $NODES is not set", "$(ls ...) on line 10", "$MORE"):
        assert name in converted.under("UNKNOWN")
    assert converted.spec.config["eval_dataset"] == "$(ls ...)"
    assert convert(script, "NODES=3").resolved.num_learners == 24


def test_no_secret_is_copied(convert):
    options = "+custom_reward_function.reward_kwargs"
    script = "export WANDB_API_KEY=leak1; HF_TOKEN=${HF_TOKEN:-leak2}; MAX_TOKEN=99\n" + SCRIPT
    script = script.replace(
        '"$@"',
        f"custom_reward_function.path=r.py {options}.api_key=leak3 {options}.a=$WANDB_API_KEY "
        f"{options}.b=x$HF_TOKEN {options}.url='https://me:leak4@host/v1?key=leak5&n=1' "
        f"{options}.c=sk-leak6leak6leak6leak6 {options}.d=$(login leak7) +made.up=leak8 leak9 "
        f"{options}.e=${{JUDGE_TOKEN:-leak10}} data.max_response_length=$MAX_TOKEN "
        "data.prompt_key=q",
    )
    converted = convert(script)
    assert "leak" not in converted.text
    assert "api_key: it holds a secret" in converted.under("UNKNOWN")
    assert converted.spec.config["reward"]["url"] == "https://[hidden]@host/v1?key=[hidden]&n=1"
    assert (converted.resolved.max_response_tokens, converted.resolved.prompt_key) == (99, "q")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_from_windows_reads_the_same(convert, encoding):
    assert convert(SCRIPT.replace("\n", "\r\n").encode(encoding)).text == convert(SCRIPT).text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "No command in it starts verl.trainer.main_ppo"),
        ("torchrun -m verl.trainer.sft_trainer", "does no reinforcement learning"),
        ("a=1\nif true; then", "cannot be read as bash"),
        ("f() { f; }; f", "calls itself"),
        ("a=x\n" + "a=$a$a\n" * 40, "grows beyond"),
        ("for a in 1 2 3 4 5 6 7 8 9; do " * 9 + ":;" + " done;" * 9, "statements"),
        (SCRIPT.replace("=64", "=many"), "data.train_batch_size is 'many', but must be a whole"),
        (SCRIPT.replace("=16", "=0"), "ppo_mini_batch_size is 0, but must be at least 1"),
        (SCRIPT.replace('"$@"', f"{ROLLOUT}.top_p=2"), "rollout.top_p cannot be converted"),
        ({"run": "GRPO"}, "none of the keys of TRL's GRPO trainer"),
        ({"learning_rate": 1, "packing": True}, "not for GRPO"),
        ({"num_generations": 3, "num_processes": 1}, "must divide the 8 episodes"),
        ({"reward_funcs": ["a.b"], "reward_weights": [1, 2]}, "one for each reward"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_one_line_that_names_the_cause(source, capsys, content, message):
    assert main(["convert", source(content)]) == 2
    output = capsys.readouterr()
    assert message in output.err and output.err.count("\n") == 1 and not output.out
