"""Which keys SFT reads, and its defaults. It refuses the others, and so any that RL gains."""

from rllib_llm.config.settings import SETTINGS
from rllib_llm.errors import ConfigError

SUPERVISED_DEFAULTS = {
    "lr": 2e-5,
    "global_train_batch_size": 32,
    "evaluation_interval": 50,
    "engine": "torch",
    "num_gpus_per_env_runner": 0,
}
SELECTION_KEYS = ("min_episode_score", "best_episodes_per_group")
"""Those that only SFT reads."""
_USED_KEYS = {
    *(key for key, field in SETTINGS.items() if field.metadata["group"] in ("policy", "optimiser")),
    *("dataset", "eval_dataset", "shuffle_dataset", "prompt_key", "answer_key", *SELECTION_KEYS),
    *("image_key", "max_image_pixels", "fetch_image_urls", "system_prompt", "prompt_format"),
    *("max_episode_tokens", "on_long_prompt"),
    *("evaluation_interval", "eval_on_reaching", "eval_num_prompts"),
    *("global_train_batch_size", "max_tokens_per_micro_batch", "loss_aggregation"),
    *("num_learners", "num_gpus_per_learner", "num_cpus_for_main_process", "wait_for_resources"),
    *("sharding", "sequence_parallel_size", "offload"),
    *("seed", "export_at_end", "export_dtype"),
} - {"vf_lr", "response_template"}
UNUSED_KEYS = [key for key in SETTINGS if key not in _USED_KEYS]

_BATCH = "global_train_batch_size sets the rows of a step, and an iteration is one step"
_LENGTH = "max_episode_tokens limits a row"
_ADVICE = {
    "num_unique_prompts_per_iter": _BATCH,
    "generations_per_prompt": _BATCH,
    "num_batches_per_update": _BATCH,
    "num_epochs": "for several passes over the dataset, use stop: {epochs: N}",
    "max_prompt_tokens": _LENGTH,
    "max_response_tokens": _LENGTH,
    "tools": "give the tools' schemas in the dataset's column 'tools'",
    "curriculum": "a mix's weights set how often each dataset is drawn",
    "rollout_dir": "to learn from a run's rollouts, give its folder as dataset",
}


def refusal_of(key: str) -> ConfigError:
    advice = f": {_ADVICE[key]}" if key in _ADVICE else ""
    return ConfigError(
        f"SFT samples nothing and has no reward, so {key} would be ignored. Remove it{advice}."
    )
