"""What a YAML file of TRL or open-r1 means here. keys.py has the keys that are simply copied."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rllib_llm.convert import common
from rllib_llm.convert.common import positive
from rllib_llm.convert.draft import Draft, Topic
from rllib_llm.convert.hydra import read_value
from rllib_llm.convert.keys import OPEN_R1, OPEN_R1_KEYS, TRL
from rllib_llm.convert.trl_rewards import OPEN_R1_REWARDS, set_rewards
from rllib_llm.errors import ConfigError

_GRPO_KEYS = {"reward_funcs", "num_generations", "reward_model_name_or_path"}
_OTHER_TRAINERS_KEYS = {"max_length", "max_seq_length", "packing", "dataset_text_field"}
_AGGREGATIONS = {
    **dict.fromkeys(("dapo", "bnpo", "cispo"), "token_mean"),
    "grpo": "sequence_mean",
    "dr_grpo": "constant",
}
_COSINES = ("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "cosine_with_restarts")
_DECAYS = {
    **dict.fromkeys(("linear", "polynomial"), "linear"),
    **dict.fromkeys(_COSINES, "cosine_after_warmup"),
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
}
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    "paged_adamw_8bit": "adamw_8bit",
}
_LOGGING_STEPS = 10


def from_trl(content: Mapping[Any, Any]) -> Draft:
    if not content.keys() & TRL.keys.keys() - {"seed", "num_processes"}:
        raise ConfigError(
            "It has none of the keys of TRL's GRPO trainer. Give such a YAML file, "
            "or a verl launch script."
        )
    if (others := content.keys() & _OTHER_TRAINERS_KEYS) and not content.keys() & _GRPO_KEYS:
        raise ConfigError(f"It has {min(others)} and no reward_funcs, so it is not for GRPO.")
    rewards = set(re.findall(r"[\w.]+", str(content.get("reward_funcs"))))
    is_open_r1 = rewards & OPEN_R1_REWARDS.keys() or (
        "reward_funcs" not in content and content.keys() & OPEN_R1_KEYS
    )
    draft = Draft(OPEN_R1 if is_open_r1 else TRL)
    for key, value in content.items():
        draft.give(str(key), _as_trl_reads(str(key), value))
    draft.copy_plain_keys()
    steps_per_iteration = _batches(draft)
    _length(draft, steps_per_iteration)
    for step in (_model, _lora, _quantization, _data, set_rewards, _optimiser, _loss, _layout):
        step(draft)
    _evaluation_and_saving(draft, steps_per_iteration)
    common.require(draft, "model_name_or_path", "dataset_name", "reward_funcs")
    common.note_kept_checkpoints(draft)
    draft.account_for_the_rest()
    return draft


def _as_trl_reads(key: str, value: Any) -> Any:
    """TRL takes a number in quotes, and the false that YAML makes of a bare `no`."""
    default = TRL.keys[key].default if key in TRL.keys else None
    if isinstance(value, str) and (default in (int, float) or type(default) in (int, float)):
        return read_value(value)
    if key == "scale_rewards" and isinstance(value, bool):
        return "group" if value else "none"
    return "no" if key.endswith("_strategy") and value is False else value


def _batches(draft: Draft) -> int:
    """Returns the optimiser steps of an iteration."""
    sizes = "per_device_train_batch_size", "gradient_accumulation_steps", "num_processes"
    whole, in_steps = "generation_batch_size", "steps_per_generation"
    generations = draft.count("num_generations")
    per_process = draft.count(sizes[0]) * draft.count(in_steps if draft[in_steps] else sizes[1])
    if "num_processes" not in draft.given:
        least = 1 if draft[whole] else generations // math.gcd(generations, per_process)
        draft.given["num_processes"] = least
        draft.note(
            Topic.UNKNOWN,
            f"num_processes, the number of GPUs that train, is taken to be {least}, the least "
            "that fits. The batch sizes grow with it.",
        )
    episodes = draft.count(whole) if draft[whole] else per_process * draft.count("num_processes")
    if episodes % generations:
        raise draft.error("num_generations", f"must divide the {episodes} episodes of a rollout")
    per_step = math.prod(map(draft.count, sizes))
    if draft["num_iterations"] == 1 and per_step % episodes == 0:
        episodes = per_step  # All of a step's rounds of generation see the same weights.
    sources = (whole,) if draft[whole] else (in_steps, *sizes)
    draft.set("num_unique_prompts_per_iter", episodes // generations, *sources, "num_generations")
    return common.split_rollout(draft, episodes, per_step, *sizes) * draft.count("num_iterations")


def _length(draft: Draft, steps_per_iteration: int) -> None:
    if draft["max_steps"] > 0:
        iterations = math.ceil(draft["max_steps"] / steps_per_iteration)
        draft.set("stop.training_iteration", iterations, "max_steps")
        if draft["max_steps"] % steps_per_iteration:
            draft.set("total_steps", draft["max_steps"], "max_steps")
            text = f"The last iteration is finished, at step {iterations * steps_per_iteration}."
            draft.differs(text, "max_steps")
    else:
        draft.set("stop.epochs", draft["num_train_epochs"], "num_train_epochs")


def _model(draft: Draft) -> None:
    if draft["model_revision"] != "main":
        draft.set("model_revision", draft["model_revision"], "model_revision")
    if draft["bf16"] is not None and not draft.given.get("fp16"):
        draft.set("precision", "bf16" if draft["bf16"] else "fp32", "bf16")
    draft.set("top_k", positive(draft["top_k"]), "top_k")


def _lora(draft: Draft) -> None:
    if not draft["use_peft"]:
        unused = [key for key in draft.given if key.startswith("lora_")]
        if unused:
            draft.note(Topic.HARMLESS, "Without use_peft, there is no adapter.", *unused)
        return
    rank = draft.count("lora_r")
    draft.set("lora_rank", rank, "use_peft", "lora_r")
    alpha = draft["lora_alpha"] * (math.sqrt(rank) if draft["use_rslora"] else 1)
    draft.set("lora_alpha", alpha, "lora_alpha", "use_rslora")
    targets = draft["lora_target_modules"]
    if not targets:
        targets = ["q_proj", "v_proj"]
        draft.note(
            Topic.UNKNOWN,
            "lora_target_modules is left to peft, which goes by the architecture. "
            "Below is its choice for Llama, Qwen, Mistral and Gemma.",
        )
    draft.set("lora_target_modules", targets, "lora_target_modules")
    if "lora_dropout" not in draft.given:
        draft.differs("TRL's lora_dropout is 0.05 by default. Here dropout is always off.")


def _quantization(draft: Draft) -> None:
    switch, kind = "load_in_4bit", "bnb_4bit_quant_type"
    if draft[switch] and draft["use_peft"]:
        draft.set("quantization", draft.choose(kind, {"nf4": "nf4"}), switch, kind)
    elif draft[switch]:
        draft.differs("Left out. Without use_peft, the weights are trained unquantised.", switch)


def _data(draft: Draft) -> None:
    name, config = "dataset_name", "dataset_config"
    if draft["datasets"]:
        _mixture(draft)
    elif draft[name]:
        dataset = _hub_id(draft[name], draft[config], draft["dataset_train_split"])
        draft.set("dataset", dataset, name, config, "dataset_train_split")
        if draft["eval_strategy"] != "no":
            dataset = _hub_id(draft[name], draft[config], draft["dataset_test_split"])
            draft.set("eval_dataset", dataset, name, config, "dataset_test_split")
    # TRL samples straight on from a string. These keys show a script that makes it a message.
    is_chat = draft.framework is OPEN_R1 or draft.given.keys() & OPEN_R1_KEYS
    draft.set("prompt_format", "chat" if is_chat else "raw")
    limit = "max_prompt_length"
    if draft.given.get(limit, draft[limit]):
        draft.set("max_prompt_tokens", draft[limit], limit)
        draft.differs(f"A prompt of over {draft[limit]} tokens is dropped, not cut.", limit)


def _mixture(draft: Draft) -> None:
    parts = []
    for part in draft["datasets"]:
        if not isinstance(part, dict) or not isinstance(part.get("path"), str):
            raise draft.error("datasets", "each of them needs a path")
        dataset = _hub_id(part["path"], part.get("name"), part.get("split", "train"))
        parts.append({"dataset": dataset})
        if "fraction" in part:
            parts[-1]["weight"] = part["fraction"]
            draft.differs("The shares are kept, but no part is cut to fit them.", "datasets")
        for key in sorted(map(str, part.keys() - {"path", "name", "split", "fraction"})):
            draft.differs(f"A part's {key} is left out; see docs/datasets.md.", "datasets")
    draft.set("dataset", {"mix": parts}, "datasets")


def _hub_id(name: str, config: str | None, split: str) -> str:
    return f"{name}:{config or ''}:{split}" if config or split != "train" else name


def _optimiser(draft: Draft) -> None:
    draft.set("optimizer", draft.choose("optim", _OPTIMIZERS), "optim")
    draft.set("adam_betas", [draft["adam_beta1"], draft["adam_beta2"]], "adam_beta1", "adam_beta2")
    draft.set("grad_clip", positive(draft["max_grad_norm"]), "max_grad_norm")
    if draft["weight_decay"]:
        draft.differs("Norms and biases decay too, which TRL exempts.", "weight_decay")
    shape, warmup = "lr_scheduler_type", draft["warmup_steps"]
    if draft[shape] == "constant":  # It ignores the warm-up.
        return
    if warmup >= 1:
        draft.set("lr_warmup_steps", int(warmup), "warmup_steps")
    else:
        draft.set(
            "lr_warmup_ratio", warmup or draft["warmup_ratio"], "warmup_steps", "warmup_ratio"
        )
    if (decay := draft.choose(shape, _DECAYS)) != "constant":
        draft.set("lr_decay", decay, shape)
        draft.set("lr_decay_steps", "auto", shape)
        floor, ratio = "lr_scheduler_kwargs.min_lr", "lr_scheduler_kwargs.min_lr_rate"
        if draft[shape] == "polynomial":
            floor = "lr_scheduler_kwargs.lr_end"
        draft.set("lr_min", draft[floor] or draft[ratio] * draft["learning_rate"], floor, ratio)


def _loss(draft: Draft) -> None:
    advantage = draft.choose("scale_rewards", {"group": "grpo", "none": "dr_grpo"})
    draft.set("advantage", advantage, "scale_rewards")
    draft.set("loss_aggregation", draft.choose("loss_type", _AGGREGATIONS), "loss_type")
    level = "importance_sampling_level"
    high = "epsilon" if draft["epsilon_high"] is None else "epsilon_high"
    if draft["loss_type"] == "cispo":  # Its epsilon_high is the cap itself.
        draft.set("policy_loss", "cispo", "loss_type")
        draft.set("clip_low", 1.0, "loss_type")
        draft.set("clip_high", max(draft[high] - 1, 0), high)
        draft.set("clip_dual", None)
        if draft[high] < 1 or draft[level] != "token":
            draft.differs("cispo caps each token's ratio, at 1 or above.", high, level)
    else:
        loss = draft.choose(level, {"token": "clipped", "sequence": "gspo"})
        draft.set("policy_loss", loss, level)
        draft.set("clip_low", draft["epsilon"], "epsilon")
        draft.set("clip_high", draft[high], high)
    if draft["beta"]:
        # The gradient of k3 times the ratio is that of k2 times the ratio.
        is_corrected = draft["use_bias_correction_kl"]
        draft.set("kl_estimator", "k2" if is_corrected else "k3", "use_bias_correction_kl")
    on, mode, cap = (f"vllm_importance_sampling_{k}" for k in ("correction", "mode", "clip_max"))
    if draft["use_vllm"] and draft[on]:
        draft.set("importance_cap", draft[cap], on, mode, cap)
        if cap in draft.given and draft.given[cap] is None:
            draft.differs(f"The ratio always has an upper bound, here {draft[cap]}.", cap)
        floor = "vllm_importance_sampling_clip_min"
        if draft[mode] == "token_mask":
            common.set_importance_mask(draft, draft[floor] or 0.0, draft[cap], mode, floor, cap)
        elif draft[floor]:
            draft.differs("Left out. A weight is truncated only from above.", floor)
        if draft[mode] not in ("token_truncate", "token_mask"):
            text = f"TRL's {draft[mode]} for vLLM's samples becomes a truncated weight per token."
            draft.differs(text, mode)


def _layout(draft: Draft) -> None:
    learners = draft["num_processes"]
    common.set_learners(draft, learners, ("num_processes",))
    launcher = re.search("zero|fsdp", draft["accelerate_config"])
    if learners > 1 and (draft["fsdp"] or draft["deepspeed"] or launcher):
        keys = "fsdp", "deepspeed", "accelerate_config"
        if "quantization" in draft.values:
            draft.note(Topic.HARMLESS, "Each learner holds the whole quantised model.", *keys)
        else:
            draft.set("sharding", "fsdp", *keys)
    is_vllm = common.set_engine(draft, draft["use_vllm"], "use_vllm")
    if draft["use_vllm"] and draft["vllm_mode"] == "server":
        draft.set("num_env_runners", 1, "vllm_mode")
        draft.note(Topic.HARMLESS, "A runner, on a GPU of its own, replaces the vLLM server.")
    elif is_vllm or learners > 1:
        draft.set("colocate", True, "vllm_mode")
        if is_vllm:
            common.set_tensor_parallel_size(draft, "vllm_tensor_parallel_size", learners)


def _evaluation_and_saving(draft: Draft, steps_per_iteration: int) -> None:
    logging_steps = draft.given.get("logging_steps") or _LOGGING_STEPS
    is_number = isinstance(logging_steps, int | float) and 0 < logging_steps < 2**63
    usual = logging_steps if is_number else _LOGGING_STEPS  # It is also the default of eval_steps.
    for strategy, steps in (("eval_strategy", "eval_steps"), ("save_strategy", "save_steps")):
        ours, every = draft.framework.keys[steps].ours, draft[steps] or usual
        if every < 1:  # It is a share of the run.
            every = math.ceil(every * max(draft["max_steps"], 0))
        if draft[strategy] == "steps" and every > 0:
            draft.set(ours, math.ceil(every / steps_per_iteration), strategy, steps)
        elif draft[strategy] != "no":
            text = f"{ours} counts iterations, whose number depends on the data. It is not set."
            draft.note(Topic.HARMLESS, text, strategy, steps)
    if "eval_dataset" in draft.values:  # TRL samples in evaluation as it does in training.
        for key in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            draft.set(f"eval_{key}", positive(draft[key]) if key == "top_k" else draft[key], key)
        samples = "num_generations_eval" if draft["num_generations_eval"] else "num_generations"
        draft.set("eval_generations_per_prompt", draft[samples], samples)
