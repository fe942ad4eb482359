"""What the keys of TRL and verl mean here. `convert` and the unknown-key error both read it.

The defaults are those of TRL 1.20 and verl 0.10, which has not changed them since 0.7.
"""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple


class Key(NamedTuple):
    """One of their keys. Without `how`, its value is copied."""

    ours: str
    default: Any
    """Their default, or the value's type if they have none."""
    how: str = ""
    """What a user must know to translate it by hand. trl.py and verl.py do as it says."""


class Framework(NamedTuple):
    """Their keys. Those that we lack are listed under their reason, as patterns between spaces."""

    name: str
    keys: dict[str, Key]
    aliases: dict[str, str]
    """Other spellings of the start of a key, applied in order."""
    missing: dict[str, str]
    """Keys that change what is learned, unless they are off or have the value after `=`."""
    harmless: dict[str, str]

    def canonical(self, key: str) -> str:
        for alias, usual in self.aliases.items():
            if key == alias or (alias.endswith(".") and key.startswith(alias)):
                key = usual + key.removeprefix(alias)
        return key


# fmt: off
# ruff: noqa: E501

_STEPS = "That counts iterations, each of num_batches_per_update x num_epochs optimiser steps."
_PER_STEP = "That counts the episodes of one optimiser step, over all learners."
_PER_ITERATION = "That counts prompts, each of which gives generations_per_prompt episodes."
_HUB = "Write it as name:config:split."
_DECAY = "It needs lr_decay_steps, which may be auto."
_RATE = "That is a rate, not a share of lr."
_LEARNERS = "That is the number of GPUs that train, over all nodes."
_TP = "num_learners must be a multiple of it."
_TOP_K = "Null turns it off."
_CAP = "That is the threshold at which each token's weight is truncated."
_MASK = "That is [low, high], on each token's learner over sampler probability."
_STREAMING = "Set streaming, max_staleness and num_env_runners; see docs/scaling.md."
_OPTION = "It is an option of a reward, as in {name: ..., key: value}."
_KL = "At 0 there is no KL term. kl_in_reward chooses between the loss and the reward."
_OVERLONG = "That is the length of the buffer at the end of max_response_tokens."
_DISTILLATION = "distillation is k1 as a policy gradient, without task rewards."
_LOGS = "Metrics and replies go to the run's folder, which --output sets. `loggers` adds wandb or mlflow."
_SPEED = "Only speed or memory depends on it."
_RESUME = "`rllib-llm train --resume` goes on from a checkpoint of its own."
_ADAMW = "It is adamw or adamw_8bit."
_NF4 = "It is nf4, and needs lora_rank."
_REMOTE_CODE = "A model's own code is never run."

TRL = Framework(
    "TRL",
    keys={
        "model_name_or_path": Key("model_id", str),
        "model_revision": Key("model_revision", "main", "Null is main."),
        "chat_template": Key("chat_template", str),
        "chat_template_kwargs": Key("chat_template_kwargs", dict),
        "bf16": Key("precision", bool, "It is bf16, fp32 or auto."),
        "gradient_checkpointing": Key("activation_checkpointing", True),
        "torch_compile": Key("torch_compile_learner", False),
        "use_peft": Key("lora_rank", False, "A rank above 0 turns LoRA on."),
        "lora_r": Key("lora_rank", 16, "A rank above 0 turns LoRA on."),
        "lora_alpha": Key("lora_alpha", 32.0, "It needs lora_rank."),
        "use_rslora": Key("lora_alpha", False, "Multiply it by the root of the rank."),
        "lora_target_modules": Key("lora_target_modules", list, "It needs lora_rank."),
        "load_in_4bit": Key("quantization", False, _NF4),
        "bnb_4bit_quant_type": Key("quantization", "nf4", _NF4),
        "dataset_name": Key("dataset", str, _HUB),
        "dataset_config": Key("dataset", str, _HUB),
        "dataset_train_split": Key("dataset", "train", _HUB),
        "dataset_test_split": Key("eval_dataset", "test", _HUB),
        "datasets": Key("dataset", list, "It takes a list, or a mix with weights."),
        "dataset_prompt_column": Key("prompt_key", "prompt"),
        "system_prompt": Key("system_prompt", str),
        "shuffle_dataset": Key("shuffle_dataset", True),
        "reward_funcs": Key("reward", list, "It takes built-ins and file.py:function."),
        "reward_weights": Key("reward_weights", list, "There is one for each reward."),
        "reward_model_name_or_path": Key("reward", str, "Write {name: reward_model, model_id: ...}."),
        "cosine_min_value_wrong": Key("reward", 0.0, _OPTION),
        "cosine_max_value_wrong": Key("reward", -0.5, _OPTION),
        "cosine_min_value_correct": Key("reward", 0.5, _OPTION),
        "cosine_max_value_correct": Key("reward", 1.0, _OPTION),
        "cosine_max_len": Key("reward", 1000, _OPTION),
        "repetition_n_grams": Key("reward", 3, _OPTION),
        "repetition_max_penalty": Key("reward", -1.0, _OPTION),
        "code_language": Key("reward", "python", _OPTION),
        "code_provider": Key("reward", "e2b", _OPTION),
        "ioi_provider": Key("reward", "piston", _OPTION),
        "code_eval_test_batch_size": Key("reward", 1, _OPTION),
        "code_eval_scoring_mode": Key("reward", "weighted_sum", _OPTION),
        "parallel_code_exec_per_proc": Key("reward", 2, _OPTION),
        "max_completion_len": Key("reward", 16384, _OPTION),
        "soft_punish_cache": Key("reward", 4096, _OPTION),

        "temperature": Key("temperature", 1.0),
        "top_p": Key("top_p", 1.0),
        "top_k": Key("top_k", 0, _TOP_K),
        "min_p": Key("min_p", 0.0),
        "repetition_penalty": Key("repetition_penalty", 1.0),
        "max_prompt_length": Key("max_prompt_tokens", int, "A longer prompt is dropped, not cut."),
        "max_completion_length": Key("max_response_tokens", 512),
        "eval_strategy": Key("evaluation_interval", "no", _STEPS),
        "eval_steps": Key("evaluation_interval", float, _STEPS),
        "num_generations_eval": Key("eval_generations_per_prompt", int, "Above 1, it needs eval_temperature."),

        "num_generations": Key("generations_per_prompt", 8),
        "per_device_train_batch_size": Key("global_train_batch_size", 8, _PER_STEP),
        "gradient_accumulation_steps": Key("global_train_batch_size", 1, _PER_STEP),
        "generation_batch_size": Key("num_unique_prompts_per_iter", int, _PER_ITERATION),
        "steps_per_generation": Key("num_batches_per_update", int, "That counts optimiser steps, so divide by gradient_accumulation_steps."),
        "num_iterations": Key("num_epochs", 1),
        "num_train_epochs": Key("stop.epochs", 3.0, "num_epochs is something else: the passes over one rollout."),
        "max_steps": Key("stop.training_iteration", -1, _STEPS),
        "save_strategy": Key("checkpoint.frequency", "steps", _STEPS),
        "save_steps": Key("checkpoint.frequency", 500.0, _STEPS),
        "save_total_limit": Key("checkpoint.keep_latest", int),
        "seed": Key("seed", 42),

        "optim": Key("optimizer", "adamw_torch", _ADAMW),
        "learning_rate": Key("lr", 1e-6),
        "lr_scheduler_type": Key("lr_decay", "linear", _DECAY),
        "lr_scheduler_kwargs.min_lr": Key("lr_min", float, _DECAY),
        "lr_scheduler_kwargs.lr_end": Key("lr_min", 1e-7, _DECAY),
        "lr_scheduler_kwargs.min_lr_rate": Key("lr_min", 0.0, _RATE),
        "warmup_steps": Key("lr_warmup_steps", 0.0, "For a share of the run, use lr_warmup_ratio."),
        "warmup_ratio": Key("lr_warmup_ratio", 0.0, "For a number of steps, use lr_warmup_steps."),
        "weight_decay": Key("weight_decay", 0.0),
        "adam_beta1": Key("adam_betas", 0.9, "That is a list of both."),
        "adam_beta2": Key("adam_betas", 0.999, "That is a list of both."),
        "adam_epsilon": Key("adam_epsilon", 1e-8),
        "max_grad_norm": Key("grad_clip", 1.0, "Null turns it off."),

        "beta": Key("kl_coeff", 0.0),
        "epsilon": Key("clip_low", 0.2, "Set clip_high too."),
        "epsilon_high": Key("clip_high", float, "Under cispo, subtract 1."),
        "delta": Key("clip_dual", float),
        "loss_type": Key("loss_aggregation", "dapo", "dapo is token_mean, grpo is sequence_mean, and dr_grpo is constant."),
        "importance_sampling_level": Key("policy_loss", "token", "sequence is gspo."),
        "scale_rewards": Key("advantage", "group", "group is grpo, and none is dr_grpo."),
        "mask_truncated_completions": Key("mask_truncated", False),
        "entropy_coef": Key("entropy_coeff", 0.0),
        "use_bias_correction_kl": Key("kl_estimator", True, "k2 has the corrected gradient."),
        "vllm_importance_sampling_correction": Key("importance_cap", True, _CAP),
        "vllm_importance_sampling_mode": Key("importance_cap", "sequence_mask", f"{_CAP} token_mask also needs importance_mask."),
        "vllm_importance_sampling_clip_max": Key("importance_cap", 3.0, _CAP),
        "vllm_importance_sampling_clip_min": Key("importance_mask", float, _MASK),

        "use_vllm": Key("engine", False, "It is vllm, torch or auto."),
        "vllm_mode": Key("colocate", "colocate", "Instead of a server, set num_env_runners."),
        "vllm_tensor_parallel_size": Key("tensor_parallel_size", 1, _TP),
        "num_processes": Key("num_learners", 1, _LEARNERS),
        "fsdp": Key("sharding", object, "It is ddp or fsdp."),
        "deepspeed": Key("sharding", object, "fsdp takes the place of ZeRO."),
        "accelerate_config": Key("sharding", "", "fsdp takes the place of ZeRO."),
    },
    aliases={
        "activation_checkpointing": "gradient_checkpointing",
        "evaluation_strategy": "eval_strategy",
        "vllm_importance_sampling_cap": "vllm_importance_sampling_clip_max",
        "config_file": "accelerate_config",
    },
    missing={
        "Dropout is always off.": "lora_dropout",
        "An adapter is plain LoRA, and nothing beside it is trained.": "use_dora lora_modules_to_save lora_target_parameters",
        "Training is in bf16 or fp32, and the only quantization is nf4.": "fp16 load_in_8bit",
        "The optimiser has no such option.": "optim_args",
        "The reference stays the initial policy.": "sync_ref_model",
        "The loss has no such term.": "top_entropy_quantile=1 use_adaptive_entropy off_policy_mask_threshold router_aux_loss_coef neftune_noise_alpha sapo_* vespo_*",
        "Rewards are summed, and then normalised.": "multi_objective_aggregation=sum_then_normalize",
        "The schedule has no such option.": "lr_scheduler_kwargs.*",
        "Pass it to your reward as an option.": "e2b_router_url morph_router_url",
        "Sampling has no such option.": "generation_kwargs.* vllm_guided_decoding_regex vllm_structured_outputs_regex",
        "Write it as dataset and eval_dataset; see docs/datasets.md.": "dataset_mixture.* test_split_size",
        _STREAMING: "max_staleness max_concurrent_rollouts weight_sync_steps",
        "Tools are set by tools and max_turns.": "max_tool_calling_iterations",
        _RESUME: "resume_from_checkpoint",
    },
    harmless={
        _LOGS: "output_dir overwrite_output_dir run_name project report_to logging_* log_on_each_node save_on_each_node save_safetensors log_completions* log_level* log_unique_prompts log_multimodal num_completions_to_print wandb_* trackio_* disable_tqdm save_only_model",
        "Nothing is uploaded.": "push_to_hub* hub_* overwrite_hub_revision callbacks benchmarks",
        _SPEED: "attn_implementation model_init_kwargs.attn_implementation model_init_kwargs.use_cache use_cache gradient_checkpointing_kwargs.* torch_compile_* liger_kernel_config* eval_accumulation_steps use_liger_* tf32 per_device_eval_batch_size dataloader_* ddp_* ds3_* fsdp_config* vllm_* use_transformers_* cache_implementation pad_to_multiple_of torch_empty_cache_steps dataset_streaming dataset_num_proc streaming num_machines remove_unused_columns bnb_* use_bnb_nested_quant",
        "The trained weights are kept in fp32.": "dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype cast_lm_head_to_fp32",
        "With an eval_dataset, the run evaluates before its first update and keeps its best checkpoint.": "do_train do_eval eval_on_start load_best_model_at_end metric_for_best_model greater_is_better",
        "It is always so here.": "disable_dropout lora_task_type",
        "It only tunes a key that has no counterpart.": "ref_model_* entropy_coef_* entropy_target",
        "All randomness derives from seed.": "data_seed full_determinism",
        "Set environment variables in the shell that starts the run.": "env.*",
        _REMOTE_CODE: "trust_remote_code",
    },
)

OPEN_R1_KEYS = ("system_prompt", "dataset_prompt_column", "chat_template")
# open-r1 has its own script, and pins TRL 0.18.
OPEN_R1 = TRL._replace(name="open-r1", keys=TRL.keys | {
    key: TRL.keys[key]._replace(default=default) for key, default in {
        "beta": 0.04, "loss_type": "bnpo", "max_prompt_length": 512, "max_completion_length": 256,
        "gradient_checkpointing": False, "vllm_mode": "server", "use_bias_correction_kl": False,
        "vllm_importance_sampling_correction": False, "reward_funcs": ["accuracy", "format", "tag_count"],
    }.items()
})

VERL = Framework(
    "verl",
    keys={
        "model.path": Key("model_id", str),
        "model.custom_chat_template": Key("chat_template", str),
        "data.apply_chat_template_kwargs": Key("chat_template_kwargs", dict),
        "model.enable_gradient_checkpointing": Key("activation_checkpointing", True),
        "model.lora_rank": Key("lora_rank", 0, "A rank above 0 turns LoRA on."),
        "model.lora_alpha": Key("lora_alpha", 16.0, "It needs lora_rank."),
        "model.lora.rank": Key("lora_rank", 0, "A rank above 0 turns LoRA on."),
        "model.lora.alpha": Key("lora_alpha", 32.0, "It needs lora_rank."),
        "model.target_modules": Key("lora_target_modules", list, "It needs lora_rank."),
        "model.lora_adapter_path": Key("lora_adapter", str),
        "data.train_files": Key("dataset", list),
        "data.val_files": Key("eval_dataset", list),
        "data.val_max_samples": Key("eval_num_prompts", -1, "It takes the first rows."),
        "data.prompt_key": Key("prompt_key", str),
        "data.image_key": Key("image_key", "images", "`images` is found without it."),
        "data.shuffle": Key("shuffle_dataset", True),
        "data.seed": Key("seed", int),
        "custom_reward_function.path": Key("reward", str, "Write file.py:function."),
        "custom_reward_function.name": Key("reward", "compute_score", "Write file.py:function."),
        "custom_reward_function.reward_kwargs": Key("reward", dict, _OPTION),
        "reward_model.enable": Key("reward", False, "Write {name: reward_model, model_id: ...}."),
        "reward_model.model.path": Key("reward", str, "Write {name: reward_model, model_id: ...}."),
        "reward_model.reward_manager": Key("reward", "naive", "For dapo's length penalty, set overlong_buffer_tokens."),
        "reward_model.overlong_buffer.enable": Key("overlong_buffer_tokens", False, _OVERLONG),
        "reward_model.overlong_buffer.len": Key("overlong_buffer_tokens", 0, _OVERLONG),
        "reward_model.overlong_buffer.penalty_factor": Key("overlong_buffer_tokens", 1.0, _OVERLONG),
        "reward_model.reward_kwargs.max_resp_len": Key("overlong_buffer_tokens", int, _OVERLONG),

        "rollout.temperature": Key("temperature", 1.0),
        "rollout.top_p": Key("top_p", 1.0),
        "rollout.top_k": Key("top_k", -1, _TOP_K),
        "rollout.repetition_penalty": Key("repetition_penalty", 1.0),
        "data.max_prompt_length": Key("max_prompt_tokens", 512),
        "data.max_response_length": Key("max_response_tokens", 512),
        "data.filter_overlong_prompts": Key("on_long_prompt", False, "It is drop or error."),
        "data.truncation": Key("on_long_prompt", "error", "It is drop or error."),
        "trainer.test_freq": Key("evaluation_interval", -1, "Null is never."),
        "rollout.val_kwargs.temperature": Key("eval_temperature", 0.0),
        "rollout.val_kwargs.do_sample": Key("eval_temperature", False, "0 is greedy."),
        "rollout.val_kwargs.top_p": Key("eval_top_p", 1.0),
        "rollout.val_kwargs.top_k": Key("eval_top_k", -1, _TOP_K),
        "rollout.val_kwargs.n": Key("eval_generations_per_prompt", 1, "Above 1, it needs eval_temperature."),

        "data.train_batch_size": Key("num_unique_prompts_per_iter", 1024),
        "rollout.n": Key("generations_per_prompt", 1),
        "actor.ppo_mini_batch_size": Key("global_train_batch_size", 256, "That counts episodes, so multiply by rollout.n."),
        "actor.ppo_epochs": Key("num_epochs", 1),
        "actor.use_dynamic_bsz": Key("max_tokens_per_micro_batch", False, "Micro-batches are always cut by tokens."),
        "actor.ppo_max_token_len_per_gpu": Key("max_tokens_per_micro_batch", 16384, "Micro-batches are always cut by tokens."),
        "trainer.total_epochs": Key("stop.epochs", 30),
        "trainer.total_training_steps": Key("stop.training_iteration", int),
        "trainer.save_freq": Key("checkpoint.frequency", -1, "Null leaves only the saves by the clock and at the end."),
        "trainer.max_actor_ckpt_to_keep": Key("checkpoint.keep_latest", int),

        "actor.optim.optimizer": Key("optimizer", "AdamW", _ADAMW),
        "actor.optim.lr": Key("lr", 1e-6),
        "actor.optim.lr_warmup_steps": Key("lr_warmup_steps", -1, "That counts optimiser steps, not iterations."),
        "actor.optim.lr_warmup_steps_ratio": Key("lr_warmup_ratio", 0.0, "For a number of steps, use lr_warmup_steps."),
        "actor.optim.lr_scheduler_type": Key("lr_decay", "constant", _DECAY),
        "actor.optim.lr_decay_steps": Key("lr_decay_steps", int, "That counts optimiser steps, not iterations."),
        "actor.optim.min_lr": Key("lr_min", float, _DECAY),
        "actor.optim.min_lr_ratio": Key("lr_min", 0.0, _RATE),
        "actor.optim.weight_decay": Key("weight_decay", 0.01),
        "actor.optim.betas": Key("adam_betas", [0.9, 0.999]),
        "actor.optim.override_optimizer_config.eps": Key("adam_epsilon", 1e-8),
        "actor.grad_clip": Key("grad_clip", 1.0),

        "algorithm.adv_estimator": Key("advantage", "gae", "For gae, run TextPPO."),
        "algorithm.norm_adv_by_std_in_grpo": Key("advantage", True, "Off, it is dr_grpo."),
        "algorithm.gamma": Key("gamma", 1.0, "Only gae and reinforce_plus_plus discount."),
        "algorithm.lam": Key("lambda_", 1.0, "Only gae has it."),
        "critic.optim.lr": Key("vf_lr", 1e-5, "That is the rate of a value head on the policy."),
        "critic.cliprange_value": Key("vf_clip_param", 0.5, "Only gae has it."),
        "distillation.enabled": Key("advantage", False, "Set it to distillation."),
        "distillation.teacher_models.teacher_model.model_path": Key("teacher_model_id", str, "It needs advantage: distillation."),
        "distillation.distillation_loss.loss_mode": Key("advantage", "k3", _DISTILLATION),
        "distillation.distillation_loss.use_policy_gradient": Key("advantage", False, _DISTILLATION),
        "distillation.distillation_loss.use_task_rewards": Key("advantage", True, _DISTILLATION),
        "actor.policy_loss.loss_mode": Key("policy_loss", "vanilla", "vanilla is clipped."),
        "actor.loss_agg_mode": Key("loss_aggregation", "token-mean", "It is token_mean, sequence_mean or constant."),
        "actor.clip_ratio": Key("clip_low", 0.2, "Set clip_high too."),
        "actor.clip_ratio_low": Key("clip_low", 0.2, "At 1, nothing is clipped from below."),
        "actor.clip_ratio_high": Key("clip_high", 0.2),
        "actor.clip_ratio_c": Key("clip_dual", 3.0, "Null turns it off."),
        "actor.entropy_coeff": Key("entropy_coeff", 0.0),
        "actor.use_kl_loss": Key("kl_coeff", False, _KL),
        "actor.kl_loss_coef": Key("kl_coeff", 0.001, _KL),
        "actor.kl_loss_type": Key("kl_estimator", "low_var_kl", "low_var_kl is k3."),
        "algorithm.use_kl_in_reward": Key("kl_in_reward", False, "It needs kl_coeff."),
        "algorithm.kl_ctrl.kl_coef": Key("kl_coeff", 0.001, _KL),
        "algorithm.kl_penalty": Key("kl_estimator", "kl", "kl is k1."),
        "algorithm.filter_groups.enable": Key("dynamic_sampling", False),
        "algorithm.filter_groups.max_num_gen_batches": Key("max_sampling_rounds", 0, "It is at least 1."),
        "algorithm.rollout_correction.rollout_is": Key("importance_cap", str, _CAP),
        "algorithm.rollout_correction.rollout_is_threshold": Key("importance_cap", object, f"{_CAP} low_high also needs importance_mask."),
        "algorithm.rollout_correction.rollout_rs": Key("importance_mask", str, _MASK),
        "algorithm.rollout_correction.rollout_rs_threshold": Key("importance_mask", object, f"{_MASK} token_k1 bounds the inverse."),

        "rollout.name": Key("engine", "vllm", "It is vllm, torch or auto."),
        "rollout.tensor_model_parallel_size": Key("tensor_parallel_size", 2, _TP),
        "trainer.n_gpus_per_node": Key("num_learners", 8, _LEARNERS),
        "trainer.nnodes": Key("num_learners", 1, _LEARNERS),
        "actor.ulysses_sequence_parallel_size": Key("sequence_parallel_size", 1, _TP),
        "actor.strategy": Key("sharding", "fsdp", "It is ddp or fsdp."),
        "actor.fsdp_config.optimizer_offload": Key("offload", False),
    },
    aliases={
        "actor_rollout_ref.": "",
        "reward.custom_reward_function.": "custom_reward_function.",
        "reward.reward_manager.name": "reward_model.reward_manager",
        "reward.reward_model.model_path": "reward_model.model.path",
        "reward.reward_model.": "reward_model.",
        "reward.": "reward_model.",
        "reward_model.reward_kwargs.overlong_buffer_cfg.": "reward_model.overlong_buffer.",
        "rollout.prompt_length": "data.max_prompt_length",
        "rollout.response_length": "data.max_response_length",
        "model.lora.adapter_path": "model.lora_adapter_path",
        "actor.optim.warmup_style": "actor.optim.lr_scheduler_type",
        "actor.optim.lr_decay_style": "actor.optim.lr_scheduler_type",
        "actor.optim.clip_grad": "actor.grad_clip",
        "actor.fsdp_config.ulysses_sequence_parallel_size": "actor.ulysses_sequence_parallel_size",
        "actor.megatron.optimizer_offload": "actor.fsdp_config.optimizer_offload",
    },
    missing={
        "Give tools or an env instead; see docs/environments.md.": "rollout.multi_turn.* rollout.agent.default_agent_loop=single_turn_agent rollout.agent.agent_loop_config_path data.tool_config_path",
        "Give dataset a function that returns the rows; see docs/datasets.md.": "data.custom_cls.* data.sampler.* data.datagen.* data.train_max_samples=-1",
        "The critic is a value head on the policy, and is trained with it from the first step.": "trainer.critic_warmup critic.model.path critic.optim.* critic.ppo_epochs critic.ppo_mini_batch_size",
        "Distillation has one teacher, and no loss settings of its own.": "distillation.distillation_loss.* distillation.teacher_key distillation.teacher_models.*.model_path",
        _STREAMING: "async_training.* trainer.v1.trainer_mode=sync trainer.v1.*_async.* trainer.v1.sampler.max_off_policy_*",
        "Use stop and evaluation_interval, which count iterations.": "rollout.total_rollout_steps rollout.total_epochs rollout.test_freq",
        "The KL coefficient is fixed.": "algorithm.kl_ctrl.type=fixed",
        "The loss has no such term.": "actor.policy_loss.* actor.tau_* actor.loss_scale_factor algorithm.use_pf_ppo algorithm.pf_ppo.* algorithm.gdpo_* algorithm.rollout_correction.loss_type=ppo_clip algorithm.rollout_correction.* model.mtp.* *_loss_coeff",
        "The learner routes tokens to experts by itself.": "actor*.router_replay.mode=disabled rollout.enable_rollout_routing_replay",
        "An adapter is plain LoRA, without dropout, on lora_target_modules.": "model.exclude_modules model.lora.type=lora model.lora.dropout model.lora.*_modules model.lora.*_init_method",
        "The model is taken as its files describe it.": "model.override_config.* model.tokenizer_path model.hf_config_path model.external_lib",
        "Sampling has no such option.": "rollout.ignore_eos rollout.quantization rollout.over_sample_rate",
        "Groups are filtered by their task reward.": "algorithm.filter_groups.metric=acc algorithm.filter_groups.metric=score algorithm.filter_groups.metric=seq_reward",
        "Pass it to your reward as an option.": "*sandbox_fusion.* reward_model.reward_kwargs.*",
        "The schedule has no such option.": "actor.optim.num_cycles=0.5 actor.optim.lr_warmup_init",
        "Use `rllib-llm eval`.": "trainer.val_only",
        _RESUME: "trainer.resume_from_path",
    },
    harmless={
        _LOGS: "trainer.project_name trainer.experiment_name trainer.logger trainer.default_*_dir trainer.*_data_dir trainer.log_val_generations trainer.max_critic_ckpt_to_keep trainer.del_local_ckpt_after_load actor.checkpoint.* *profiler.* rollout.trace.* rollout.prometheus.* rollout.disable_log_stats actor.calculate_* reward_model.overlong_buffer.log",
        _RESUME: "trainer.resume_mode",
        "The teacher runs on the learners.": "distillation.*",
        "For GPUs that only sample, set num_env_runners instead of colocate.": "rollout.nnodes rollout.n_gpus_per_node",
        "All randomness derives from seed.": "rollout.seed actor.data_loader_seed *.full_determinism",
        "The vision tower is always frozen.": "actor.freeze_vision_tower",
        "With an eval_dataset and an evaluation_interval, the run evaluates before its first update.": "trainer.val_before_train",
        "optimizer alone decides which library is used.": "actor.optim.optimizer_impl",
        "The actor's size holds for every model.": "*ulysses_sequence_parallel_size",
        "The learners use FSDP, and no other parallelism but sequence_parallel_size.": "*.megatron.* *.veomni.* *.torchtitan.* actor.engine.* *.fsdp_config.* *model_engine actor@* actor.optim.override_optimizer_config.*offload* actor.optim.override_optimizer_config.overlap_* actor.optim.override_optimizer_config.use_precision_aware_optimizer",
        "vLLM is set up from the other settings. engine_kwargs changes its arguments.": "rollout.gpu_memory_utilization rollout.engine_kwargs.* rollout.enable_* rollout.enforce_eager rollout.free_cache_engine rollout.max_* rollout.*_parallel_size rollout.load_format rollout.layered_summon rollout.mode rollout.dtype rollout.cudagraph_* rollout.checkpoint_engine.* rollout.multi_stage_wake_up rollout.skip_tokenizer_init rollout.calculate_log_probs",
        _SPEED: "*micro_batch_size* *log_prob_* *max_token_len_per_gpu ref.* critic.* *.use_remove_padding *.use_torch_compile *.use_shm model.use_liger model.*fused_kernel* model.enable_activation_offload model.lora.merge actor.entropy_checkpointing actor.entropy_from_* actor.use_prefix_grouper actor.pad_to_length hybrid_engine nccl_timeout data.*_workers data.val_batch_size data.gen_batch_size data.return_* data.image_patch_size reward_model.rollout.* reward_model.num_workers reward_model.enable_resource_pool reward_model.nnodes reward_model.n_gpus_per_node rollout.agent.num_workers model.tiled_mlp.* reward_model.use_reward_loop trainer.balance_batch trainer.device trainer.use_legacy_worker_impl trainer.use_v1 ray_kwargs.* transfer_queue.* hydra.*",
        _REMOTE_CODE: "*.trust_remote_code",
    },
)
# fmt: on


def find_reason(reasons: Mapping[str, str], key: str) -> tuple[str, list[str]]:
    """Why `key` is left out, if it is listed, and the values that say only what we do anyway."""
    for reason, patterns in reasons.items():
        entries = [pattern.partition("=") for pattern in patterns.split()]
        if found := [value for pattern, _, value in entries if fnmatchcase(key, pattern)]:
            return reason, found
    return "", []


def flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a nested mapping, under dotted names."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from flatten(f"{key}.{name}", item)
    else:
        yield key, value


def advice_on(key: str, value: Any = None, *, section: str = "") -> str:
    """Sentences, with a leading space, on a key of theirs that was given to us; or nothing.

    `section` is put before our config keys, for a reader who is outside `config`.
    """
    written = next(flatten(key, value), (key,))[0]
    for framework in (TRL, VERL):
        name = framework.canonical(written)
        is_theirs = f" {framework.name}'s {written}"
        # People also write verl's keys without their sections.
        tails = [known for known in framework.keys if known.endswith(f".{name}")]
        for known in (name, key, *(tails if "_" in name else ())):
            if entry := framework.keys.get(known):
                ours = entry.ours if "." in entry.ours else section + entry.ours
                return f"{is_theirs} is {ours!r} here. {entry.how}".rstrip()
        for reasons in (framework.missing, framework.harmless):
            if reason := find_reason(reasons, name)[0]:
                return f"{is_theirs} has no counterpart. {reason}"
    return ""
