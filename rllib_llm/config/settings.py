"""Every config key, with its type, default, range and meaning. docs/configuration.md mirrors it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

from rllib_llm.config.schema import setting

UNSET = 0
"""A switch that nobody has set. It equals false, but pickles, JSON and YAML keep the two apart."""

# fmt: off
# ruff: noqa: E501, RUF009


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Settings:
    """The config keys as a user gives them, with "auto" and names still in them."""

    model_id: str = setting("", "policy", "A Hugging Face id, or the folder of a model or of a LoRA adapter.")
    model_revision: str | None = setting(None, "policy", "A branch, tag or commit of `model_id` on the hub. A folder has none. `ID@REVISION` means the same, also for a teacher.", is_late=True)
    lora_rank: int = setting(0, "policy", "Trains a LoRA adapter of this rank; 0 trains all weights.", at_least=0)
    lora_alpha: float | None = setting(None, "policy", "LoRA's scale. By default twice the rank.", above=0)
    lora_target_modules: str | list[str] = setting("all-linear", "policy", "The layers that get an adapter, as peft names them. A list may also hold `all-linear` and `experts`.")
    lora_adapter: str | None = setting(None, "policy", "An adapter to go on training. It brings its own rank and layers.")
    precision: Literal["auto", "fp32", "bf16"] = setting("auto", "policy", "`bf16` is autocast over fp32 master weights; `auto` picks it on a GPU.")
    quantization: Literal["nf4"] | None = setting(None, "policy", "Holds the frozen weights under LoRA in 4 bits; see [little memory](memory.md#little-memory).", is_late=True)
    activation_checkpointing: bool | int = setting(UNSET, "policy", "Recomputes each layer in the backward pass, to save memory. Unless it is set to `true` or `false`, a run turns it on if it [would not fit](memory.md#activation-checkpointing) otherwise, or has `quantization`.", at_least=0, at_most=1)
    prefix_tree: bool = setting(True, "policy", "Off, sampler and learner take the plain padded path.")
    cpu_kernels: bool = setting(True, "policy", "Uses the C kernels and tuned layers for fp32 on a CPU; `false` gives plain torch.", is_late=True)
    torch_compile_learner: bool = setting(False, "policy", "Compiles the decoder layers and the head's softmax once, for all lengths. It is meant for GPUs: on a CPU it takes the place of `cpu_kernels`, and needs g++.", is_late=True)
    chat_template: str | None = setting(None, "policy", "Jinja text that replaces the tokenizer's template.")
    chat_template_kwargs: dict[str, Any] | None = setting(None, "policy", "Variables for the template, such as `enable_thinking`.")
    image_processor_kwargs: dict[str, Any] | None = setting(None, "policy", "Replaces settings of a vision model's processor, such as `size`, and so the tokens that a picture takes.", is_late=True)
    response_template: dict[str, Any] | Literal["none"] | None = setting(None, "policy", "How to find a reply's content, reasoning and tool calls; see [replies](environments.md#how-replies-are-read).", is_late=True)

    dataset: Any = setting(None, "task", "The training prompts; see [datasets](datasets.md).")
    eval_dataset: Any = setting(None, "task", "Held-out prompts, in any of the same forms.")
    shuffle_dataset: bool = setting(True, "task", "Off, every epoch takes the rows in the order in which they were written.", is_late=True)
    prompt_key: str | None = setting(None, "task", "The prompt's column, if it is not recognised.")
    answer_key: str | None = setting(None, "task", "The reference answer's column, if it is not recognised.")
    image_key: str | None = setting(None, "task", "The pictures' column, if it is not `images` or `image`. Empty if those hold no pictures.", is_late=True)
    max_image_pixels: int = setting(50_000_000, "task", "A larger picture is refused.", is_late=True, at_least=1)
    fetch_image_urls: bool = setting(False, "task", "Whether a picture may be a web address, which is then downloaded.", is_late=True)
    system_prompt: str | None = setting(None, "task", "Put before every prompt that has no system message.")
    prompt_format: Literal["auto", "chat", "raw"] = setting("auto", "task", "Whether a string prompt goes through the chat template. Under `auto` it does, unless it already holds the template's turn markers.", is_late=True)
    reward: Any = setting(None, "task", "A function, a built-in's name, `file.py:function`, or a list; see [rewards](rewards.md).")
    reward_weights: list[float] | None = setting(None, "task", "One per reward. The score is the weighted sum.")
    eval_reward: Any = setting(None, "task", "Replaces `reward` in evaluation.")
    strip_special_tokens: bool = setting(False, "task", "Graders get replies without special tokens, as in TRL and verl.", is_late=True)
    reward_timeout_s: float | None = setting(30.0, "task", "A reward function that takes longer is killed.", above=0)
    on_reward_error: float | Literal["lowest", "drop", "raise"] = setting("lowest", "task", "The score of an episode whose grader, env or agent fails. `lowest` is the least of 0 and its group's scores.")
    num_reward_workers: int = setting(1, "task", "Grading processes per runner.", at_least=1)
    max_concurrent_reward_groups: int = setting(16, "task", "The most groups that a runner has an async reward function work on at once. They are divided among its grading processes, each of which takes at least one.", is_late=True, at_least=1)
    max_failure_ratio: float = setting(0.5, "task", "If a larger share of an iteration's episodes fails in the env or the grader, the run saves a checkpoint and stops.", at_least=0, at_most=1)
    env: Any = setting(None, "task", "A gymnasium text env; see [environments](environments.md).")
    env_config: dict[str, Any] | None = setting(None, "task", "Its arguments.")
    tools: Any = setting(None, "task", "Python functions and MCP servers that the model may call; see [tools](environments.md#tools).")
    agent: Any = setting(None, "task", "A function that plays an episode by calling an OpenAI-compatible endpoint; see [agents](agents.md).", is_late=True)
    max_turns: int = setting(8, "task", "Replies per episode.", at_least=1)
    env_timeout_s: float | None = setting(60.0, "task", "The limit on a tool call, on an env's `reset` or `step`, or on an agent's time between two calls.", above=0)
    max_observation_chars: int = setting(10_000, "task", "A longer observation loses its middle.", at_least=1)
    teacher_model_id: str | None = setting(None, "task", "The teacher for `advantage: distillation`. It needs the policy's vocabulary.")

    engine: Literal["auto", "torch", "vllm"] = setting("auto", "generation", "`auto` is vLLM if it is installed, there is a GPU, and `quantization`, `top_p`, `top_k`, `min_p` and `repetition_penalty` are unset.")
    engine_kwargs: dict[str, Any] | None = setting(None, "generation", "For vLLM, arguments of `vllm.LLM`. For torch: `max_sequences` (256) and `max_cached_tokens` (2 GB, or a fifth of the GPU).")
    temperature: float = setting(1.0, "generation", "Sampler and learner both use the tempered distribution.", above=0)
    top_p: float = setting(1.0, "generation", "Nucleus sampling. With this and the next three, log-probs stay those of the whole tempered policy, so the samples are somewhat off-policy. vLLM can give those only at a `temperature` of 1.", above=0, at_most=1)
    top_k: int | None = setting(None, "generation", "Samples from only this many of the likeliest tokens.", is_late=True, at_least=1)
    min_p: float = setting(0.0, "generation", "Leaves out tokens whose probability is below this share of the likeliest one's.", is_late=True, at_least=0, at_most=1)
    repetition_penalty: float = setting(1.0, "generation", "Above 1, makes the tokens of the prompt and of the reply so far less likely.", is_late=True, above=0)
    stop_strings: list[str] | None = setting(None, "generation", "A reply also ends with the token that completes one of these.")
    max_prompt_tokens: int | None = setting(None, "generation", "By default whatever leaves room for a full reply, and at least half of `max_episode_tokens`.", at_least=1)
    max_response_tokens: int = setting(512, "generation", "The limit on one turn.", at_least=1)
    max_episode_tokens: int | None = setting(None, "generation", "The limit on a whole conversation. By default the model's context.", at_least=2)
    on_long_prompt: Literal["drop", "error"] = setting("drop", "generation", "What becomes of a prompt over the limit. It is never cut.")
    max_concurrent_episodes: int = setting(1024, "generation", "The most environments that a runner has open at once.", at_least=1)

    evaluation_interval: int | None = setting(10, "evaluation", "Evaluates before the first update, then after every so many iterations. Null or 0 is never.", at_least=0)
    eval_on_reaching: dict[str, float] | None = setting(None, "evaluation", "Also evaluates when one of these metrics reaches its value. Give it Tune's `stop`, so that the last score is fresh and `total_steps` is known; `rllib-llm train` does.")
    eval_num_prompts: int | None = setting(None, "evaluation", "Uses only the first rows of `eval_dataset`. For an env without one, the number of held-out seeds.", at_least=1)
    eval_generations_per_prompt: int = setting(1, "evaluation", "The largest k of pass@k.", at_least=1)
    eval_temperature: float = setting(0.0, "evaluation", "0 is greedy.", at_least=0)
    eval_top_p: float = setting(1.0, "evaluation", "Nucleus sampling in evaluation.", above=0, at_most=1)
    eval_top_k: int | None = setting(None, "evaluation", "`top_k` in evaluation.", is_late=True, at_least=1)
    eval_min_p: float = setting(0.0, "evaluation", "`min_p` in evaluation.", is_late=True, at_least=0, at_most=1)
    eval_repetition_penalty: float = setting(1.0, "evaluation", "`repetition_penalty` in evaluation.", is_late=True, above=0)
    eval_pass_threshold: float = setting(1.0, "evaluation", "The score that counts as a pass in pass@k.")

    num_unique_prompts_per_iter: int | None = setting(None, "batch", "Groups per iteration. 16 unless derived.", at_least=1)
    generations_per_prompt: int | None = setting(None, "batch", "Episodes per group. 8 unless derived.", at_least=1)
    global_train_batch_size: int | None = setting(None, "batch", "Episodes per optimiser step, over all learners.", at_least=1)
    num_batches_per_update: int | None = setting(None, "batch", "Optimiser steps per pass over a rollout. 1 unless derived.", at_least=1)
    num_epochs: int = setting(1, "batch", "Passes over one rollout.", at_least=1)
    max_tokens_per_micro_batch: int | None = setting(None, "batch", "Bounds memory, and does not change the gradient. A shared prompt is computed once under any budget. By default what fits a GPU's memory, and on a CPU a little more than the longest sequence.", at_least=1)

    optimizer: Literal["adamw", "adamw_8bit"] = setting("adamw", "optimiser", "`adamw_8bit` holds Adam's two moments in a byte each; see [little memory](memory.md#little-memory).", is_late=True)
    lr: float | list[list[float]] = setting(1e-6, "optimiser", "AdamW's rate, or an RLlib schedule of `[env steps, rate]` pairs; an env step is a turn.", at_least=0)
    lr_warmup_steps: int = setting(0, "optimiser", "Optimiser steps of linear warm-up.", at_least=0)
    lr_warmup_ratio: float = setting(0.0, "optimiser", "The warm-up as a share of `total_steps`.", is_late=True, at_least=0, at_most=1)
    lr_decay_steps: int | Literal["auto"] | None = setting(None, "optimiser", "The step, counted from the start, at which the decay reaches `lr_min`. `auto` is `total_steps`.", at_least=1)
    lr_decay: Literal["cosine", "cosine_after_warmup", "linear"] = setting("cosine", "optimiser", "The decay's shape. `cosine` starts at step 0, under the warm-up. The others start where the warm-up ends, as in TRL and verl.", is_late=True)
    total_steps: int | None = setting(None, "optimiser", "The optimiser steps that the run is planned to take; it does not stop the run. By default it follows from `training_iteration` or `epochs` in an experiment's `stop`.", is_late=True, at_least=1)
    lr_min: float = setting(0.0, "optimiser", "The floor of the decay.", at_least=0)
    vf_lr: float = setting(1e-4, "optimiser", "The value head's constant rate.", at_least=0)
    weight_decay: float = setting(0.0, "optimiser", "Decoupled, on all trained weights.", at_least=0)
    adam_betas: list[float] = setting((0.9, 0.999), "optimiser", "The decay of Adam's two moments.")
    adam_epsilon: float = setting(1e-8, "optimiser", "Added to the root of Adam's second moment.", is_late=True, above=0)
    grad_clip: float | None = setting(1.0, "optimiser", "The limit on the gradient's global L2 norm.", above=0)

    advantage: str | Callable[..., Any] = setting("grpo", "objective", "`grpo`, `dr_grpo`, `rloo`, `reinforce_plus_plus`, `gae`, `distillation`, or your own; see [algorithms](algorithms.md).")
    policy_loss: str | Callable[..., Any] = setting("clipped", "objective", "`clipped`, `gspo`, `cispo`, or your own.")
    loss_aggregation: Literal["token_mean", "sequence_mean", "constant"] = setting("token_mean", "objective", "`constant` divides by episodes times `max_response_tokens`.")
    clip_low: float = setting(0.2, "objective", "The ratio is clipped below at 1 minus this.", at_least=0, at_most=1)
    clip_high: float = setting(0.2, "objective", "The ratio is clipped above at 1 plus this.", at_least=0)
    clip_dual: float | None = setting(None, "objective", "Caps the ratio where the advantage is negative.", above=1)
    kl_coeff: float = setting(0.0, "objective", "The weight of the KL to the initial policy. At 0 no reference is held.", at_least=0)
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = setting("auto", "objective", "`auto` is k3 in the loss and k1 in the reward.")
    kl_in_reward: bool = setting(False, "objective", "Subtracts the KL from the reward instead of adding it to the loss.")
    entropy_coeff: float = setting(0.0, "objective", "The weight of the entropy bonus.")
    importance_cap: float | None = setting(None, "objective", "Weights each token by learner over sampler probability, truncated here. 2 if unset and `max_staleness` is above 0.", at_least=1)
    importance_mask: list[float] | None = setting(None, "objective", "`[low, high]`. A token whose learner over sampler probability is outside this range leaves the loss.", is_late=True)
    max_logprob_gap: float | None = setting(0.15, "objective", "The run stops if `rollout/logprob_gap` is above this although the sampler had the newest weights. Null never stops it.", is_late=True, above=0)
    gamma: float = setting(1.0, "objective", "The discount per sampled token, for `gae` and `reinforce_plus_plus`.", at_least=0, at_most=1)
    lambda_: float = setting(1.0, "objective", "GAE's lambda. Also spelt `lambda`.", at_least=0, at_most=1)
    vf_loss_coeff: float = setting(0.5, "objective", "The weight of the value loss.", above=0)
    vf_clip_param: float | None = setting(0.5, "objective", "How far a value may move within an update and still be pulled on.", above=0)
    dynamic_sampling: bool = setting(False, "objective", "Replaces groups whose task rewards all tie with fresh ones.")
    max_sampling_rounds: int = setting(10, "objective", "Rounds of dynamic sampling per iteration, after which it trains on what it has.", at_least=1)
    overlong_buffer_tokens: int | Literal["auto"] = setting(0, "objective", "The score falls by up to 1 over this many last tokens of the response limit. `auto` is a fifth of it.", at_least=0)
    mask_truncated: bool = setting(False, "objective", "Replies that were cut off count in their group's baseline, but not in the loss.")

    num_env_runners: int = setting(0, "scale", "Sampling actors. With 0 of these and 0 learners, one process does all on one copy of the weights.", at_least=0)
    num_learners: int = setting(0, "scale", "Training actors.", at_least=0)
    num_gpus_per_env_runner: float | Literal["auto"] = setting("auto", "scale", "`auto` is 1 if the cluster has a GPU.", at_least=0)
    num_gpus_per_learner: float | Literal["auto"] = setting("auto", "scale", "`auto` is 1 if the cluster has a GPU.", at_least=0, at_most=1)
    num_cpus_for_main_process: float | Literal["auto"] = setting("auto", "scale", "Under Tune. `auto` is a node's spare CPUs if this process computes on them. Lower it to run trials side by side.", at_least=0)
    sharding: Literal["ddp", "fsdp"] = setting("ddp", "scale", "Whether each learner holds the whole model or a shard of it.")
    sequence_parallel_size: int = setting(1, "scale", "Learners that share each micro-batch's tokens; see [long sequences](scaling.md#long-sequences).", is_late=True, at_least=1)
    colocate: bool = setting(False, "scale", "Puts a runner on each learner's GPU, or on each `tensor_parallel_size` of them; vLLM sleeps during the update. Implied where vLLM has no `num_env_runners`.")
    tensor_parallel_size: int = setting(1, "scale", "GPUs per vLLM runner, on one node.", at_least=1)
    weight_transfer: Literal["object_store", "native"] = setting("object_store", "scale", "How weights reach vLLM. `native` is vLLM's own: CUDA IPC under `colocate`, and NCCL otherwise.", is_late=True)
    offload: bool = setting(False, "scale", "Keeps the optimiser's state in host memory between uses, and without FSDP the reference and the teacher too.")
    max_staleness: int = setting(0, "scale", "How many updates old a rollout may be. Above 0, generation overlaps with training.", at_least=0)
    streaming: bool = setting(False, "scale", "With `max_staleness`, runners hand over each group as it finishes, and replies go on through weight updates; see [streaming](scaling.md#streaming). Gives up exact reproduction.", is_late=True)
    sample_timeout_s: float | None = setting(None, "scale", "A runner that takes longer, or under `streaming` finishes no group for so long, is replaced. By default two hours at first, then ten times the slowest so far and at least ten minutes, doubled on each retry.", above=0)
    wait_for_resources: bool = setting(False, "scale", "Waits for CPUs or GPUs that the cluster lacks, as on one that autoscales, instead of failing.")

    seed: int = setting(0, "run", "All randomness derives from it.", at_least=0, at_most=2**31)
    rollout_dir: str | None = setting(None, "run", "Moves the rollout files out of the trial's folder, and turns them on outside Tune.")
    rollout_keep_ratio: float = setting(1.0, "run", "The share of training groups that is written.", at_least=0, at_most=1)
    export_at_end: bool = setting(True, "run", "Whether a trial writes `model/` when it stops.")
    export_dtype: Literal["fp32", "bf16", "original"] = setting("fp32", "run", "The type of an export's weights. `original` gives each tensor the type that it has in `model_id`.", is_late=True)
# fmt: on


SETTINGS = {field.name: field for field in fields(Settings)}
DEFAULTS = {name: field.default for name, field in SETTINGS.items()}
