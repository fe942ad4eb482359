"""What a verl launch script means here. keys.py has the keys that are simply copied."""

import math
import re
from collections.abc import Mapping

from rllib_llm.convert import common
from rllib_llm.convert.common import positive
from rllib_llm.convert.draft import Draft, Topic
from rllib_llm.convert.hydra import read_override
from rllib_llm.convert.keys import VERL
from rllib_llm.convert.shell import Script
from rllib_llm.errors import ConfigError

_TRAINER = re.compile(r"\bverl\.(trainer|experimental)\.[\w.]+|(\b\w+\.)*\bmain_(ppo|dapo)[\w.]*")
_ADVANTAGES = {
    **{name: name for name in ("grpo", "gae", "rloo", "reinforce_plus_plus")},
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
}
_POLICY_LOSSES = {"vanilla": "clipped", "gspo": "gspo", "cispo": "cispo"}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "constant",
    "seq-mean-token-sum": "constant",
}
_KL_ESTIMATORS = {"low_var_kl": "k3", "k3": "k3", "mse": "k2", "k2": "k2"}
# A plus gives the estimate the gradient of k2, and k1 has none to be expected in the loss.
_KL_IN_LOSS = _KL_ESTIMATORS | {f"{name}+": "k2" for name in ("kl", "k1", *_KL_ESTIMATORS)}
_KL_IN_REWARD = {"kl": "k1", "k1": "k1"} | _KL_ESTIMATORS
_OPTIMIZERS = {
    **dict.fromkeys(("AdamW", "adamw", "adam"), "adamw"),
    **dict.fromkeys(("AdamW8bit", "PagedAdamW8bit"), "adamw_8bit"),
}
_DECAYS = {"constant": "constant", "cosine": "cosine_after_warmup", "linear": "linear"}


def from_verl(text: str, assignments: Mapping[str, str]) -> Draft:
    """An assignment to a dotted name is a further override, and any other sets a variable."""
    draft = Draft(VERL)
    script = Script(text, {k: v for k, v in assignments.items() if "." not in k}, _TRAINER)
    extra = [f"{key}={value}" for key, value in assignments.items() if "." in key]
    _read_command(draft, script, extra)
    if draft["data.train_batch_size"] == 0:  # verl's asynchronous trainer has no iterations.
        draft.given["data.train_batch_size"] = draft["actor.ppo_mini_batch_size"]
        draft.differs("An iteration takes one mini-batch.", "data.train_batch_size")
    draft.copy_plain_keys()
    objective = _advantage, _loss, _correction, _kl
    for step in (_lora, _prompts, _reward, _evaluation, _updates, _optimiser, *objective, _layout):
        step(draft)
    common.require(draft, "model.path", "data.train_files")
    common.note_kept_checkpoints(draft)
    draft.account_for_the_rest()
    return draft


def _read_command(draft: Draft, script: Script, extra: list[str]) -> None:
    if not script.launch:
        raise ConfigError(
            "No command in it starts verl.trainer.main_ppo. "
            "Give a verl launch script, or a YAML file of TRL's GRPO trainer."
        )
    trainer, *words = script.launch
    if re.search("sft|generation|eval", trainer.rpartition(".")[2]):
        raise ConfigError(f"It starts {trainer}, which does no reinforcement learning.")
    if trainer != "verl.trainer.main_ppo":
        draft.differs(f"The code and the defaults of {script.shown(trainer)} are not read.")
    for note in script.notes:
        draft.note(Topic.UNKNOWN, note)
    remaining = iter([*words, *extra])
    for word in remaining:
        if flag := re.match(r"(--config-(?:name|path|dir)|-c[npd])(=|$)", word):
            name = script.shown(word[flag.end() :] if flag[2] else next(remaining, ""))
            is_stock = re.fullmatch(r"ppo_(megatron_)?trainer(\.yaml)?", name)
            if flag[1] in ("--config-name", "-cn") and not is_stock:
                draft.differs(f"The config {name} is not read, so its settings are missing.")
        elif override := read_override(word, draft.given, VERL.canonical):
            key, value = override
            doubt = script.doubt_about(word)
            if re.search(r"\$\{[\w.]+[:}]", str(value)):
                doubt = doubt or "Hydra would fill in its ${...}"
            draft.give(script.shown(key), script.shown(value), doubt)
        elif doubt := script.doubt_about(word):
            draft.note(Topic.UNKNOWN, f"An argument is left out: {doubt}.")
        elif word.strip():
            place = words.index(word) + 1 if word in words else len(words) + 1
            draft.differs(f"Argument {place} of the trainer is left out: it is not KEY=VALUE.")


def _lora(draft: Draft) -> None:
    rank, alpha = "model.lora_rank", "model.lora_alpha"
    if draft["model.lora.rank"]:  # Megatron's adapter has keys of its own.
        rank, alpha = "model.lora.rank", "model.lora.alpha"
    if draft[rank] > 0 and not draft["model.lora_adapter_path"]:
        draft.set("lora_rank", draft[rank], rank)
        draft.set("lora_alpha", draft[alpha], alpha)
        targets = draft["model.target_modules"] or "all-linear"
        draft.set("lora_target_modules", targets, "model.target_modules")


def _optimiser(draft: Draft) -> None:
    key = "actor.optim.optimizer"
    draft.set("optimizer", draft.choose(key, _OPTIMIZERS), key)


def _prompts(draft: Draft) -> None:
    keys = "data.filter_overlong_prompts", "data.truncation"
    is_filtered, truncation = draft[keys[0]], draft[keys[1]]
    draft.set("on_long_prompt", "drop" if is_filtered or truncation != "error" else "error", *keys)
    if not is_filtered and truncation != "error":
        draft.differs("A prompt over the limit is dropped, not cut.", "data.truncation")
    if draft["data.image_key"] != "images":  # verl lets the usual column be absent, as we do.
        draft.set("image_key", draft["data.image_key"], "data.image_key")
    if "data.image_key" in draft.given and not draft.given.get("actor.freeze_vision_tower"):
        draft.differs("verl trains the vision tower too. Here it is frozen.")
    draft.set("top_k", positive(draft["rollout.top_k"]), "rollout.top_k")


def _reward(draft: Draft) -> None:
    draft.set("strip_special_tokens", True)
    path, name, kwargs = (f"custom_reward_function.{k}" for k in ("path", "name", "reward_kwargs"))
    model = "reward_model.enable", "reward_model.model.path"
    if draft[path]:
        module = draft[path].removeprefix("pkg://").removeprefix("file://")
        function, options = f"{module}:{draft[name]}", dict(draft[kwargs] or {})
        for taken in sorted(options.keys() & {"name", "weight", "label"}):
            del options[taken]
            draft.differs(f"The option {taken} is left out, since it has a meaning here.", kwargs)
        reward = {"name": function, **options} if options else function
        draft.set("reward", reward, path, name, kwargs)
        if draft[model[0]]:
            draft.differs("The reward function does not get the reward model's score.", *model)
    elif draft[model[0]]:
        draft.set("reward", {"name": "reward_model", "model_id": draft[model[1]]}, *model)
    else:
        draft.set("reward", "math_answer")
        draft.origins["reward"] = "in place of verl's graders"
        draft.differs(
            "verl picks a grader by each row's data_source. math_answer stands in: it gives 1 or "
            "0, takes an answer in any usual form, and grades only mathematics. To keep one of "
            "theirs, name it in a clone, as in verl/utils/reward_score/gsm8k.py:compute_score."
        )
    manager = "reward_model.reward_manager"
    if draft[manager] not in ("naive", "dapo", "batch", "prime"):
        draft.differs("A reward manager's own code is not run.", manager)
    on, length, factor = (
        f"reward_model.overlong_buffer.{key}" for key in ("enable", "len", "penalty_factor")
    )
    end = "reward_model.reward_kwargs.max_resp_len"
    if draft[on] and draft[manager] != "naive":
        limit = draft["data.max_response_length"]
        draft.set("overlong_buffer_tokens", min(draft[length], limit), on, length)
        if draft[factor] != 1 or draft[end] not in (None, limit) or draft[length] > limit:
            text = "The length penalty reaches 1 at max_response_tokens."
            draft.differs(text, factor, length, end)


def _evaluation(draft: Draft) -> None:
    draft.set("evaluation_interval", positive(draft["trainer.test_freq"]), "trainer.test_freq")
    draft.set("eval_num_prompts", positive(draft["data.val_max_samples"]), "data.val_max_samples")
    top_k, samples = "rollout.val_kwargs.top_k", "rollout.val_kwargs.n"
    draft.set("eval_top_k", positive(draft[top_k]), top_k)
    if draft["rollout.val_kwargs.temperature"]:  # Greedy replies would all be the same.
        draft.set("eval_generations_per_prompt", draft[samples], samples)
    draft.set("checkpoint.frequency", positive(draft["trainer.save_freq"]), "trainer.save_freq")


def _updates(draft: Draft) -> None:
    prompts, generations = draft.count("data.train_batch_size"), draft.count("rollout.n")
    mini = "actor.ppo_mini_batch_size"
    per_step = draft.count(mini) * generations
    steps = common.split_rollout(draft, prompts * generations, per_step, mini, "rollout.n")
    if draft["actor.use_dynamic_bsz"]:
        budget = "actor.ppo_max_token_len_per_gpu"
        draft.set("max_tokens_per_micro_batch", draft[budget], budget, "actor.use_dynamic_bsz")
    _schedule(draft, steps * draft.count("actor.ppo_epochs"))


def _schedule(draft: Draft, steps_per_iteration: int) -> None:
    """verl's scheduler counts iterations, and ours optimiser steps."""
    warmup, ratio, shape, end, floor, floor_ratio = (
        f"actor.optim.{key}"
        for key in (
            *("lr_warmup_steps", "lr_warmup_steps_ratio", "lr_scheduler_type"),
            *("lr_decay_steps", "min_lr", "min_lr_ratio"),
        )
    )
    if draft[warmup] > 0:
        draft.set("lr_warmup_steps", draft[warmup] * steps_per_iteration, warmup)
    else:
        draft.set("lr_warmup_ratio", draft[ratio], ratio)
    if (decay := draft.choose(shape, _DECAYS)) != "constant":
        draft.set("lr_decay", decay, shape)
        last = draft[end] * steps_per_iteration if positive(draft[end]) else "auto"
        draft.set("lr_decay_steps", last, shape, end)
        lowest = draft[floor] or draft[floor_ratio] * draft["actor.optim.lr"]
        draft.set("lr_min", lowest, floor, floor_ratio)
    total = "trainer.total_training_steps"
    if draft[total] and (decay != "constant" or draft.values.get("lr_warmup_ratio")):
        draft.set("total_steps", draft[total] * steps_per_iteration, total)


def _advantage(draft: Draft) -> None:
    if draft["distillation.enabled"] and _distillation(draft):
        return
    estimator, scaled = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
    advantage = draft.choose(estimator, _ADVANTAGES)
    if advantage in ("grpo", "rloo") and draft["rollout.n"] == 1:
        advantage = "reinforce_plus_plus"
        text = f"With one reply to a prompt there is no group, so {advantage} stands in."
        draft.differs(text, estimator, "rollout.n")
    if advantage == "grpo":
        draft.set("advantage", "grpo" if draft[scaled] else "dr_grpo", estimator, scaled)
    else:
        draft.set("advantage", advantage, estimator)
    if advantage in ("gae", "reinforce_plus_plus"):
        draft.set("gamma", draft["algorithm.gamma"], "algorithm.gamma")
    if advantage == "gae":
        draft.run = "TextPPO"
        for key in ("algorithm.lam", "critic.optim.lr", "critic.cliprange_value"):
            draft.set(VERL.keys[key].ours, draft[key], key)
        draft.differs("The critic is a value head on the policy, not a model of its own.")
    rounds = "algorithm.filter_groups.max_num_gen_batches"
    if draft["algorithm.filter_groups.enable"]:
        if draft[rounds] > 0:
            draft.set("max_sampling_rounds", draft[rounds], rounds)
        draft.differs("After max_sampling_rounds, an iteration trains on what it has.", rounds)


def _distillation(draft: Draft) -> bool:
    """Returns whether there is the single teacher that it needs."""
    on, teacher = "distillation.enabled", "distillation.teacher_models.teacher_model.model_path"
    mode, as_gradient, with_rewards = (
        f"distillation.distillation_loss.{key}"
        for key in ("loss_mode", "use_policy_gradient", "use_task_rewards")
    )
    if not draft[teacher]:
        draft.differs(f"Distillation is left out, since it needs {teacher}.", on)
        return False
    draft.set("advantage", "distillation", on)
    draft.set("teacher_model_id", draft[teacher], teacher)
    if draft[mode] not in ("k1", "kl") or not draft[as_gradient]:
        draft.differs("The teacher is followed by k1, as a policy gradient.", mode, as_gradient)
    if draft[with_rewards]:
        draft.differs("Distillation reports the reward, but does not learn from it.", with_rewards)
    return True


def _loss(draft: Draft) -> None:
    mode, aggregation = "actor.policy_loss.loss_mode", "actor.loss_agg_mode"
    loss = draft.choose(mode, _POLICY_LOSSES)
    draft.set("policy_loss", loss, mode)
    if loss == "clipped":
        draft.set("clip_dual", draft["actor.clip_ratio_c"], "actor.clip_ratio_c")
    if loss == "gspo":  # verl's GSPO ignores loss_agg_mode.
        draft.set("loss_aggregation", "sequence_mean", mode)
    else:
        draft.set("loss_aggregation", draft.choose(aggregation, _AGGREGATIONS), aggregation)
        if draft[aggregation] == "seq-mean-token-sum":
            text = "The loss is also divided by max_response_tokens, so grad_clip acts later."
            draft.differs(text, aggregation)
    for ours, key in (("clip_low", "actor.clip_ratio_low"), ("clip_high", "actor.clip_ratio_high")):
        # verl reads clip_ratio only for a side that is set to null.
        sources = (key, "actor.clip_ratio") if draft.given.get(key, 0) is None else (key,)
        bound = draft[sources[-1]]
        draft.set(ours, min(bound, 1.0) if ours == "clip_low" else bound, *sources)


def _correction(draft: Draft) -> None:
    level, rule = (f"algorithm.rollout_correction.rollout_{kind}" for kind in ("is", "rs"))
    low, high = 0.0, math.inf
    sources: list[str] = []
    if draft[level]:
        keys = level, f"{level}_threshold"
        *floor, cap = _bounds(draft[keys[1]] or 2.0) or [0.0]
        draft.set("importance_cap", cap or 2.0, *keys)
        if draft[level] != "token" or not cap:
            draft.differs("Each token has its own weight, truncated at importance_cap.", level)
        elif floor:
            low, high, sources = floor[0], cap, [*keys]
    if draft[rule]:
        keys = rule, f"{rule}_threshold"
        if draft[rule] == "token_k1" and (bounds := _bounds(draft[keys[1]])):
            # verl bounds the inverse ratio, and one number stands for its inverse too.
            low = max(low, 1 / bounds[-1])
            high = min(high, 1 / bounds[0] if len(bounds) == 2 else bounds[0])
            sources += keys
            draft.differs("Masked tokens still count in the loss's denominator.", rule)
        else:
            draft.differs("Left out. importance_mask bounds only each token's ratio.", *keys)
    if sources:
        common.set_importance_mask(draft, low, high, *sources)


def _bounds(threshold: object) -> list[float]:
    """The numbers of `high` or `low_high`, or none if it is anything else."""
    try:
        bounds = [float(part) for part in str(threshold).split("_")]
    except ValueError:
        return []
    return bounds if len(bounds) <= 2 and all(0 < bound < math.inf for bound in bounds) else []


def _kl(draft: Draft) -> None:
    in_loss, in_reward = "actor.use_kl_loss", "algorithm.use_kl_in_reward"
    if draft[in_loss]:
        coefficient, estimator = "actor.kl_loss_coef", "actor.kl_loss_type"
        draft.set("kl_coeff", draft[coefficient], in_loss, coefficient)
        draft.set("kl_estimator", draft.choose(estimator, _KL_IN_LOSS), estimator)
        if draft[in_reward]:
            text = "The KL is in the loss or in the reward, not in both. It stays in the loss."
            draft.differs(text, in_reward, "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty")
    elif draft[in_reward]:
        coefficient, estimator = "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty"
        draft.set("kl_in_reward", True, in_reward)
        draft.set("kl_coeff", draft[coefficient], coefficient)
        draft.set("kl_estimator", draft.choose(estimator, _KL_IN_REWARD), estimator)


def _layout(draft: Draft) -> None:
    nodes, per_node = "trainer.nnodes", "trainer.n_gpus_per_node"
    learners = draft.count(nodes) * draft.count(per_node)
    common.set_learners(draft, learners, (nodes, per_node))
    ulysses = "actor.ulysses_sequence_parallel_size"
    size = math.gcd(draft.count(ulysses), learners)
    if size != draft[ulysses]:
        draft.note(Topic.HARMLESS, f"It must divide {learners} learners, so it is {size}.", ulysses)
    draft.set("sequence_parallel_size", size, ulysses)
    if learners > 1:
        draft.set("sharding", "fsdp", "actor.strategy")
        draft.set("colocate", True)
    if common.set_engine(draft, draft["rollout.name"] != "hf", "rollout.name"):
        common.set_tensor_parallel_size(
            draft, "rollout.tensor_model_parallel_size", draft[per_node]
        )
        if draft["rollout.name"] != "vllm":
            draft.note(Topic.HARMLESS, "vLLM takes the place of this engine.", "rollout.name")
